"""Loss scaling on DistTensors. Each rank unscales its shards, and one flag tells all of an overflow on any."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import _C_ops
from paddle.amp.grad_scaler import AmpScaler, GradScaler, OptimizerState

from .. import dtypes
from ..comm import trace
from ..comm.trace import Cause
from ..comm.transport import current_transport
from ..eager import views
from ..errors import ArgumentError
from ..params import optimizers
from ..runtime import convert, devices, hooks, memory, native, tensors, world
from ..runtime.patcher import Patcher
from .optimizing import reduce_gradients

_CAUSE = Cause("scaler", "all ranks learn of an overflow on any")
_SINGLE, _COUNT = np.dtype(np.float32), np.dtype(np.int32)


@hooks.SCALER.implement
def _apply(patcher: Patcher) -> None:
    patcher.wrap(AmpScaler, "_unscale", _unscale)
    patcher.wrap(AmpScaler, "_update", _update)
    patcher.wrap(AmpScaler, "minimize", _unscale_first)
    patcher.wrap(GradScaler, "step", _unscale_first)


def _is_ours(scaler: Any, optimizer: Any) -> bool:
    is_on = scaler._enable and paddle.in_dynamic_mode()
    return is_on and any(map(tensors.is_dist, optimizers.parameters_of(optimizer)))


def _unscale_first(stock: Callable[..., Any], self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """shard_scaler hides the class's `_unscale` behind one that leaves out the stages where a rank has no data."""
    is_sharded = getattr(vars(self).get("_unscale"), "__qualname__", "").startswith("shard_scaler.")
    if is_sharded and _is_ours(self, optimizer) and _record(self, optimizer)["state"] is OptimizerState.INIT:
        AmpScaler._unscale(self, optimizer)
    return stock(self, optimizer, *args, **kwargs)


def _record(scaler: Any, optimizer: Any) -> dict[str, Any]:
    return scaler._optimizer_states[id(optimizer)]


def _unscale(stock: Callable[..., Any], self: Any, optimizer: Any) -> None:
    # Paddle's own refuses a second call in one step.
    if not _is_ours(self, optimizer) or _record(self, optimizer)["state"] is not OptimizerState.INIT:
        stock(self, optimizer)
        return
    parameters = optimizers.parameters_of(optimizer)
    pairs = list(_gradients_of(parameters))
    # Before the check, since finite addends can have an infinite sum. Fused buffers are Paddle's to reduce.
    if not optimizers.fuses_tensors(optimizer):
        reduce_gradients(pairs, optimizer)
    gradients = [gradient for _, gradient in pairs]
    with paddle.no_grad():
        found = _unscale_shards(gradients, memory.detached(self._scale))
        if len(ranks := _ranks_that_step(parameters)) > 1:
            with trace.because(_CAUSE):
                found = current_transport().all_reduce(found, ranks, "max")
        self._found_inf = memory.as_dtype(found, np.dtype(bool))
    for gradient in filter(tensors.is_dist, gradients):
        views.follow_write(gradient)
    _record(self, optimizer)["state"] = OptimizerState.UNSCALED


def _gradients_of(parameters: Iterable[paddle.Tensor]) -> Iterator[tuple[paddle.Tensor, paddle.Tensor]]:
    """Each once. With master gradients, a sharding stage keeps the one that counts in `main_grad`."""
    seen = set()
    for parameter in parameters:
        for gradient in (parameter._grad_ivar(), getattr(parameter, "main_grad", None)):
            if gradient is not None and (identity := native.load().identity(gradient)) not in seen:
                seen.add(identity)
                yield parameter, gradient


def _unscale_shards(gradients: Sequence[paddle.Tensor], scale: paddle.Tensor) -> paddle.Tensor:
    """Divide this rank's shards in place. The result has one element, which is 1 if any was not finite."""
    batches: dict[Any, list[paddle.Tensor]] = {}
    for at, gradient in enumerate(gradients):
        if not (tensors.is_dist(gradient) or tensors.is_dense(gradient)):
            raise ArgumentError(
                f"a scaler cannot unscale {tensors.describe(gradient)}. Make the embedding with sparse=False."
            )
        # Outside its mesh, a gradient that Paddle has cleared claims to have data.
        box, device = tensors.own_spec(gradient).box, devices.device_of(gradient)
        if box is not None and box.size and memory.has_data(gradient):
            # The CPU's kernel zeroes all that follows an overflow in its list, which would set replicas apart.
            batch = (memory.dtype_of(gradient), device) if device.is_gpu else at
            batches.setdefault(batch, []).append(gradient)
    found = memory.fill(memory.allocate([1], _COUNT, devices.current()), 0)
    for shards in batches.values():
        flag = memory.converted(_run_kernel(shards, scale), _COUNT, devices.current())
        found = _C_ops.maximum(found, flag)
    return found


def _run_kernel(shards: list[paddle.Tensor], scale: paddle.Tensor) -> paddle.Tensor:
    dtype, device = memory.dtype_of(shards[0]), devices.device_of(shards[0])
    wide = _SINGLE if dtypes.is_narrow_float(dtype) else dtype
    # Only a GPU is sure to have it for half types.
    given = [memory.as_dtype(shard, dtype if device.is_gpu else wide) for shard in shards]
    results, flag = _C_ops.check_finite_and_unscale_(given, memory.converted(scale, wide, device))
    for shard, result in zip(shards, results, strict=True):
        # Also where a device lacks the kernel, and Paddle has run the CPU's on a copy.
        if not memory.shares_memory(shard, result):
            memory.copy_into(shard, result)
    return flag


def _ranks_that_step(parameters: Iterable[paddle.Tensor]) -> Sequence[int]:
    """The job, or the global mesh. Not the optimizer's meshes: each pipeline stage may have its own optimizer."""
    get_mesh = getattr(dist.fleet.auto, "get_mesh", None)
    if not world.is_single_process() and (mesh := get_mesh and get_mesh()) is not None:
        ranks = convert.as_mesh(mesh).ranks
        meshes = {spec.layout.mesh for spec in map(tensors.spec_or_none, parameters) if spec}
        if {world.rank()}.union(*(each.ranks for each in meshes)) <= {*ranks}:
            return sorted(ranks)
    return range(world.size())


def _update(stock: Callable[..., Any], self: Any) -> None:
    """Paddle prints `float` of its scale, which NumPy 2.4 refuses for any shape but []."""
    if not self._enable:
        stock(self)
        return
    shape, self._scale = (
        list(self._scale.shape),
        memory.reinterpret(self._scale, 0, [], memory.dtype_of(self._scale)),
    )
    try:
        stock(self)
    finally:
        self._scale = memory.reinterpret(self._scale, 0, shape, memory.dtype_of(self._scale))
