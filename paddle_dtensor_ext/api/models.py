"""Sharding a model by a plan, and giving it and its optimizer their data."""

from collections.abc import Mapping
from typing import Any, TypeVar

import paddle

from ..errors import ArgumentError, ArgumentTypeError, about
from ..fill import initializers
from ..layout import Mesh, Sharding
from ..models import materializing, sharding
from ..models.materializing import Init
from ..params import optimizers
from ..runtime import convert, tensors
from ..runtime.modes import eager_entry_point

_Layer = TypeVar("_Layer")
_Target = TypeVar("_Target")


@eager_entry_point
def shard_parameters(layer: _Layer, mesh: Any, plan: Mapping[str, Any]) -> _Layer:
    """Shard the parameters and buffers of `layer` in place, and return it. Lazy parameters stay lazy.

    `plan` maps globs of structured names to placements, or to `(mesh, placements)`. Other tensors are
    replicated on `mesh`, unless they are distributed already. Every rank calls it. Values that differ between
    the ranks become the lowest rank's.

    A matched tensor that is distributed already is resharded. A refused plan changes nothing. Parameters stay the
    same objects, with their hooks, gradients and settings, and the state of their optimizers is sharded too. Each
    is renamed `<name>.dist`, or `<name>_1.dist` and so on while another live parameter has that name.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> layer = dtx.shard_parameters(paddle.nn.Linear(2, 6), mesh, {"weight": [dist.Shard(1)]})
    >>> list(dtx.dtensor_to_local(layer.weight).shape)
    [2, 3]
    """
    if not isinstance(layer, paddle.nn.Layer):
        raise ArgumentTypeError(
            f"expected a Layer, but got {tensors.describe(layer)}. For a tensor, use shard_tensor."
        )
    mesh = convert.as_mesh(mesh)
    if not isinstance(plan, Mapping) or not all(isinstance(glob, str) for glob in plan):
        raise ArgumentTypeError(f"the plan is {plan!r}. Pass a dict such as {{'*.weight': [Shard(0)]}}.")
    sharding.shard_layer(layer, mesh, {glob: _as_sharding(glob, entry, mesh) for glob, entry in plan.items()})
    return layer


def _as_sharding(glob: str, entry: Any, mesh: Mesh) -> Sharding:
    with about(repr(glob), "for"):
        if isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], list | tuple):
            mesh, entry = convert.as_mesh(entry[0]), entry[1]
        return Sharding(mesh, convert.as_placements(entry))


@eager_entry_point
def materialize(target: _Target, *, init: Init | None = None) -> _Target:
    """Fill a layer's parameters that have no data, or create an optimizer's state. Returns `target`.

    All ranks of a mesh call it: each makes only its shards, and they exchange the random keys once. `init(name,
    parameter)` may return an initializer, a whole value, or None for the parameter's own initializer.

    `Constant`, `Assign`, `Uniform`, `Normal`, `TruncatedNormal`, `Xavier*` and `Kaiming*` run on the shard, with
    the fans of the global shape. Any other initializer runs whole on every rank, one parameter at a time. Paddle
    runs `Orthogonal` and `Dirac` while the layer is built, even under `LazyGuard`: pass them through `init` to
    defer them. An `Embedding`'s padding row is zeroed.

    An optimizer's state takes its parameter's layout, or its sharding stage's: pass what `shard_optimizer`
    returned. No step is taken. That is tested with SGD, Momentum, Adam and AdamW.

    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> with paddle.LazyGuard():
    ...     layer = paddle.nn.Linear(2, 4)
    >>> layer = dtx.materialize(dtx.shard_parameters(layer, mesh, {"bias": [dist.Shard(0)]}))
    >>> dtx.dtensor_to_local(layer.bias).tolist()
    [0.0, 0.0]
    """
    if init is not None and not callable(init):
        raise ArgumentTypeError(
            f"init is {tensors.describe(init)}. Pass a function of a name and a parameter."
        )
    if isinstance(target, paddle.nn.Layer):
        materializing.fill_layer(target, (lambda *_: init) if initializers.is_initializer(init) else init)
    elif not optimizers.is_optimizer(target):
        raise ArgumentTypeError(
            f"expected a Layer or an optimizer, but got {tensors.describe(target)}. Pass one."
        )
    elif init is not None:
        raise ArgumentError("init applies to a layer's parameters. Leave it out for an optimizer.")
    else:
        materializing.fill_optimizer(target)
    return target
