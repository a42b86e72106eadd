"""Parameters made under LazyGuard, which have an initializer in place of data."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import paddle
import paddle.distributed as dist

from ..comm import control
from ..layout import Mesh
from ..runtime import convert, hooks, introspection, memory, tensors, world
from ..runtime.patcher import Patcher
from . import optimizers

_PADDING_ROW = "_dtensor_padding_row"
InitFunction = Callable[[paddle.Tensor, Any], object]


class Deferred:
    """What `initialize()` runs for a parameter that we sharded: `fill`, in place of the dense `original`."""

    def __init__(self, original: InitFunction, fill: Callable[[paddle.Tensor], None]) -> None:
        self.original, self.fill = original, fill

    def __call__(self, parameter: paddle.Tensor, block: Any = None) -> None:
        self.fill(parameter)


def is_lazy(tensor: paddle.Tensor) -> bool:
    """Whether it still waits for its values. On a rank that holds none of them, only its initializer tells."""
    spec = tensors.spec_or_none(tensor)
    if spec is None or (spec.box is not None and spec.box.size):
        return not tensors.has_values(tensor)
    return init_function_of(tensor) is not None or (spec.box is not None and not tensors.has_values(tensor))


def agree_on(parameters: Iterable[tuple[paddle.Tensor, Iterable[Mesh]]], purpose: str) -> None:
    """Make `is_lazy` of each parameter agree on the ranks of its mesh and of the meshes paired with it.

    Paddle's own `set_value` leaves the initializer, and a rank that holds nothing has no other sign. So the ranks
    that hold something tell it. All those ranks call this together.
    """
    if world.is_single_process():
        return
    doubtful: dict[tuple[int, ...], list[paddle.Tensor]] = {}
    for parameter, meshes in parameters:
        if spec := tensors.spec_or_none(parameter):
            layout = spec.layout
            ranks = set(layout.mesh.ranks).union(*(mesh.ranks for mesh in meshes))
            if world.rank() in ranks and (
                layout.dims_with_empty_shards() or len(ranks) > len(layout.mesh.ranks)
            ):
                doubtful.setdefault(tuple(sorted(ranks)), []).append(parameter)
    for members, among in doubtful.items():
        told = list(map(_has_values, among))
        filled = control.exchange("tensors", members, told, purpose=purpose, combine=_filled_wherever_known)
        for parameter in itertools.compress(among, filled):
            tensors.cancel_initializer(parameter)


def _filled_wherever_known(told: list[list[bool | None]]) -> list[bool]:
    return [set(answers) - {None} == {True} for answers in zip(*told, strict=True)]


def _has_values(parameter: paddle.Tensor) -> bool | None:
    """None on a rank that cannot tell."""
    box = tensors.spec_of(parameter).box
    return memory.has_data(parameter) if box is not None and box.size else None


def init_function_of(parameter: paddle.Tensor) -> InitFunction | None:
    """The pending function that would fill a dense parameter, whoever has wrapped it since."""
    function = getattr(parameter, "_init_func", None)
    while True:
        if isinstance(function, Deferred):
            function = function.original
        elif (inner := introspection.initializer_inside(function)) is not None:
            function = inner
        else:
            return None if function is tensors.already_initialized else function


@hooks.LAZY_FILL.implement
def defer(parameter: paddle.Tensor, fill: Callable[[paddle.Tensor], None]) -> None:
    """Have `parameter.initialize()` call `fill`."""
    original = init_function_of(parameter)
    if original is not None:
        parameter._init_func = Deferred(original, fill)
        hooks.LAZY_STAGE_3.enable(parameter._init_func)


@hooks.LAZY_STAGE_3.implement
def _let_stage_3_take_lazy(patcher: Patcher) -> None:
    patcher.wrap(getattr(dist, "ShardingStage3", None), "_shard_parameter", _shard_in_stage_3)


def _shard_in_stage_3(stock: Any, stage: Any, parameter: paddle.Tensor) -> None:
    """A parameter with no data is only relabelled."""
    spec = tensors.spec_or_none(parameter)
    has_mesh = spec is not None or (tensors.is_dense(parameter) and stage._mesh)
    if not has_mesh or (memory.has_data(parameter) and not is_lazy(parameter)):
        stock(stage, parameter)
        return
    layout = spec.layout if spec else convert.as_layout(parameter.shape, stage._mesh, [])
    sharded = tensors.spec_for(optimizers.sharded_further(layout, stage))
    parameter._set_impl(sharded.unallocated(memory.dtype_of(parameter)))


def record_padding_row(layer: paddle.nn.Layer) -> None:
    """An Embedding zeroes its padding row when it is built, which it cannot do to a lazy weight."""
    if isinstance(layer, paddle.nn.Embedding) and layer._padding_idx is not None:
        weight = layer._parameters.get("weight")
        if tensors.is_parameter(weight) and is_lazy(weight):
            vars(weight)[_PADDING_ROW] = layer._padding_idx % weight.shape[0]


def padding_row_of(parameter: paddle.Tensor) -> int | None:
    return getattr(parameter, _PADDING_ROW, None)
