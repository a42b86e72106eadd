"""Lazy parameters and optimizer state, made shard by shard."""

import inspect
from collections.abc import Iterable
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase
from paddle.distributed.auto_parallel import api
from paddle.nn.initializer.lazy_init import lazy_init_helper
from paddle.optimizer import Optimizer

from ..fill import lazy_parameters
from ..params import lazy, optimizers
from ..runtime import hooks, version
from ..runtime.patcher import Patcher
from ..runtime.tensors import supported_spec
from .optimizer_state import create_state


@hooks.TRAINING.implement
def _apply(patcher: Patcher) -> None:
    patcher.wrap(EagerParamBase, "initialize", _initialize)
    patcher.wrap(paddle.nn.Embedding, "__init__", _build_embedding)
    patcher.wrap(Optimizer, "_create_optimization_pass", _optimize)
    patcher.wrap(api._ShardOptimizer, "state_dict", _state_dict)
    if not issubclass(api._ShardOptimizer, Optimizer):
        patcher.wrap(api._ShardOptimizer, "_shard_accumulator", _shard_accumulator)


def _initialize(stock: Any, self: paddle.Tensor) -> None:
    if supported_spec(self) and self._init_func is not None:
        lazy_parameters.initialize(self)
    else:
        stock(self)


def _build_embedding(stock: Any, self: paddle.nn.Embedding, *args: Any, **kwargs: Any) -> None:
    if version.NUMBERS >= (3, 3) or not lazy_init_helper().state:
        stock(self, *args, **kwargs)
    else:
        # Older constructors try to zero the padding row of a weight that has no memory, and raise.
        given = inspect.signature(stock).bind(self, *args, **kwargs).arguments
        row, rows = given.get("padding_idx"), given["num_embeddings"]
        stock(**given | ({"padding_idx": None} if row is not None and -rows <= row < rows else {}))
        self._padding_idx = row
    lazy.record_padding_row(self)


def _optimize(stock: Any, self: Any, parameters_and_grads: Any, *args: Any, **kwargs: Any) -> Any:
    pairs = parameters_and_grads["params"] if isinstance(parameters_and_grads, dict) else parameters_and_grads
    _create_missing(self, (parameter for parameter, _ in pairs))
    return stock(self, parameters_and_grads, *args, **kwargs)


def _shard_accumulator(stock: Any, self: Any, param: paddle.Tensor) -> None:
    """Paddle 2.6 creates the state here, before the optimizer that it wraps is asked."""
    _create_missing(self, [param])
    stock(self, param)


def _state_dict(stock: Any, self: Any) -> dict[str, Any]:
    """Paddle creates missing state by a real step, which decays the weights and counts as step one."""
    trained = [parameter for parameter in optimizers.parameters_of(self) if not parameter.stop_gradient]
    if not paddle.in_dynamic_mode() or optimizers.fuses_tensors(self) or not all(map(_is_ours, trained)):
        return stock(self)
    if not optimizers.names_with_state(self):
        create_state(self, trained)
    return optimizers.inner_of(self).state_dict()


def _create_missing(optimizer: Any, parameters: Iterable[Any]) -> None:
    done = optimizers.names_with_state(optimizer)
    missing = [
        p
        for p in parameters
        if supported_spec(p) and p.name not in done and not p.stop_gradient and _is_ours(p)
    ]
    if missing and paddle.in_dynamic_mode() and not optimizers.fuses_tensors(optimizer):
        create_state(optimizer, missing)


def _is_ours(parameter: Any) -> bool:
    # Paddle's fully_shard marks the parameters whose state it lays out itself.
    is_foreign = parameter.is_dist() and not supported_spec(parameter)
    return not is_foreign and not hasattr(parameter, "_need_shard_auto")
