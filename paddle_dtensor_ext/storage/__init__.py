"""Checkpoint files and the lazy tensors in them. Nothing here imports Paddle or communicates."""

from .contents import Checkpoint, flat_key, near_keys
from .opening import open_checkpoint
from .tensors.base import StoredTensor, can_cast
from .tensors.pieces import concat
