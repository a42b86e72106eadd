"""Stored values keep their meaning: overflow, FP8 scales, uint16 and unknown dtypes."""

import json
import pickle

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file
from support import S, dense, local, mesh_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint, dtypes
from paddle_dtensor_ext.cli import main
from paddle_dtensor_ext.testing import run_ranks

FP8, BF16 = dtypes.FLOAT8_E4M3FN, dtypes.BFLOAT16


def write(path, **entries):
    """A safetensors file of `key=(dtype's code, array)`."""
    header, data = {}, b""
    for key, (code, array) in entries.items():
        header[key] = {
            "dtype": code,
            "shape": array.shape,
            "data_offsets": [len(data), len(data) + array.nbytes],
        }
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def test_an_overflow_in_one_ranks_shard_raises_on_all_before_anything_changes(tmp_path):
    checkpoint.save({"a": np.ones(2, "f4"), "w": np.array([1, 100000], "f4"), "step": 1}, tmp_path)

    def check():
        state = {key: sharded([0, 0], mesh_of(), S(0), dtype="float16") for key in "aw"} | {"step": 0}
        with pytest.raises(
            dtx.CheckpointError, match=r"'w' holds 100000, which overflows float16.*on rank 1"
        ):
            checkpoint.load(state, tmp_path)
        assert state["step"] == 0 and not whole(state["a"]).any()

    run_ranks(check, 2)


@pytest.mark.parametrize(
    ("stored", "target", "fits", "overflows"),
    [
        ("f4", "f2", [65519, -np.inf, np.nan, 1e-30], -65520),
        (BF16, "f2", [60000, np.inf], 1e6),
        ("f4", BF16, [3e38], np.finfo("f4").min),
        ("f8", "f4", [1e38], 1e39),
        ("f2", FP8, [448, np.nan], 500),
        ("f4", FP8, [1], np.inf),
        ("c16", "c8", [1 + 1e38j], 1 + 1e39j),
    ],
    ids=str,
)
def test_a_narrowing_rounds_but_never_overflows(stored, target, fits, overflows):
    values, out = np.array(fits, stored), np.zeros(len(fits), target)
    checkpoint.load({"w": out}, {"w": values})
    assert out.tobytes() == values.astype(target).tobytes()
    with pytest.raises(dtx.CheckpointError, match="overflows"):
        checkpoint.load({"w": np.zeros(len(fits) + 1, target)}, {"w": np.array([*fits, overflows], stored)})


@pytest.mark.parametrize("suffix", ["weight_scale_inv", "weight_scale"])
def test_an_fp8_weight_is_multiplied_by_its_scale(tmp_path, suffix):
    arrays = {"weight": np.array([[1, 2]], FP8), suffix: np.array(0.5, "f4")}
    checkpoint.export(arrays, tmp_path / "hub")
    checkpoint.save(arrays, tmp_path / "native")
    for source in (tmp_path / "hub", tmp_path / "native", arrays):
        model = paddle.nn.Linear(1, 2, bias_attr=False)
        assert checkpoint.load(model, source) == ([], [])
        assert model.weight.tolist() == [[0.5, 1]]
    checkpoint.export(tmp_path / "hub", tmp_path / "wide.safetensors", dtype="float32")
    assert {key: each.tolist() for key, each in load_file(tmp_path / "wide.safetensors").items()} == {
        "weight": [[0.5, 1]]
    }


@pytest.mark.parametrize(
    ("shape", "scale_shape", "block", "configured"),
    [
        ((300, 200), (3, 2), (128, 128), False),
        ((300, 200), (3, 2), (100, 100), True),
        ((64, 96), (2, 3), (32, 32), False),
        ((5, 5), (5,), (1, 5), False),
        ((5, 7), (5, 1), (1, 7), False),
        ((2, 1100, 600), (2, 9, 5), (1, 128, 128), True),
    ],
)
def test_scales_of_blocks_and_rows_reach_any_shard_of_any_view(
    tmp_path, shape, scale_shape, block, configured
):
    rng = np.random.default_rng(0)
    codes, scale = rng.normal(size=shape).astype(FP8), rng.random(scale_shape, "f4")
    write(tmp_path / "a", w=("F8_E4M3", codes))
    write(tmp_path / "b", w_scale_inv=("F32", scale))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"w": "a", "w_scale_inv": "b"}}')
    if configured:
        config = {"quantization_config": {"weight_block_size": block[-2:]}}
        (tmp_path / "config.json").write_text(json.dumps(config))
    factors = np.kron(scale.reshape(scale_shape + (1,) * (len(shape) - scale.ndim)), np.ones(block, "f4"))
    expected = codes.astype("f4") * factors[tuple(map(slice, shape))]

    def check():
        state = {"w": sharded(0 * expected.T, mesh_of(), S(0), dtype=BF16)}
        checkpoint.load(state, {"w": checkpoint.open(tmp_path)["w"].T})
        assert whole(state["w"]).tobytes() == expected.T.astype(BF16).tobytes()

    np.testing.assert_array_equal(checkpoint.open(tmp_path)["w"].numpy(), expected)
    run_ranks(check, 2)


