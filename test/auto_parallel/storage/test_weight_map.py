"""A mapping gives what NumPy gives, and the way back restores what was stored."""

import numpy as np
import pytest
from stored import assert_holds, counting

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.checkpoint import WeightMap, WeightRule

Q, K, V = counting(8, 3), counting(4, 3) + 100, counting(4, 3) + 200
QKV = {"q": Q, "k": K, "v": V}
CASES = {
    "names": (
        [("a.*.b.*", "x.*.*.y"), ("*", "model.*")],
        {"x.10.w.y": Q, "model.n": K, "other": V},
        {"a.10.b.w": Q, "n": K, "other": V},
    ),
    "transposed": (
        [WeightRule("fc.*", "dense.*", transpose=True)],
        {"dense.w": Q, "dense.b": Q[0], "dense.experts": counting(2, 3, 4)},
        {"fc.w": Q.T, "fc.b": Q[0], "fc.experts": counting(2, 3, 4).swapaxes(1, 2)},
    ),
    "fused": (
        [WeightRule("qkv", list("qkv"), transpose=True, sizes=[2, 1, 1])],
        QKV,
        {"qkv": np.concatenate([Q, K, V]).T},
    ),
    "fused by head": (
        [WeightRule("qkv", list("qkv"), transpose=True, axis=1, sizes=[2, 1, 1], groups=2)],
        QKV,
        {"qkv": np.concatenate([Q[:4], K[:2], V[:2], Q[4:], K[2:], V[2:]]).T},
    ),
    "split": ([WeightRule(["gate", "up"], "both", axis=0)], {"both": Q}, {"gate": Q[:4], "up": Q[4:]}),
    "reshaped": ([WeightRule("w", "c", shapes=((2, -1, 3), (-1, 3)))], {"c": Q}, {"w": Q.reshape(2, 4, 3)}),
    "reshaped and transposed": (
        [WeightRule("w", "c", transpose=True, shapes=((3, 2, -1), (-1, 3)))],
        {"c": Q},
        {"w": Q.T.reshape(3, 2, 4)},
    ),
    "tied": ([WeightRule("head", "lm", tied="words")], {"words": Q}, {"words": Q, "head": Q}),
    "not tied": (
        [WeightRule("head", "lm", transpose=True, tied="words")],
        {"words": K, "lm": V},
        {"words": K, "head": V.T},
    ),
}


def opened(tmp_path, arrays):
    checkpoint.export(arrays, tmp_path / "stored")
    return checkpoint.open(tmp_path / "stored")


@pytest.mark.parametrize("case", CASES)
def test_there_and_back(tmp_path, case):
    rules, stored, model = CASES[case]
    mapping = WeightMap(*rules)
    views = mapping.to_model(opened(tmp_path, stored))
    assert_holds(views, model)
    checkpoint.export(
        {key: views[key] for key in views if key != "other"}, tmp_path / "back", mapping=mapping
    )
    assert_holds(checkpoint.open(tmp_path / "back"), {key: stored[key] for key in stored if key != "other"})


@pytest.mark.parametrize(
    ("rules", "stored", "message"),
    [
        (
            [WeightRule("qkv", list("qkv"), axis=0)],
            {"q": Q, "k": K[:2], "v": V[:2]},
            r"Pass sizes=\[8, 2, 2\]",
        ),
        ([WeightRule("qkv", list("qkv"), axis=0)], {"q": Q, "k": K}, r"joins 'q' with \['v'\]"),
        ([WeightRule(list("abc"), "q", axis=0)], QKV, "8 does not split as"),
        ([WeightRule(list("ab"), "q", axis=2)], QKV, "has no axis 2"),
        ([WeightRule("w", "q", shapes=((2, 12), (3, 8)))], QKV, r"its shape is \[8, 3\], not \[3, 8\]"),
        ([("k", "q")], QKV, "another rule or tensor claims"),
        ([("w", "q"), ("w", "k")], {"k": K}, "the way back would differ"),
    ],
)
def test_what_could_not_be_undone_is_refused(tmp_path, rules, stored, message):
    with pytest.raises(dtx.DTensorError, match=message):
        WeightMap(*rules).to_model(opened(tmp_path, stored))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("a.*", "b"), {}, "as many stars"),
        ((["a", "b"], ["c", "d"]), {}, "on one side only"),
        ((["a", "b"], "c"), {"sizes": [1]}, "one size for each"),
        ((["a", "b"], "c"), {"groups": 0}, "positive"),
        ((None, "c"), {}, "needs a name"),
    ],
)
def test_a_bad_rule_is_refused(arguments, options, message):
    with pytest.raises(dtx.DTensorError, match=message):
        WeightRule(*arguments, **options)
