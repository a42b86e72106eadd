"""Looking at an operator's arguments, and moving them to a layout on which it is right."""

import sys
from collections.abc import Collection, Iterable
from typing import Any

import paddle
import paddle.nn.functional as F

from ...eager import resharding
from ...eager.gradients import needs_gradient
from ...layout import REPLICATE, Layout
from ...runtime import tensors
from ...runtime.patcher import Adapter, Patcher
from ..arguments import supported_spec


def wrap_operators(patcher: Patcher, names: str, adapter: Adapter) -> None:
    """Wrap each `_C_ops.<name>`, and the public names that newer versions bind to the C++ function directly."""
    for name in names.split():
        patcher.wrap(paddle._C_ops, name, adapter)
        if _is_bound_directly(getattr(paddle.Tensor, name, None)):
            patcher.wrap(paddle.Tensor, name, adapter)
            for home in (paddle, F):
                if _is_bound_directly(vars(home).get(name)):
                    patcher.wrap_everywhere((home,), name, adapter)
                    _pass_off_as_paddles(patcher, home, name)


def _pass_off_as_paddles(patcher: Patcher, home: Any, name: str) -> None:
    """So that a layer that holds the function can be pickled, and `jit.to_static` breaks no graph at it."""
    ours = vars(home)[name]
    ours.__module__, ours.__name__, ours.__qualname__ = home.__name__, name, name
    if config := sys.modules.get("paddle.jit.sot.utils.paddle_api_config"):
        config.paddle_api_list.append(ours)
        patcher.callback(config.paddle_api_list.remove, ours)


def _is_bound_directly(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return function is not None and (code is None or "generated_tensor_methods" in code.co_filename)


def layout_of(value: Any) -> Layout | None:
    """None for anything but a DistTensor of a known shape. Programs are mended by their passes."""
    held = supported_spec(value)
    return held.layout if held and not held.is_placeholder and paddle.in_dynamic_mode() else None


def is_uneven(layout: Layout, dim: int) -> bool:
    return bool(layout.dim_axes[dim]) and len(set(layout.sizes(dim))) > 1


def axes_of(layout: Layout, dims: Iterable[int]) -> list[int]:
    """The mesh axes that split these dims."""
    return [axis for dim in dims for axis in layout.dim_axes[dim]]


def uneven_axes(layout: Layout) -> list[int]:
    return axes_of(layout, (dim for dim in range(len(layout.shape)) if is_uneven(layout, dim)))


def axes_with_empty_shards(layout: Layout) -> list[int]:
    return axes_of(layout, layout.dims_with_empty_shards())


def replicated_on(x: paddle.Tensor, axes: Collection[int]) -> paddle.Tensor:
    """The same value, gathered or reduced over these mesh axes."""
    if not axes:
        return x
    layout = tensors.layout_of(x := with_linear_partials(x))
    return resharding.reshard(x, layout.mesh, layout.replacing(list(axes), REPLICATE).placements)


def with_linear_partials(x: paddle.Tensor) -> paddle.Tensor:
    """Our reshard has no gradient for the Partial that `max` returns, so one of Paddle's operators reduces it."""
    if needs_gradient(x) and not all(p.is_linear for p in tensors.layout_of(x).partials.values()):
        return paddle.maximum(x, x)
    return x


def split_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """An operator's first argument, however it was passed, and the others."""
    if args:
        return args[0], args[1:], kwargs
    key = "x" if "x" in kwargs else "input"
    return kwargs.get(key), (), {name: value for name, value in kwargs.items() if name != key}
