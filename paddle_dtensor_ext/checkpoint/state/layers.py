"""A Layer in a state."""

import functools
import inspect
import itertools

import paddle

from ...errors import UnsupportedError
from ...params import saved_state
from ...storage import flat_key
from .entries import Assign, Entries, Path


def collect_layer(entries: Entries, path: Path, layer: paddle.nn.Layer, _: Assign | None) -> None:
    parameters = layer.parameters()
    if any(map(saved_state.is_in_fused_buffer, parameters)):
        raise UnsupportedError(
            f"the parameters of {flat_key(path) or 'the model'!r} lie in the flat buffers of fully_shard or "
            "group_sharded_parallel. Pass enable_tensor_fusion_and_overlap=False, or use dist.shard_optimizer."
        )
    # Paddle's own setter skips the hooks too: they hand out copies, such as AMP's casts.
    has_hooks = "use_hook" in inspect.signature(layer.state_dict).parameters
    state = dict(layer.state_dict(use_hook=False) if has_hooks else layer.state_dict())
    entries.layers.append(path)
    entries.add_items(path, state)
    if entries.source is None:
        return
    entries.source.open_at(path)
    live = set(map(id, itertools.chain(parameters, layer.buffers())))
    if not live.issuperset(map(id, state.values())):
        entries.after_load.append(functools.partial(layer.set_state_dict, state))
