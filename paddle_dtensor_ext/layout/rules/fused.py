"""Kernels that only a GPU has: attention, rotary embeddings and fused norms.

Query heads and the fewer heads of keys that they share are one compound label.
"""

from typing import Any

from .rule import Labels, Operand, Rule, labels_of, operands_in, rule_for

# The dims of queries: in a batch, with all sequences end to end, and with heads first.
_BATCHED: Labels = ("b", None, "h", None)
_PACKED: Labels = (None, "h", None)
_HEADS_FIRST: Labels = ("b", "h", None, None)


def _attention(q: Operand, k: Operand, v: Operand, *masks: Any, labels: Labels = _BATCHED) -> Rule | None:
    """A mask has a batch dim and then a dim of heads, either of which may be broadcast."""
    operands = dict.fromkeys((q, k, v), labels)
    for mask in operands_in(*masks):
        if mask.ndim != 4 or "b" not in labels:
            return None
        operands[mask] = ["b" if mask.shape[0] > 1 else None, "h" if mask.shape[1] > 1 else None, None, None]
    return Rule(operands, [labels, None], shape=(*q.shape[:-1], v.shape[-1]))


def _with_log_sums(rule: Rule | None, at: int) -> Rule | None:
    """The logarithms of the softmax's denominators, which are result `at`: by sample, head and position."""
    if rule is None or rule.shape is None:
        return None
    sizes = dict(zip(rule.results[0] or (), rule.shape, strict=True))
    labels = [*(label for label in "bh" if label in sizes), None]
    results = [rule.results[0], *[None] * (at - 1), labels, None]
    return rule._replace(results=results, further_shapes={at: tuple(sizes[label] for label in labels)})


def _drawing(rule: Rule | None, draws: Any) -> Rule | None:
    return rule and rule._replace(draws=bool(draws))


def _flash_with(
    rule: Rule | None, dropout: float, causal: bool, gives_softmax: bool, is_test: bool, *_: Any
) -> Rule | None:
    return None if gives_softmax else _drawing(rule, dropout and not is_test)


@rule_for("flash_attn")
def _flash(q: Operand, k: Operand, v: Operand, seed: Any, mask: Any, *options: Any) -> Rule | None:
    return _flash_with(_with_log_sums(_attention(q, k, v, mask), 2), *options)


@rule_for("flashmask_attention")
def _flash_by_ranges(
    q: Operand, k: Operand, v: Operand, ranges: Any, seed: Any, *options: Any
) -> Rule | None:
    return _flash(q, k, v, seed, ranges, *options)


@rule_for("flashmask_attention_v2")
def _flash_by_ranges_2(q: Operand, k: Operand, v: Operand, *rest: Any) -> Rule | None:
    return _with_log_sums(_attention(q, k, v, *rest), 1)


@rule_for("flash_attn_v3")
def _flash_3(q: Operand, k: Operand, v: Operand, *rest: Any) -> Rule | None:
    return None if operands_in(*rest) else _with_log_sums(_attention(q, k, v), 1)


@rule_for("flash_attn_unpadded")
def _flash_packed(q: Operand, k: Operand, v: Operand, *rest: Any) -> Rule | None:
    return _flash_with(_attention(q, k, v, rest[3], labels=_PACKED), *rest[7:])


@rule_for("flash_attn_v3_varlen")
def _flash_3_packed(q: Operand, k: Operand, v: Operand, *rest: Any) -> Rule | None:
    return None if operands_in(*rest[4:8]) else _with_log_sums(_attention(q, k, v, labels=_PACKED), 1)


def _stacked(qkv: Operand, labels: Labels, mask: Any) -> Rule | None:
    """With several queries for each key, the result's heads are in an order that no split of the keys' keeps."""
    *leading, parts, heads, width = qkv.shape
    own = [*labels[:-2], None, "h" if parts == 3 else None, None]
    result = [*own[:-3], *own[-2:]]
    return None if mask else Rule({qkv: own}, [result, None], shape=(*leading, (parts - 2) * heads, width))


