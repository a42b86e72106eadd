"""Load any checkpoint onto any mesh, and save so that a crash loses nothing.

`load`, `save`, `latest` and `best` import Paddle on first use. The rest works on files without it.
"""

from typing import TYPE_CHECKING, Any

from ..errors import needing_paddle
from ..storage import concat
from ..storage import open_checkpoint as open
from ..storage.weight_map import WeightMap, WeightRule
from .exporting import export
from .rank_local import per_rank

if TYPE_CHECKING:
    from .loading import load
    from .saving import best, latest, save

__all__ = [
    "WeightMap",
    "WeightRule",
    "best",
    "concat",
    "export",
    "latest",
    "load",
    "open",
    "per_rank",
    "save",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needing_paddle(f"checkpoint.{name}"):
        from .. import api  # noqa: F401 (it brings the code of the hooks that a first call turns on)
        from . import loading, saving
    return getattr(loading if name == "load" else saving, name)


def __dir__() -> list[str]:
    return __all__
