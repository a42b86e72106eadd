"""A step's gradients: reduced once and in buckets, checked for overflow, and applied tensor by tensor."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import paddle
from paddle import _C_ops
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed.auto_parallel import api
from paddle.optimizer import Optimizer

from ..comm import buckets, trace
from ..comm.trace import Cause
from ..eager import accumulation, resharding
from ..layout import Layout
from ..params import choices, drift, optimizers, updates
from ..runtime import convert, hooks, native, tensors
from ..runtime.patcher import Patcher
from ..runtime.rebinding import wrap_everywhere
from .gate import decomposes

_CAUSE = Cause("optimizer", "the ranks' gradients are added up, once in a step")
# Attributes of an optimizer: the group of parameters that it took last, and whether it is still at it.
_GROUP, _IS_STEPPING = "_last_group", "_is_stepping"


def reduce_gradients(gradients: Iterable[tuple[Any, Any]], optimizer: Any = None) -> None:
    """Reduce each Partial gradient in place; where `optimizer` splits a parameter's state further, to that layout."""
    pending: dict[int, tuple[paddle.Tensor, Layout]] = {}
    for parameter, gradient in gradients:
        if spec := tensors.supported_spec(gradient):
            accumulation.reduce_oversized(spec.layout.mesh)
            spec = tensors.spec_of(gradient)
        if spec and spec.layout.partials and not spec.is_placeholder:
            own = tensors.supported_spec(parameter)
            layout = (
                optimizers.state_layout(optimizer, own.layout) if own and optimizer else spec.layout.reduced
            )
            pending[native.load().identity(gradient)] = gradient, layout
    with trace.because(_CAUSE):
        for gradient, reduced in buckets.reduced(list(pending.values())):
            native.load().adopt(gradient, reduced)


@hooks.GRADIENT_BUCKETS.implement
def _apply(patcher: Patcher) -> None:
    patcher.wrap(Optimizer, "_apply_optimize", _step)
    patcher.wrap(Optimizer, "_create_optimization_pass", _update)
    if "_apply_optimize" in vars(api._ShardOptimizer):
        patcher.wrap(api._ShardOptimizer, "_apply_optimize", _step)
    for stage in filter(None, (getattr(api, f"ShardingStage{number}", None) for number in (2, 3))):
        patcher.wrap(stage, "_register_hook_for_param_grad", _split_gradient)
    patcher.wrap(paddle.nn.ClipGradByGlobalNorm, "_dygraph_clip", _with_our_reshard)
    patcher.wrap(api._ShardOptimizer, "__init__", _with_our_reshard)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        wrap_everywhere(patcher, (paddle.nn.utils,), name, _clip)


