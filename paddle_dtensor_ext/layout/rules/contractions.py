"""Products and convolutions."""

from typing import Any

from .rule import Labels, Operand, Rule, labels_of, operands_in, rule_for


@rule_for("__matmul__ bmm matmul mv")
def matmul(x: Operand, y: Operand, transpose_x: bool = False, transpose_y: bool = False) -> Rule | None:
    def labels(factor: Operand, matrix: str, transposed: bool) -> Labels:
        return (
            ["k"] if factor.ndim == 1 else [*range(2 - factor.ndim, 0), *matrix[:: -1 if transposed else 1]]
        )

    left, right = labels(x, "mk", transpose_x), labels(y, "kn", transpose_y)
    if x.shape[left.index("k")] != y.shape[right.index("k")]:
        return None
    kept = [label for label in "mn" if label in (*left, *right)]
    return Rule({x: left, y: right}, [[*range(2 - max(x.ndim, y.ndim), 0), *kept]])


@rule_for("__rmatmul__")
def _reflected(y: Operand, x: Operand) -> Rule | None:
    return matmul(x, y)


@rule_for("linear linear_v2")
def _linear(x: Operand, weight: Operand, bias: Operand | None, transposed: bool = False) -> Rule | None:
    """Each rank would add the bias to its addend, so the inner dim is whole. See `ops/decompositions/composites.py`."""
    if (product := matmul(x, weight, False, transposed)) is None or (bias and bias.ndim != 1):
        return None
    operands = {
        y: [None if label == "k" else label for label in labels] for y, labels in product.operands.items()
    }
    return Rule(operands | dict.fromkeys(operands_in(bias), "n"), product.results)


@rule_for("fused_gemm_epilogue")
def _fused_linear(
    x: Operand, weight: Operand, bias: Operand, transpose_x: bool, transposed: bool, activation: str
) -> Rule | None:
    """With an activation the kernel takes only some widths, which a piece may lack."""
    rule = None if transpose_x or activation != "none" else _linear(x, weight, bias, transposed)
    return rule and rule._replace(results=[*rule.results, None])


@rule_for("dot")
def _dot(x: Operand, y: Operand) -> Rule | None:
    return Rule({x: labels_of(x), y: labels_of(y)}, [labels_of(x)[:-1]]) if x.shape == y.shape else None


@rule_for("einsum")
def _einsum(inputs: list[Operand], equation: str) -> Rule | None:
    def labels(term: str, ndim: int) -> Labels:
        head, dots, tail = term.partition("...")
        return [*head, *(range(len(head + tail) - ndim, 0) if dots else ()), *tail]

    terms, result = equation.replace(" ", "").split("->")
    operands = {x: labels(term, x.ndim) for x, term in zip(inputs, terms.split(","), strict=True)}
    batch = max(sum(isinstance(label, int) for label in each) for each in operands.values())
    kept = labels(result, len(result.replace("...", "")) + batch)
    # A diagonal needs both of its dims whole.
    repeated = {label for each in (*operands.values(), kept) for label in each if each.count(label) > 1}
    operands = {x: [None if label in repeated else label for label in each] for x, each in operands.items()}
    return Rule(operands, [[None if label in repeated else label for label in kept], None])


def _convolution(x: Operand, weight: Operand, options: tuple[Any, ...], channels: str) -> Rule:
    groups = next(option for option in options if type(option) is int)
    inputs, outputs = ("i", "o") if groups == 1 else (None, None)
    space, is_last = [None] * (x.ndim - 2), options[-1].endswith("C")

    def image(channel: str | None) -> Labels:
        return ["b", *space, channel] if is_last else ["b", channel, *space]

    kernel = [*(channels if groups == 1 else [None, None]), *space]
    return Rule({x: image(inputs), weight: kernel}, [image(outputs)])


@rule_for("conv2d conv3d depthwise_conv2d")
def _conv(x: Operand, weight: Operand, *options: Any) -> Rule:
    return _convolution(x, weight, options, "oi")


@rule_for("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose")
def _transposed_conv(x: Operand, weight: Operand, *options: Any) -> Rule:
    return _convolution(x, weight, options, "io")


@rule_for("depthwise_conv2d_bias depthwise_conv3d_bias")
def _conv_with_bias(x: Operand, *_: Any) -> Rule:
    labels = labels_of(x, range(1, x.ndim))
    return Rule({x: labels}, [labels])
