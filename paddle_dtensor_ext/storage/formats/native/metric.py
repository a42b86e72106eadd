"""Which of several checkpoints is the best, by a number that they hold."""

import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

from ....errors import ArgumentError, CheckpointError
from ...files import UnreadableError
from ...folders import for_each, snapshot_of
from ...paths import Place
from .reading import NativeCheckpoint
from .series import fault_of


class Metric(NamedTuple):
    key: str
    mode: str

    @classmethod
    def of(cls, given: Any, name: str) -> "Metric":
        match given:
            case (str(key), "min" | "max" as mode):
                return cls(key, mode)
        raise ArgumentError(
            f"{name} is {given!r:.80}. Pass a key of the state and which end is best, as in ('val_loss', 'min') "
            "or ('accuracy', 'max')."
        )

    def best_of(self, oldest_first: Iterable[Place]) -> Place | None:
        """Of equals the oldest, since a state carries its last measurement into later saves."""
        folders = list(oldest_first)
        scored = [
            (cost, age) for age, cost in enumerate(for_each(self._cost, folders)) if not math.isnan(cost)
        ]
        return next((folders[age] for _, age in sorted(scored) if fault_of(folders[age]) is None), None)

    def _cost(self, folder: Place) -> float:
        """NaN where there is no measurement."""
        try:
            stored = NativeCheckpoint(snapshot_of(folder))
            value = stored.plain_values.get(self.key)
            if (tensor := stored.get(self.key)) is not None and tensor.size == 1:
                value = tensor.numpy().astype(float).item()
        except UnreadableError:
            raise
        except CheckpointError:
            return math.nan
        if not isinstance(value, numbers.Real):
            return math.nan
        return float(value) if self.mode == "min" else -float(value)
