"""Random operators whose values do not depend on the mesh: each element comes from a key and its global index."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops
from paddle.nn.initializer import Initializer
from paddle.nn.initializer.lazy_init import lazy_init_helper

from ... import dtypes
from ...eager import views
from ...eager.gradients import needs_gradient
from ...errors import ArgumentError
from ...fill import draws, formulas, kernels, lazy_parameters, shards
from ...fill.formulas import Formula
from ...layout.rules.pointwise import aligned
from ...mapping import scope
from ...runtime import devices, hooks, memory, tensors, version
from ...runtime.autograd import Node
from ...runtime.patcher import Patcher
from ...runtime.rebinding import wrap_everywhere
from ..gate import decomposes, operator
from ..routes import Site

_RETURNS_MASK = version.NUMBERS < (3,)
_SINGLE = np.dtype(np.float32)


def _drawn(formula: Formula, like: paddle.Tensor, dtype: np.dtype, seed: int = 0) -> paddle.Tensor:
    layout = tensors.layout_of(like).reduced
    formula.check(dtype)
    return shards.create(layout, dtype, devices.device_of(like), formula, seed or draws.next_key(layout.mesh))


def _chances(like: paddle.Tensor, seed: int = 0) -> paddle.Tensor:
    return _drawn(formulas.Uniform(), like, _SINGLE, seed)


class _Drop(Node):
    """Its own transpose, so the backward draws the mask again, and nothing is saved."""

    @staticmethod
    def forward(ctx: Any, piece: paddle.Tensor, drop: Callable[..., paddle.Tensor]) -> paddle.Tensor:
        ctx.drop = drop
        return drop(piece)

    @staticmethod
    def backward(ctx: Any, gradient: paddle.Tensor) -> paddle.Tensor:
        return _Drop.record(gradient, ctx.drop) if needs_gradient(gradient) else ctx.drop(gradient)


@operator(lambda x, _: aligned([x]))
def _dropped(site: Site, x: paddle.Tensor, drop: Callable[..., paddle.Tensor]) -> paddle.Tensor:
    """The key is inside `drop`, where it does not make each call a new one for the gate."""
    if not (box := site.box_of(0)) or not box.size:
        return x * 1.0
    drop = functools.partial(drop, box=box)
    return _Drop.record(x, drop) if needs_gradient(x) else drop(x)


@decomposes("dropout", lambda x, seed_tensor, *_: seed_tensor is None and dtypes.is_float(x.dtype))
def _dropout(op: Any, x: paddle.Tensor, _: None, p: Any, is_test: bool, mode: str, *seed: Any) -> Any:
    p, upscales = p.item() if isinstance(p, paddle.Tensor) else p, mode == "upscale_in_train"
    if not 0 <= p <= 1:
        raise ArgumentError(f"dropout: the probability is {p}. Pass one from 0 to 1.")
    if is_test:
        result = x * (1.0 if upscales else 1.0 - p)
    else:
        layout, scale = tensors.layout_of(x), 1 / (1 - p) if upscales and p < 1 else 1.0
        key = draws.next_key(layout.mesh)
        result = _dropped(
            x, functools.partial(kernels.drop_box, shape=layout.shape, key=key, p=p, scale=scale)
        )
    return (result, None) if _RETURNS_MASK else result


@decomposes("fused_dropout_add", lambda x, y, seed_tensor, *_: seed_tensor is None)
def _dropout_add(
    op: Any, x: paddle.Tensor, y: paddle.Tensor, _: None, p: Any, is_test: bool, mode: str, *seed: Any
) -> Any:
    return F.dropout(x, p, training=not is_test, mode=mode) + y, None


@decomposes("bernoulli")
def _bernoulli(op: Any, x: paddle.Tensor) -> paddle.Tensor:
    return (_chances(x) < x.detach().astype("float32")).astype(x.dtype)


def _overwritten(x: paddle.Tensor, values: paddle.Tensor) -> paddle.Tensor:
    """As after Paddle's in-place draws, the old values get a gradient of zero."""
    if not x.stop_gradient and not x.is_leaf:
        x.scale_(0.0)
    shards.overwrite(x, tensors.spec_of(x), values)
    views.follow_write(x)
    return x


@decomposes("uniform_inplace_", lambda x, low, high, seed, diagonal, *_: not diagonal)
def _uniform(op: Any, x: paddle.Tensor, low: float, high: float, seed: int, *_: Any) -> paddle.Tensor:
    return _overwritten(x, _drawn(formulas.Uniform(low, high), x, memory.dtype_of(x), seed))


