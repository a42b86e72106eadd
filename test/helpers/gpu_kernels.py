"""Stand-ins for kernels that only a GPU has, under their names and behind the gate, made of dense CPU operators."""

import itertools
import math
from unittest import mock

import conformance
import numpy as np
import paddle
import paddle.nn.functional as F

from paddle_dtensor_ext.runtime import native, tensors

_draw = np.random.default_rng(0)
SHAPES = {
    "q": (3, 6, 8, 4), "k": (3, 6, 4, 4), "v": (3, 6, 4, 4), "k1": (3, 6, 1, 4), "k2": (3, 6, 2, 4),
    "qkv": (3, 6, 3, 4, 4), "tq": (9, 8, 4), "tk": (9, 4, 4), "mask": (3, 1, 6, 6), "sin": (1, 6, 1, 4),
    "cos": (1, 6, 1, 4), "x": (3, 6, 8), "r": (3, 6, 8), "scale": (8,), "shift": (8,), "w": (8, 8),
}  # fmt: skip
OPERANDS = {name: _draw.standard_normal(shape).astype("float32") for name, shape in SHAPES.items()} | {
    "positions": _draw.integers(0, 6, (3, 6)),
    "ranges": _draw.integers(1, 7, (3, 1, 6, 1))
    .astype("int32")
    .clip(np.arange(1, 7)[:, None])
    .astype("int32"),
    "edges": np.array([0, 4, 9], "int32"),
}
KERNELS = {}


class kernel:
    """No function, which the gate would take for a user's."""

    def __init__(self, function):
        self.__name__, self.function = function.__name__, function
        KERNELS[self.__name__] = self

    def __call__(self, *args):
        if any(map(tensors.is_dist, args)):
            return native.load().pass_gate(self, args, {})
        assert all(0 not in x.shape for x in args if isinstance(x, paddle.Tensor)), "no operand is empty"
        return self.function(*args)


def patch():
    return mock.patch.multiple(paddle._C_ops, create=True, **KERNELS)


def use_operands():
    """On a rank, in place of the conformance suite's own."""
    from paddle.incubate.nn.memory_efficient_attention import memory_efficient_attention
    from paddle.nn.functional.flash_attention import flash_attn_unpadded

    conformance.OPERANDS = OPERANDS
    conformance.SCOPE |= {
        "C": paddle._C_ops,
        "fused": paddle.incubate.nn.functional,
        "efficient": memory_efficient_attention,
        "unpadded": flash_attn_unpadded,
    }


def unset():
    """A result that the call did not ask for."""
    return paddle.Tensor()


def attend(q, k, v, mask=None, causal=False, p=0.0):
    assert q.shape[0] == k.shape[0] and q.shape[2] % k.shape[2] == 0 and k.shape[:3] == v.shape[:3]
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, k, v))
    scores = paddle.matmul(q, k, transpose_y=True) / math.sqrt(q.shape[-1])
    if causal:
        scores = scores + paddle.triu(paddle.full(scores.shape[-2:], -1e9), 1)
    scores = scores if mask is None else scores + mask
    weights = F.dropout(F.softmax(scores), p)
    return paddle.matmul(weights, v).transpose([0, 2, 1, 3]), paddle.logsumexp(scores, -1).detach()


@kernel
def flash_attn(q, k, v, seed, mask, p, causal, gives_softmax, is_test, name):
    result, log_sums = attend(q, k, v, mask, causal, 0.0 if is_test else p)
    return result, unset(), log_sums, paddle.zeros([2], "int64")