def test_fp8_numbers_stay_as_stored_only_together_with_their_scale(tmp_path):
    codes, scale = np.array([1, 2], FP8), np.array([0.3], "f4")
    path = write(tmp_path / "model.safetensors", w=("F8_E4M3", codes), w_scale=("F32", scale))
    checkpoint.export(path, tmp_path / "copy")
    state = {"w": np.zeros(2, FP8), "w_scale": np.zeros(1, "f4")}
    checkpoint.load(state, tmp_path / "copy")
    assert (state["w"].tobytes(), state["w_scale"]) == (codes.tobytes(), scale)
    wide = {"w": np.zeros(2, "f4"), "w_scale": state["w_scale"]}
    with pytest.raises(dtx.CheckpointError, match="would apply it twice"):
        checkpoint.load(wide, path)
    checkpoint.load(wide, {**checkpoint.open(path), "w": checkpoint.open(path)["w"].unscaled})
    assert wide["w"].tolist() == [1, 2]
    for source in (path, {"w": checkpoint.open(path)["w"][:]}):
        with pytest.raises(dtx.CheckpointError, match="(?s)nothing was changed.*without that scale"):
            checkpoint.load({"w": state["w"]}, source)


@pytest.mark.parametrize(
    ("scale", "cause"),
    [(("F32", np.ones(4, "f4")), "does not fit"), (("F8_E8M0", np.ones(1, "u1")), "not of a known")],
    ids=["shape", "dtype"],
)
def test_a_scale_that_cannot_be_applied_raises(tmp_path, scale, cause):
    path = write(tmp_path / "model.safetensors", w=("F8_E4M3", np.ones(3, FP8)), w_scale=scale)
    with pytest.raises(dtx.CheckpointError, match=f"(?s)nothing was changed.*{cause}.*unscaled"):
        checkpoint.load({"w": np.zeros(3, "f4")}, path)
    assert checkpoint.open(path)["w"].unscaled.numpy().tolist() == [1, 1, 1]
    assert main(["verify", str(path)]) == 0


@pytest.mark.parametrize("form", ["safetensors", "pickle", "beside a Paddle tensor"])
def test_a_uint16_without_paddles_mark_stays_an_integer(tmp_path, form):
    ids, path = np.array([16320, 40000], "u2"), tmp_path / ("m.pdparams" if "Paddle" in form else "ids")
    if form == "safetensors":
        save_file({"ids": ids}, path)
    elif form == "pickle":
        path.write_bytes(pickle.dumps({"ids": ids}))
    else:
        paddle.save({"ids": ids, "w": dense([1.5], BF16)}, str(path))
        assert checkpoint.open(path)["w"].numpy().tolist() == [1.5]
    checkpoint.export(path, tmp_path / "out.safetensors", dtype="float32")
    np.testing.assert_array_equal(load_file(tmp_path / "out.safetensors")["ids"], ids, strict=True)
    out = np.zeros(2, "f4")
    for source in (path, {"ids": ids}):
        with pytest.raises(dtx.CheckpointError, match=r"uint16 is stored.*view\('bfloat16'\)"):
            checkpoint.load({"ids": out}, source)
    checkpoint.load({"ids": out}, {"ids": checkpoint.open(path)["ids"].view("bfloat16")})
    np.testing.assert_array_equal(out, ids.view(BF16).astype("f4"))


def test_a_bfloat16_tensor_takes_back_what_its_numpy_gave():
    target = dense([0, 0], BF16)
    checkpoint.load({"w": target}, {"w": dense([1.5, -2], BF16).numpy()})
    assert local(target).tolist() == [1.5, -2]


@pytest.mark.parametrize("indexed", [False, True])
def test_an_entry_of_an_unknown_dtype_blocks_only_itself(tmp_path, indexed):
    write(tmp_path / "model.safetensors", new=("F8_E8M0", np.ones(4, "u1")), w=("F32", np.ones(2, "f4")))
    if indexed:
        index = {"weight_map": dict.fromkeys(["new", "w"], "model.safetensors")}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    state = {"w": np.zeros(2, "f4")}
    checkpoint.load(state, tmp_path)
    assert state["w"].tolist() == [1, 1]
    for needs_it in (
        lambda: checkpoint.load({"new": np.zeros(4, "f4")}, tmp_path),
        lambda: checkpoint.open(tmp_path)["new"],
        lambda: checkpoint.export(tmp_path, tmp_path),
    ):
        with pytest.raises(dtx.CheckpointError, match="'new'.*unknown dtype 'F8_E8M0'"):
            needs_it()
    assert main(["diff", str(tmp_path), str(tmp_path)]) == 2
    checkpoint.export(dict(checkpoint.open(tmp_path)), tmp_path / "rest")
    assert list(checkpoint.open(tmp_path / "rest")) == ["w"]
