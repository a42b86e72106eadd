"""Which rank holds which box of a tensor. Pure Python: nothing here imports Paddle or communicates."""

from .box import Box, Shape
from .layout import Layout, Sharding
from .mesh import Mesh
from .placement import REPLICATE, Partial, Placement, Placements, Replicate, Shard
from .split import SplitRule
from .transfer import Move, TransferPlan, plan_transfer
