"""Which splits an operator can run on. The six modules imported first each add a family to `RULES`."""

from . import contractions, fused, indexing, pointwise, reductions, shapes
from .planner import Plan, Port, needs_communication, plan_call
from .rule import RULES, Operand, Rule
