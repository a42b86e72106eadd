"""Calls of GPU kernels that their rules do not cover, done with other operators so that nothing is gathered."""

import math
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import _C_ops

from ...layout import Layout
from ...layout.rules import Operand, Rule
from ...layout.rules.rule import labels_of, operands_in
from ...runtime import tensors
from ..gate import decomposes, operator
from ..routes import Site

_HEADS = -2


def _copies_needed(q: Layout, key_heads: int) -> int:
    """How often each key must be repeated, so that every rank's queries can have keys of their own."""
    parts, group = q.mesh.size(q.dim_axes[_HEADS]), q.shape[_HEADS] // key_heads
    if key_heads >= parts:
        return 1
    return next((n for n in range(1, group) if group % n == 0 and key_heads * n % parts == 0), group)


def _lacks_keys(q: Operand, k: Operand, v: Operand, *rest: Any) -> bool:
    """A mask or a scale for each key head would have to be repeated too."""
    has_heads = any(x.ndim > 1 and x.shape[1] not in (1, q.shape[_HEADS]) for x in operands_in(*rest))
    return not has_heads and _copies_needed(q.layout, k.shape[_HEADS]) > 1


@decomposes(
    "flash_attn_unpadded flash_attn_v3 flash_attn_v3_varlen flashmask_attention flashmask_attention_v2 "
    "fused_dot_product_attention",
    _lacks_keys,
)
def _with_more_keys(op: Any, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, *rest: Any) -> Any:
    copies = _copies_needed(tensors.layout_of(q), k.shape[_HEADS])
    return op(q, _repeated(k, copies), _repeated(v, copies), *rest)


def _repeated(x: paddle.Tensor, copies: int) -> paddle.Tensor:
    *leading, heads, width = x.shape
    if copies == 1:
        return x
    return x.unsqueeze(-2).expand([*leading, heads, copies, width]).reshape([*leading, heads * copies, width])


def _flash_drops(
    seed: Any, mask: Any, p: float, causal: bool, gives_softmax: bool, is_test: bool, *_: Any
) -> bool:
    return bool(p) and not is_test


@decomposes("flash_attn", lambda q, k, v, *rest: _flash_drops(*rest) or _lacks_keys(q, k, v, *rest))
def _flash(op: Any, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, *rest: Any) -> Any:
    if not _flash_drops(*rest):
        return _with_more_keys(op, q, k, v, *rest)
    _, mask, p, is_causal, gives_softmax = rest[:5]
    # The last query sees the last key.
    result, weights = _in_the_open(q, k, v, mask, p, k.shape[1] - q.shape[1] if is_causal else None)
    return result, weights if gives_softmax else None, None, None


@decomposes(
    "memory_efficient_attention",
    lambda q, k, v, bias, *rest: rest[7] and not rest[9] and not operands_in(*rest),
)
def _efficient(op: Any, q: paddle.Tensor, k: paddle.Tensor, v: paddle.Tensor, bias: Any, *rest: Any) -> Any:
    is_causal, p, scale = rest[6:9]
    # The first query sees the first key, and a negative scale stands for the usual one.
    return (
        _in_the_open(q, k, v, bias, p, 0 if is_causal else None, scale if scale >= 0 else None)[0],
        None,
        None,
    )


