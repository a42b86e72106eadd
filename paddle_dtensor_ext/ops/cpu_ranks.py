"""Stock operators on CPU ranks: the reshards that they make, and ranks outside their mesh."""

import paddle
from paddle.base import core

from ..comm.transfer import transfer
from ..runtime import devices, hooks, memory, native, tensors
from ..runtime.patcher import Patcher


@hooks.CPU_RANKS.implement
def _apply(patcher: Patcher) -> None:
    if not devices.current().is_host:
        return
    module = native.load()
    module.set_host_reshard(_reshard)
    patcher.callback(module.set_host_reshard, None)
    if not core.get_all_device_type():
        module.default_to_host(True)
        patcher.callback(module.default_to_host, False)


def _reshard(source: paddle.Tensor, target: paddle.Tensor) -> paddle.Tensor:
    """This rank's shard of `source` in the layout of `target`, which has no data."""
    spec, dtype = tensors.spec_of(source), memory.dtype_of(source)
    if spec.box is None:
        return source
    layout, wanted = spec.layout, tensors.spec_of(target)
    if memory.has_data(source) and spec.box.size:
        local = memory.contiguous(spec.unwrap(source))
    elif layout.dims_with_empty_shards():
        # A rank with an empty shard cannot tell whether the others have data, so all take part.
        local = memory.fill(memory.allocate(spec.box.shape, dtype, devices.HOST), 0)
    else:
        return wanted.unallocated(dtype)  # a backward operator that keeps only its input's shape
    return transfer(local, layout, wanted.layout, dtype)
