"""`doctor`'s checks of a model on the real ranks, against dense Paddle. Each compares after its last collective."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.nn import functional

from .. import api, checkpoint
from ..errors import DTensorError
from ..runtime import devices, memory, world
from ..testing.comparing import array_of, difference

_WIDTH, _STEPS, _SAVED_STEP = 16, 4, 2
_Arrays = dict[str, np.ndarray]


def check_operators(mesh: Any) -> None:
    """Uneven shards through each kind of route: a rule, a Partial, collectives, and a gather."""
    values = np.random.default_rng(0).standard_normal((_uneven(), _uneven()), np.float32)
    calls = {
        "mean": paddle.mean,
        "matmul": lambda x: paddle.matmul(x, x, transpose_x=True),
        "softmax": lambda x: functional.softmax(x, axis=0),
        "reshape": lambda x: x.reshape([-1]),
        "indexing": lambda x: x[1:, ::2],
        "sort": lambda x: paddle.sort(x, axis=0),
    }

    def outcomes(is_sharded: bool) -> _Arrays:
        found: _Arrays = {}
        for name, call in calls.items():
            x = api.shard_tensor(values, mesh, [dist.Shard(0)]) if is_sharded else memory.from_array(values)
            x.stop_gradient = False
            result = call(x)
            (result * result).sum().backward()
            found |= {name: array_of(result), f"the gradient of {name}": array_of(x.grad)}
        return found

    _require_close(outcomes(True), outcomes(False))


class _Run:
    """A language model whose steps have clipping and AdamW. `dim` splits its weights; None leaves them dense."""

    def __init__(self, mesh: Any, dim: int | None) -> None:
        size, random = _uneven(), np.random.default_rng(0)
        self.model = paddle.nn.Sequential(
            paddle.nn.Embedding(size, _WIDTH),
            paddle.nn.LayerNorm(_WIDTH),
            paddle.nn.Linear(_WIDTH, _WIDTH),
            paddle.nn.GELU(),
            paddle.nn.Linear(_WIDTH, size),
        )
        for parameter in self.model.parameters():
            parameter.set_value(random.standard_normal(parameter.shape, np.float32) / 4)
        self._start = self._weights()
        self._ids, self._labels = (memory.from_array(random.integers(size, size=size)) for _ in range(2))
        if dim is not None:
            splits = {"0.weight": dim, "2.weight": 1 - dim, "4.weight": 1 - dim}
            api.shard_parameters(self.model, mesh, {name: [dist.Shard(at)] for name, at in splits.items()})
            self._ids = api.shard_tensor(self._ids, mesh, [dist.Shard(0)])
        # The large epsilon keeps the rounding of a gradient near zero from deciding a whole step.
        self._optimizer = paddle.optimizer.AdamW(
            0.01,
            epsilon=1e-2,
            parameters=self.model.parameters(),
            grad_clip=paddle.nn.ClipGradByGlobalNorm(0.1),
        )
        self.state = {"model": self.model, "optimizer": self._optimizer}

    def train(self, steps: int) -> _Arrays:
        for _ in range(steps):
            loss = functional.cross_entropy(self.model(self._ids), self._labels)
            loss.backward()
            self._optimizer.step()
            self._optimizer.clear_grad()
        changes = {f"the change of {name}": now - self._start[name] for name, now in self._weights().items()}
        return {"the loss": array_of(loss), **changes}

    def _weights(self) -> _Arrays:
        return {name: array_of(parameter) for name, parameter in self.model.named_parameters()}


def check_training(mesh: Any) -> None:
    _require_close(_Run(mesh, 0).train(_STEPS), _Run(mesh, None).train(_STEPS))


def check_resume(mesh: Any, folder: Path) -> None:
    first, second = _Run(mesh, 0), _Run(mesh, 1)
    first.train(_SAVED_STEP)
    checkpoint.save(first.state, folder)
    checkpoint.load(second.state, folder)
    _require_close(second.train(_STEPS - _SAVED_STEP), _Run(mesh, None).train(_STEPS))


def _uneven() -> int:
    """Leaves the last rank less than the others, but something."""
    return 2 * world.size() * -(-8 // world.size()) - 1


def _require_close(found: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> None:
    # A GPU may multiply float32 with ten bits of mantissa.
    tolerance = 1e-3 if devices.current() == devices.HOST else 2e-2
    for name, values in expected.items():
        if fault := difference(found[name], values, tolerance):
            raise DTensorError(f"{name} differs from dense Paddle's: {fault}")