@kernel
def flashmask_attention(q, k, v, ranges, seed, p, *options):
    """Rows from a key's start on do not see it."""
    assert ranges.shape[0] == q.shape[0] and ranges.shape[1] in (1, k.shape[2])
    starts = ranges.repeat_interleave(q.shape[2] // ranges.shape[1], 1).transpose([0, 1, 3, 2])
    hidden = paddle.arange(q.shape[1], dtype=starts.dtype).unsqueeze(1) >= starts
    return flash_attn(q, k, v, seed, hidden.astype("float32") * -1e9, p, *options)


@kernel
def flash_attn_v3(q, k, v, *rest):
    return attend(q, k, v, None, rest[5])


@kernel
def flash_attn_unpadded(q, k, v, starts, key_starts, seed, mask, longest, longest_key, scale, p, causal, *_):
    edges = starts.tolist()
    spans = [slice(*pair) for pair in itertools.pairwise(edges)]
    return paddle.concat(
        [attend(q[None, at], k[None, at], v[None, at], None, causal, p)[0][0] for at in spans]
    ), unset()


@kernel
def flash_attn_qkvpacked(qkv, *rest):
    q = qkv[:, :, :-2].flatten(2, 3)
    return flash_attn(q, qkv[:, :, -2], qkv[:, :, -1], *rest)


@kernel
def memory_efficient_attention(q, k, v, bias, *rest):
    return *attend(q, k, v, bias, rest[6], 0.0 if rest[9] else rest[7]), paddle.zeros([2], "int64")


@kernel
def fused_dot_product_attention(
    q, k, v, bias, starts, key_starts, scale, p, is_training, mask_kind, bias_kind
):
    return *attend(q, k, v, bias, mask_kind == "causal", p if is_training else 0.0), unset()


@kernel
def fused_rotary_position_embedding(q, k, v, sin, cos, positions, is_neox, is_time_major=False, base=1e4):
    def rotated(x):
        x = x.transpose([1, 0, 2, 3]) if is_time_major else x
        length, width = x.shape[1], x.shape[3]
        if sin is None:
            angles = paddle.to_tensor(np.outer(range(length), base ** -(np.arange(width) / width)), "float32")
            tables = angles.sin(), angles.cos()
        else:
            tables = sin.detach().reshape([-1, width]), cos.detach().reshape([-1, width])
        assert tables[0].shape[0] == length if positions is None else positions.shape == x.shape[:2]
        sines, cosines = (
            (table if positions is None else table[positions]).unsqueeze(-2) for table in tables
        )
        x = x * cosines + x.flip(-1) * sines
        return x.transpose([1, 0, 2, 3]) if is_time_major else x

    return tuple(unset() if x is None else rotated(x) for x in (q, k, v))


def _inverse_root(x, epsilon):
    return (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()


@kernel
def fast_rms_norm(x, scale, epsilon):
    factor = _inverse_root(x, epsilon)
    return x * factor * scale, factor.detach().squeeze(-1)


@kernel
def fused_rms_norm_ext(x, scale, epsilon):
    result, factor = fast_rms_norm(x, scale, epsilon)
    return result, factor.flatten()


@kernel
def fused_rms_norm_quant(x, bias, residual, scale, shift, epsilon, first, *_):
    assert first == x.ndim - 1
    total = x if residual is None else x + residual
    return fast_rms_norm(total, scale, epsilon)[0], unset() if residual is None else total


@kernel
def fused_bias_residual_layernorm(x, bias, residual, scale, shift, epsilon, alpha, first, *_):
    total = x if residual is None else x + alpha * residual
    statistics = total.detach().mean(-1).flatten(), total.detach().var(-1).flatten()
    return (
        F.layer_norm(total, x.shape[first:], scale, shift, epsilon),
        unset() if residual is None else total,
        *statistics,
    )


@kernel
def fused_bias_dropout_residual_layer_norm(x, residual, bias, scale, shift, p, is_test, *rest):
    return F.layer_norm(
        residual + F.dropout(x + bias, p, training=not is_test), x.shape[-1], scale, shift, rest[-1]
    )


@kernel
def fused_bias_act(x, bias, scales, shift, smooth, activation, *_):
    if activation == "gelu":
        return F.gelu(x + bias)
    gate, value = (x + bias).chunk(2, -1)
    return F.silu(gate) * value


@kernel
def fused_gemm_epilogue(x, y, bias, transpose_x, transposed, activation):
    result = paddle.matmul(x, y, transpose_x, transposed) + bias
    return F.relu(result) if activation == "relu" else result, unset()
