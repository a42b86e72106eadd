"""Load any checkpoint onto any mesh, and save so that a crash loses nothing.

`open`, `concat` and `export` work without Paddle; the other names import it on first use.
"""

from typing import TYPE_CHECKING, Any

from ..lazy_names import import_for
from ..storage import concat, export
from ..storage import open_checkpoint as open
from .rank_local import per_rank

if TYPE_CHECKING:
    from .loading import load
    from .saving import latest, save

__all__ = ["concat", "export", "latest", "load", "open", "per_rank", "save"]

_HOMES = {"latest": "saving", "load": "loading", "save": "saving"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_for(f"checkpoint.{name}", _HOMES[name], __name__)
    return getattr(module, name)


def __dir__() -> list[str]:
    return __all__