def _in_the_open(
    q: Any, k: Any, v: Any, mask: Any, p: float, seen_ahead: int | None, scale: float | None = None
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Attention and its weights, with our dropout, since a fused kernel's mask follows the piece."""
    k, v = (_repeated(each, q.shape[2] // each.shape[2]) for each in (k, v))
    q, k, v = (each.transpose([0, 2, 1, 3]) for each in (q, k, v))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    scores = paddle.matmul(q * scale, k, transpose_y=True)
    if seen_ahead is not None:
        future = paddle.triu(paddle.full(scores.shape[-2:], -math.inf, "float32"), 1 + seen_ahead)
        scores = scores + future.astype(scores.dtype)
    weights = F.dropout(F.softmax(scores if mask is None else scores + mask), p)
    return paddle.matmul(weights, v).transpose([0, 2, 1, 3]), weights


def _lie_apart(q: Operand, k: Any, v: Any, *_: Any) -> bool:
    """One call would cut all of them alike, at the fewest heads."""
    kinds = {(x.layout.placements, x.splits(_HEADS) and x.shape[_HEADS]) for x in operands_in(q, k, v)}
    return len(kinds) > 1 or (v and not k)


@decomposes("fused_rotary_position_embedding", _lie_apart)
def _rotate_each(op: Any, q: Any, k: Any, v: Any, *rest: Any) -> tuple[Any, ...]:
    return tuple(None if x is None else op(x, None, None, *rest)[0] for x in (q, k, v))


def _rows_rule(op: Any, first: int, x: Operand, *rest: Any) -> Rule:
    labels = labels_of(x, range(first, x.ndim))
    like = [each for each in operands_in(x, *rest) if each.shape == x.shape]

    residual = [labels if rest[1] else None] if op.__name__ == "fused_bias_residual_layernorm" else []
    return Rule(dict.fromkeys(like, labels), [labels, *residual, labels[:first]])


@operator(_rows_rule)
def _norm_by_rows(site: Site, op: Any, first: int, x: paddle.Tensor, *rest: Any) -> tuple[Any, ...]:
    found = op(x, *rest)
    count = len(found) // 2
    if not site.is_member:  # where Paddle leaves their size open
        return *found[:count], *(x.detach().astype("float32").sum(list(range(first, x.ndim))),) * count
    return *found[:count], *(flat.detach().reshape(x.shape[:first]) for flat in found[count:])


@decomposes("fused_bias_residual_layernorm fused_rms_norm_ext")
def _norm(op: Any, x: paddle.Tensor, *rest: Any) -> tuple[Any, ...]:
    """The second half of the results are flat statistics. A split of the rows can be told only of their shaped form."""
    found = _norm_by_rows(op, x.ndim - 1 if op.__name__ == "fused_rms_norm_ext" else rest[6], x, *rest)
    count = len(found) // 2
    return *found[:count], *(shaped.reshape([-1]) for shaped in found[count:])


@decomposes("fused_bias_dropout_residual_layer_norm")
def _dropout_add_norm(
    op: Any, x: paddle.Tensor, residual: paddle.Tensor, bias: Any, *rest: Any
) -> paddle.Tensor:
    scale, shift, p, is_test, _, _, mode, epsilon = rest
    mode = "upscale_in_train" if mode == "upscale_in_train" else "downscale_in_infer"
    dropped = F.dropout(x if bias is None else x + bias, p, training=not is_test, mode=mode)
    return F.layer_norm(residual + dropped, x.shape[-1], scale, shift, epsilon)


def _needs_own_product(
    x: Operand, y: Operand, bias: Any, transpose_x: bool, transposed: bool, activation: str
) -> bool:
    return transpose_x or activation != "none" or x.splits(-1) or y.splits(-1 if transposed else 0)


@decomposes("fused_gemm_epilogue", _needs_own_product)
def _product(
    op: Any, x: paddle.Tensor, y: paddle.Tensor, bias: paddle.Tensor, *options: Any
) -> tuple[Any, None]:
    transpose_x, transposed, activation = options
    result = _C_ops.matmul(x, y, transpose_x, transposed) + bias
    # cuBLAS has only the approximate GELU.
    activate = {"none": lambda z: z, "relu": F.relu, "gelu": lambda z: F.gelu(z, approximate=True)}[
        activation
    ]
    return activate(result), None


@decomposes("legacy.fused_gemm_epilogue")
def _legacy_product(
    op: Any, x: paddle.Tensor, y: paddle.Tensor, bias: paddle.Tensor, *named: Any
) -> paddle.Tensor:
    options = {"trans_x": False, "trans_y": False, "activation": "none"}
    options.update(zip(named[::2], named[1::2], strict=True))
    return _product(op, x, y, bias, options["trans_x"], options["trans_y"], options["activation"])[0]