def _step(
    stock: Callable[..., Any],
    self: Any,
    loss: Any,
    startup_program: Any,
    params_grads: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Paddle comes here once for each group of parameters, and a second time from a sharding optimizer."""
    choices.follow_names(self, of_parameters=paddle.in_dynamic_mode())
    attributes = vars(optimizers.inner_of(self))
    is_outermost = paddle.in_dynamic_mode() and not attributes.get(_IS_STEPPING)
    if is_outermost:
        attributes[_GROUP] = optimizers.group_of(self, params_grads, attributes.get(_GROUP, -1))
        # Before a sharding stage cuts the gradients, which leaves no replicas to compare.
        _check(self, _pairs(params_grads), attributes[_GROUP])
    if paddle.in_dynamic_mode() and not optimizers.fuses_tensors(self):
        reduce_gradients(_pairs(params_grads), self)
    try:
        attributes[_IS_STEPPING] = True
        return stock(self, loss, startup_program, params_grads, *args, **kwargs)
    finally:
        attributes[_IS_STEPPING] = False


def _pairs(params_grads: Any) -> Any:
    return params_grads["params"] if isinstance(params_grads, dict) else params_grads


def _check(optimizer: Any, pairs: Sequence[tuple[Any, Any]], group: int) -> None:
    inner = optimizers.inner_of(optimizer)
    # A step that a scaler skips does not count, or the checks would be spent on gradients that overflowed.
    if step := not inner._get_auxiliary_var("found_inf") and drift.is_due(inner, group):
        frozen = [(p, None) for p in optimizers.parameters_of(optimizer) if p.stop_gradient and step == 1]
        drift.check([*pairs, *frozen], step)
    drift.forget_batches(parameter for parameter, _ in pairs)


def _update(
    stock: Callable[..., Any], self: Any, parameters_and_grads: Any, *args: Any, **kwargs: Any
) -> Any:
    """An update lasts from the first group to the last. An exception leaves it unfinished."""
    if not paddle.in_dynamic_mode():
        return stock(self, parameters_and_grads, *args, **kwargs)
    inner, is_grouped = optimizers.inner_of(self), isinstance(parameters_and_grads, dict)
    group = vars(inner).get(_GROUP, 0) if is_grouped else 0
    if not group:
        updates.begin(optimizers.parameters_of(self))
    result = stock(self, parameters_and_grads, *args, **kwargs)
    if not is_grouped or group == len(inner._param_groups) - 1:
        updates.end(optimizers.parameters_of(self))
    return result


def _split_gradient(stock: Callable[..., Any], *args: Any) -> None:
    """Paddle's hook reduces each gradient by itself, in every backward. With master gradients it also owns those."""
    stage, parameter = args if len(args) == 2 else (None, args[0])
    if optimizers.stage_of(stage) not in (2, 3) or amp_global_state().use_master_grad:
        stock(*args)
    elif optimizers.stage_of(stage) == 2:
        accumulation.split_gradient(parameter, lambda layout: optimizers.sharded_by_stage(layout, stage))


def _with_our_reshard(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Paddle's cannot send the stages' norms on a CPU, nor cut a parameter that is shorter than the mesh."""

    def reshard(own: Callable[..., Any], tensor: paddle.Tensor, mesh: Any, placements: Any) -> paddle.Tensor:
        if not (paddle.in_dynamic_mode() and tensors.supported_spec(tensor)):
            return own(tensor, mesh, placements)
        return resharding.reshard(tensor, convert.as_mesh(mesh), convert.as_placements(placements))

    with Patcher() as patcher:
        patcher.wrap(paddle.distributed, "reshard", reshard)
        return stock(*args, **kwargs)


def _clip(stock: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, paddle.Tensor) else list(parameters)
    if paddle.in_dynamic_mode():
        reduce_gradients((parameter, parameter.grad) for parameter in parameters)
    return stock(parameters, *args, **kwargs)


@decomposes("check_finite_and_unscale_")
def _unscale(op: Any, gradients: Sequence[paddle.Tensor], scale: paddle.Tensor) -> tuple[Any, paddle.Tensor]:
    """After the reduction, since finite addends can overflow. Every rank learns of an overflow on any."""
    reduce_gradients((None, gradient) for gradient in gradients)
    counts = []
    with paddle.no_grad():
        for gradient in gradients:
            counts.append(
                _C_ops.squared_l2_norm(paddle.logical_not(paddle.isfinite(gradient)).astype("float32"))
            )
            gradient.copy_((gradient.astype(scale.dtype) / scale.reshape([])).astype(gradient.dtype), False)
    return gradients, paddle.stack(counts).sum(0) > 0


@decomposes("fused_adam_ merged_adam_ merged_momentum_", lambda parameters, *_: len(parameters) > 1)
def _one_by_one(op: Any, parameters: Sequence[paddle.Tensor], *args: Any) -> tuple[Any, ...]:
    """Each list has an entry for each parameter, or one for all."""
    results = []
    for at in range(len(parameters)):
        own = (arg[at : at + 1] if isinstance(arg, list) and len(arg) > 1 else arg for arg in args)
        results.append(op([parameters[at]], *own))
    return tuple(
        list(itertools.chain(*lists)) if isinstance(lists[0], list) else None
        for lists in zip(*results, strict=True)
    )
