"""Which stored entries a load must not leave behind."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ...storage import flat_key
from ...storage.formats.hub import is_leftover
from ..source import DRAWS, Source, prefix_of
from ..state.entries import Entries

# How Paddle's and PaddleNLP's files name an optimizer's entries, which lie at the top among the model's.
_STOCK_OPTIMIZER_KEY = re.compile(
    r"(master_weights|LR_Scheduler)\..*|.*_fp32_master_[0-9]+.*|.*[_/](moment[12]?(_max)?|beta[12]_pow(_acc)?"
    r"|velocity|inf_norm|momentum|mean_(square|grad)|avg_squared_(grad|update)|momentum_decay_pow|mu_product"
    r"|rho|prevs|learning_rates|[dym])_[0-9]+|learning_rate_[0-9]+"
)


def left_behind(entries: Entries, source: Source, is_spare: Callable[[str], bool]) -> dict[str, str]:
    """The spare keys that lie under a Layer, an optimizer or a container, each with that owner in words."""
    found: dict[str, str] = {}
    for key, kind, path in _owned(entries, source, is_spare):
        if key != DRAWS and key not in source.optional and not is_leftover(key, source):
            found.setdefault(key, f"the {kind} at {flat_key(path)!r}" if path else f"the {kind}")
    return found


def _owned(
    entries: Entries, source: Source, is_spare: Callable[[str], bool]
) -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    def spare_under(prefix: str) -> list[str]:
        skipped = [key for key in source.skipped if key.startswith(prefix)]
        return list(filter(is_spare, [*source.under(prefix), *skipped]))

    def is_top(prefix: str) -> bool:
        return not prefix or prefix in source.checkpoints

    for path in entries.layers:
        prefix = "" if path == entries.bare_model else prefix_of(path)
        for key in spare_under(prefix):
            # The top of a file also has the optimizer's tensors, and notes such as the epoch.
            if not is_top(prefix) or (source.is_tensor(key) and not _is_optimizers(key.removeprefix(prefix))):
                yield key, "Layer", path
    for path, prefix in entries.optimizers.items():
        for key in spare_under(prefix):
            if not is_top(prefix) or _is_optimizers(key.removeprefix(prefix)):
                yield key, "optimizer", path
    for container in entries.containers:
        if spare := spare_under(prefix_of(container.path)):
            inside = {*source.inside(container.path), *source.skipped}
            yield from ((key, container.kind, container.path) for key in spare if key in inside)


def _is_optimizers(key: str) -> bool:
    return key.startswith("#") or bool(_STOCK_OPTIMIZER_KEY.fullmatch(key))
