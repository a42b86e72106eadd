"""Which splits an operator can run on. The five modules imported first each add a family to `RULES`."""

from . import contractions, indexing, pointwise, reductions, shapes
from .planner import Plan, Port, needs_communication, plan_call
from .rule import RULES, Operand, Rule