@decomposes("gaussian_inplace_")
def _normal(op: Any, x: paddle.Tensor, mean: float, std: float, seed: int) -> paddle.Tensor:
    return _overwritten(x, _drawn(formulas.Normal(mean, std), x, memory.dtype_of(x), seed))


@decomposes("exponential_", lambda x, rate: x.dtype.kind != "c")
def _exponential(op: Any, x: paddle.Tensor, rate: float) -> paddle.Tensor:
    return _overwritten(x, (_C_ops.log1p(-_chances(x)) / -rate).astype(x.dtype))


@hooks.RANDOM.implement
def _apply(patcher: Patcher) -> None:
    for name in ("rand_like", "randn_like", "randint_like"):
        if hasattr(paddle, name):
            wrap_everywhere(patcher, (paddle,), name, functools.partial(_like, name))
    for name in ("dropout", "alpha_dropout", "feature_alpha_dropout"):
        if hasattr(F, name):
            wrap_everywhere(patcher, (F,), name, functools.partial(_with_dense_mask, name))
    wrap_everywhere(patcher, (paddle,), "normal", _with_dense_noise)
    for kind in _with_subclasses(paddle.distribution.Distribution):
        for name in {"sample", "rsample"} & vars(kind).keys():
            patcher.wrap(kind, name, _with_dense_noise)
    for kind in (Initializer, *Initializer.__subclasses__()):
        if "__call__" in vars(kind):
            patcher.wrap(kind, "__call__", _initialize)


def _input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("x", kwargs.get("input"))


def _like(name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> paddle.Tensor:
    """Paddle's own function reads the arguments, for a tensor of one element."""
    x = _input_of(args, kwargs)
    if not tensors.supported_spec(x):
        return stock(*args, **kwargs)
    rest = {key: value for key, value in kwargs.items() if key not in ("x", "input")}
    with draws.seeded(0):
        sample = stock(paddle.zeros([1], x.dtype), *args[1:], **rest)
    dtype = memory.dtype_of(sample)
    if name == "randint_like":
        bounds = dict(zip(("low", "high"), args[1:], strict=False)) | rest
        low, high = bounds.get("low", 0), bounds.get("high")
        formula = formulas.Integers(0, low) if high is None else formulas.Integers(low, high)
        return _drawn(formula, x, np.dtype(np.int64)).astype(sample.dtype)
    result = _drawn(formulas.Uniform() if name == "rand_like" else formulas.Normal(), x, dtype)
    result.stop_gradient = sample.stop_gradient
    return result


def _with_dense_mask(name: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> paddle.Tensor:
    """Along an axis, and in the alpha forms, Paddle draws the mask as a dense tensor, which all ranks must share."""
    is_dense = name != "dropout" or (args[2] if len(args) > 2 else kwargs.get("axis")) is not None
    if not is_dense or not (spec := tensors.supported_spec(_input_of(args, kwargs))):
        return stock(*args, **kwargs)
    with draws.seeded(draws.next_key(spec.layout.mesh)):
        return stock(*args, **kwargs)


def _with_subclasses(kind: Any) -> list[Any]:
    return list(
        dict.fromkeys([kind, *(each for child in kind.__subclasses__() for each in _with_subclasses(child))])
    )


def _with_dense_noise(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`normal` and the distributions draw dense noise for their parameters, which all ranks must share."""
    is_method = args and isinstance(args[0], paddle.distribution.Distribution)
    given = vars(args[0]).values() if is_method else (*args, *kwargs.values())
    if (spec := next(filter(None, map(tensors.supported_spec, given)), None)) is None:
        return stock(*args, **kwargs)
    with draws.seeded(draws.next_key(spec.layout.mesh)):
        return stock(*args, **kwargs)


def _initialize(stock: Callable[..., Any], self: Initializer, param: Any, block: Any = None) -> Any:
    spec = tensors.supported_spec(param)
    if spec is None or spec.is_placeholder or lazy_init_helper().state:
        result = stock(self, param, block)
        scope.count_write(param)
        return result
    has_forward = type(self).forward is not Initializer.forward
    run = functools.partial(self.forward) if has_forward else lambda whole, block: stock(self, whole, block)
    initial = lazy_parameters.initial_of(param, run)
    is_fixed = isinstance(initial.values, np.ndarray | formulas.Constant)
    lazy_parameters.fill(param, initial, 0 if is_fixed else draws.next_key(spec.layout.mesh))
    views.follow_write(param)
    return None