@rule_for("flash_attn_qkvpacked")
def _flash_stacked(qkv: Operand, seed: Any, mask: Any, *options: Any) -> Rule | None:
    return _flash_with(_stacked(qkv, _BATCHED, mask), *options)


@rule_for("flash_attn_varlen_qkvpacked")
def _flash_stacked_packed(qkv: Operand, *rest: Any) -> Rule | None:
    return _flash_with(_stacked(qkv, _PACKED, rest[3]), *rest[7:])


@rule_for("memory_efficient_attention")
def _efficient(q: Operand, k: Operand, v: Operand, bias: Any, *rest: Any) -> Rule | None:
    """Tensors of sequence lengths describe the whole batch."""
    dropout, _, is_test = rest[7:]
    labels = (None, None, "h", None) if operands_in(*rest) else _BATCHED
    return _drawing(_attention(q, k, v, bias, labels=labels), dropout and not is_test)


@rule_for("fused_dot_product_attention")
def _cudnn(q: Operand, k: Operand, v: Operand, bias: Any, *rest: Any) -> Rule | None:
    dropout, is_training = rest[3:5]
    return None if operands_in(*rest) else _drawing(_attention(q, k, v, bias), dropout and is_training)


@rule_for("variable_length_memory_efficient_attention")
def _efficient_by_lengths(q: Operand, k: Operand, v: Operand, *rest: Any) -> Rule | None:
    rule = _attention(q, k, v, rest[2], labels=_HEADS_FIRST)
    lengths = {x: ["b", *[None] * (x.ndim - 1)] for x in rest[:2]}
    return rule and rule._replace(operands={**rule.operands, **lengths})


def _by_position(table: Operand) -> Labels:
    return ["s", None] if table.ndim == 2 else [None, "s", None, None]


@rule_for("fused_rotary_position_embedding")
def _rotary(q: Operand, k: Any, v: Any, sin: Any, cos: Any, positions: Any, *options: Any) -> Rule | None:
    """Without tables the kernel counts positions from 0, so it needs whole sequences."""
    rotated, is_time_major = operands_in(q, k, v), any(options[1:2])
    if (v and not k) or any(x.shape[:2] != q.shape[:2] for x in rotated):
        return None
    position = "s" if sin and cos else None
    labels = [position, "b", "h", None] if is_time_major else ["b", position, "h", None]
    operands: dict[Operand, Labels] = dict.fromkeys(rotated, labels)
    if positions:
        operands[positions] = ["b", position]
    elif position:
        if sin.shape[_by_position(sin).index("s")] != q.shape[labels.index("s")]:
            return None
        operands |= {table: _by_position(table) for table in (sin, cos)}
    further = {at: x.shape for at, x in enumerate(rotated) if at}
    return Rule(operands, [*[labels] * len(rotated), None], shape=q.shape, further_shapes=further)


@rule_for("fused_partial_rope")
def _partly_rotary(x: Operand, cos: Operand, sin: Operand) -> Rule:
    labels = ["b", "s", "h", None]
    return Rule({x: labels, cos: _by_position(cos), sin: _by_position(sin)}, [labels])


@rule_for("fast_ln fast_rms_norm")
def _norm_of_rows(x: Operand, *_: Any) -> Rule:
    labels = labels_of(x, [x.ndim - 1])
    return Rule({x: labels}, [labels, labels[:-1]])


@rule_for("fused_rms_norm_quant")
def rms_norm(x: Operand, bias: Any, residual: Any, *rest: Any) -> Rule:
    first = rest[3]
    labels = labels_of(x, range(first, x.ndim))
    operands = dict.fromkeys(operands_in(x, residual), labels)
    return Rule(operands, [labels, labels if residual else None, labels[:first]])


@rule_for("fused_bias_act")
def _activation(x: Operand, *rest: Any) -> Rule:
    """A gated activation pairs the halves of the last dim."""
    labels = labels_of(x, [x.ndim - 1] if rest[4].endswith("glu") else ())
    return Rule({x: labels} | dict.fromkeys(operands_in(*rest), labels[-1:]), [labels])
