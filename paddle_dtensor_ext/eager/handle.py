"""The C++ handle through which one DistTensor takes another's storage."""

from typing import Any

import paddle

from ..runtime import native, tensors
from ..runtime.modes import in_any_mode


@in_any_mode
def get_tensor(dist_tensor: paddle.Tensor) -> Any:
    """A handle that keeps `dist_tensor` alive. Its methods neither copy nor communicate.

    `set(source)` aliases the storage of another handle's tensor, whose layout and dtype must be the same.
    `_share_data_with(source)` aliases it and adopts its layout and dtype. `numel()` counts this rank's elements.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> target, source = (dtx.shard_tensor(np.full(3, n), mesh, [dist.Shard(0)]) for n in (0, 7))
    >>> dtx.get_tensor(target).set(dtx.get_tensor(source))
    >>> dtx.dtensor_to_local(target).tolist(), dtx.get_tensor(target).numel()
    ([7, 7], 2)
    """
    tensors.spec_of(dist_tensor)
    return native.load().DistTensorHandle(dist_tensor)
