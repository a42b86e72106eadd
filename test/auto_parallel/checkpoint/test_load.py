"""checkpoint.load on real ranks, against NumPy."""

import collections
import os
import pickle
import types

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from support import MIB, P, S, dense, local, mesh_of, peak_memory, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint, dtypes
from paddle_dtensor_ext.runtime import devices, memory
from paddle_dtensor_ext.testing import run_ranks

W = np.arange(35, dtype="float32").reshape(5, 7)


def zeros(shape, *placements, dtype="float32"):
    return sharded(np.zeros(shape), mesh_of(), *placements, dtype=dtype)


def saved_by_two_ranks(folder):
    run_ranks(lambda: checkpoint.save({"w": sharded(W, mesh_of(), S(0)), "step": 3}, folder), 2)
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.core
@pytest.mark.parametrize("placed", ["S0", "S1", "R", "P"])
def test_views_of_a_hub_file_fill_any_layout(tmp_path, placed):
    checkpoint.export({"fused": W, "extra": W}, tmp_path / "模型 files")

    def check():
        stored = checkpoint.open(tmp_path / "模型 files")
        source = {
            "k": stored["fused"][:, 2:5].T,
            "both": [checkpoint.concat([stored["fused"], stored["extra"]], 1), W[0]],
            "spare": stored["extra"],
        }
        (placement,) = read_placements(placed)
        state = {"k": zeros((3, 5), placement), "both": (zeros((5, 14), placement), np.zeros(7))}
        assert checkpoint.load(state, source) == ([], ["spare"])
        np.testing.assert_array_equal(whole(state["k"]), W[:, 2:5].T)
        np.testing.assert_array_equal(whole(state["both"][0]), np.hstack([W, W]))
        np.testing.assert_array_equal(state["both"][1], W[0])

    run_ranks(check, 3)


def test_one_error_lists_every_mismatch_and_no_target_changes(tmp_path):
    stored = {"fits": W, "small": W, "large": W, "ints": W, "layer.weight": W, "turned": W.T}
    checkpoint.export(stored, tmp_path)

    def check():
        state = {
            "fits": zeros((5, 7), S(0)),
            "small": zeros((4, 7), S(0)),
            "large": zeros((6, 7), S(0)),
            "ints": zeros((5, 7), S(0), dtype="int32"),
            "layer.wieght": zeros((5, 7), S(0)),
            "turned": zeros((5, 7), S(0)),
        }
        if dist.get_rank() == 1:
            state["stage_two"] = dense([0.0])
        with pytest.raises(dtx.DTensorError) as caught:
            checkpoint.load(state, tmp_path)
        assert not any(local(tensor).any() for tensor in state.values())
        return str(caught.value)

    first, second = run_ranks(check, 2)
    assert first == second
    for line in (
        "'small' has shape [4, 7], but [5, 7] is stored.",
        "'large' has shape [6, 7], but [5, 7] is stored.",
        "'ints' is int32, but float32 is stored.",
        "'layer.wieght' is missing. Near names: 'layer.weight'.",
        "Its transpose would fit.",
        "'stage_two' is missing. (on rank 1)",
    ):
        assert line in first


def test_floats_are_cast_to_the_type_of_the_target(tmp_path):
    (tmp_path / "m.pdparams").write_bytes(
        pickle.dumps({"bits": np.array([16320, 49152], "uint16"), "w": W / 3})
    )

    def check():
        state = {"bits": zeros(2, S(0)), "w": zeros((5, 7), S(1), dtype="float16")}
        checkpoint.load(state, tmp_path / "m.pdparams")
        assert whole(state["bits"]).tolist() == [1.5, -2.0]
        np.testing.assert_array_equal(whole(state["w"]), (W / 3).astype("float16"))
        narrow = {"w": zeros((5, 7), S(0), dtype=dtypes.BFLOAT16)}
        checkpoint.load(narrow, tmp_path / "m.pdparams")
        assert whole(narrow["w"]).tobytes() == (W / 3).astype(dtypes.BFLOAT16).tobytes()

    run_ranks(check, 2)


def test_a_missing_key_is_explained_in_the_stored_names_that_its_rule_gives(tmp_path):
    checkpoint.export({"embeddings.words": W, "pooler.weight": W}, tmp_path)
    mapping = checkpoint.WeightMap(("words", "bert.embeddings.words"))
    advice = r"'words' is missing. .* under 'bert.embeddings.words'. Near names: 'embeddings.words'\."
    with pytest.raises(dtx.DTensorError, match=advice):
        checkpoint.load({"words": np.zeros_like(W)}, tmp_path, mapping=mapping)


def test_missing_and_unused_are_those_of_the_whole_job():
    def check():
        state = {f"stage{dist.get_rank()}": dense(np.zeros((5, 7))), f"new{dist.get_rank()}": dense([9.0])}
        result = checkpoint.load(state, {"stage0": W, "stage1": W, "old": W, "note": "x"}, strict=False)
        return result, [local(tensor).sum() for tensor in state.values()]

    assert run_ranks(check, 2) == [((["new0", "new1"], ["note", "old"]), [W.sum(), 9.0])] * 2


@pytest.mark.parametrize(
    ("damage", "cause", "unchanged"),
    [
        (
            lambda data: data[:-17] + bytes([data[-17] ^ 1]) + data[-16:],
            "fails its hash.*partly filled",
            False,
        ),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "fails its hash.*partly filled", False),
        (lambda data: data[:20] + bytes([data[20] ^ 1]) + data[21:], "header fails its hash", False),
        (lambda data: data[:-4], "is truncated", True),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git-lfs pointer", True),
        (None, "is missing", True),
    ],
    ids=["flipped data", "flipped hash", "flipped header", "truncated", "pointer", "missing"],
)
def test_a_bad_file_that_one_rank_reads_is_raised_on_all(tmp_path, damage, cause, unchanged):
    _, file = saved_by_two_ranks(tmp_path)
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()

    def check():
        state = {"w": zeros((5, 7), S(0)), "step": 0}
        with pytest.raises(dtx.DTensorError, match=f"{file.name}.*{cause}"):
            checkpoint.load(state, tmp_path)
        assert not unchanged or (state["step"] == 0 and not local(state["w"]).any())

    run_ranks(check, 2)


@pytest.mark.parametrize("number", range(3))
def test_each_of_many_small_tensors_is_verified(tmp_path, number):
    checkpoint.save({f"w{n}": dense(W + 100 * n) for n in range(3)}, tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes().replace((W[2] + 100 * number).tobytes(), (-W[2]).tobytes()))
    with pytest.raises(dtx.DTensorError, match=f"'w{number}' at byte .* fails its hash"):
        checkpoint.load({f"w{n}": dense(np.zeros_like(W)) for n in range(3)}, tmp_path)


def test_without_verification_a_flipped_byte_is_read_as_it_is(tmp_path):
    _, file = saved_by_two_ranks(tmp_path)
    file.write_bytes(file.read_bytes().replace(np.float32(34).tobytes(), np.float32(-1).tobytes(), 1))
    values = np.zeros((5, 7), "float32")
    checkpoint.load({"w": values}, tmp_path, verify=False)
    assert values.ravel().tolist() == [*range(34), -1]


def test_ranks_that_see_different_saves_at_one_path_load_nothing(tmp_path):
    for rank in (0, 1):
        checkpoint.save({"step": rank + 1}, tmp_path / f"machine{rank}/run")

    def check():
        os.chdir(tmp_path / f"machine{dist.get_rank()}")
        with pytest.raises(dtx.DTensorError, match="ranks 0 and 1 opened different checkpoints, run and run"):
            checkpoint.load({"step": 0}, "run")

    run_ranks(check, 2)


class Tied(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.embedding = paddle.nn.Embedding(5, 7)
        self.embedding.weight = dtx.shard_tensor(self.embedding.weight, mesh_of(), [S(0)])
        self.head = self.embedding.weight


@pytest.mark.parametrize("names", [["head"], ["embedding.weight"], ["head", "embedding.weight"]])
@pytest.mark.on_ranks
def test_tied_names_are_filled_from_either(names):
    model = Tied()
    assert checkpoint.load(model, {name: W.copy() for name in names}) == ([], [])
    assert model.head is model.embedding.weight
    np.testing.assert_array_equal(whole(model.head), W)


def test_tied_names_are_never_filled_from_two_values():
    def check():
        model, other = Tied(), W.copy()
        other[-1, -1] = 0
        with pytest.raises(dtx.DTensorError, match="one tensor in the state, but are stored with different"):
            checkpoint.load(model, {"head": W, "embedding.weight": other})

    run_ranks(check, 2)


@pytest.mark.core
def test_a_lazy_model_is_filled_without_being_initialised(tmp_path):
    checkpoint.export({"weight": W, "bias": W[0]}, tmp_path)

    def check():
        with paddle.LazyGuard():
            model = paddle.nn.Linear(5, 7)
        model.weight = dtx.shard_tensor(model.weight, mesh_of(), [S(1)])
        assert not memory.has_data(model.weight)
        checkpoint.load({"model": model}, tmp_path)
        for parameter in model.parameters():
            parameter.initialize()
        np.testing.assert_array_equal(whole(model.weight), W)
        np.testing.assert_array_equal(local(model.bias), W[0])

    run_ranks(check, 2)


def test_a_layer_that_hands_out_copies_gets_them_back():
    class Scaled(paddle.nn.Linear):
        def state_dict(self):
            return {"twice": self.weight.detach() * 2}

        def set_state_dict(self, state):
            self.weight.set_value(state["twice"] / 2)

    scaled, hooked = Scaled(5, 7), paddle.nn.Linear(5, 7, bias_attr=False)
    hooked.register_state_dict_hook(lambda state: {key: value.clone() for key, value in state.items()})
    checkpoint.load([scaled, hooked], {"0.twice": W, "1.weight": W})
    np.testing.assert_array_equal(local(scaled.weight), W / 2)
    np.testing.assert_array_equal(local(hooked.weight), W)


def test_a_backward_through_the_old_values_raises():
    weight = dense(W, grad=True)
    loss = (weight * weight).sum()
    checkpoint.load({"w": weight}, {"w": W + 1})
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_plain_values_go_back_into_any_container(tmp_path):
    Pair = collections.namedtuple("Pair", "tensor count")
    history = {1: {"a.b": 0.5}, "best": (2, None)}
    checkpoint.save({"pair": Pair(dense(W), 4), "list": [dense(W), "x"], "history": history}, tmp_path)
    state = {"pair": Pair(dense(0 * W), 0), "list": [dense(0 * W), ""], "history": {}}
    assert checkpoint.load(state, tmp_path) == ([], [])
    assert (state["pair"].count, state["list"][1], state["history"]) == (4, "x", history)
    np.testing.assert_array_equal(local(state["pair"].tensor), W)


@pytest.mark.parametrize(
    ("state", "source", "message"),
    [
        ("path", {}, "the state is a str"),
        ({}, None, "no checkpoint to resume from"),
        ({"a": object()}, {}, "holds an object at 'a'"),
        ({"a.b": 0, "a": {"b": 1}}, {}, "two entries whose key is 'a.b'"),
        ({"a": 0}, {"a": W}, "is a plain int, but a tensor"),
        ({"a": W.copy()}, {"a": 1}, "is a tensor, but a plain int"),
        ({"a": np.broadcast_to(W, (5, 7))}, {"a": W}, "read-only"),
        (types.MappingProxyType({"a": 0}), {"a": 1}, "cannot be changed"),
        ({"a": types.SimpleNamespace(state_dict=dict)}, {}, "no setter"),
        ({"a": 0}, "nowhere", "nowhere is missing"),
    ],
)
def test_bad_arguments_are_named(state, source, message):
    with pytest.raises(dtx.DTensorError, match=message):
        checkpoint.load(state, source)


@pytest.mark.parametrize(
    ("name", "dim", "dtype"), [("same", 0, "float32"), ("swapped and cast", 1, "float16")]
)
def test_512_mib_are_saved_and_loaded_within_48_mib_beside_the_tensors(tmp_path, name, dim, dtype):
    def check():
        if not devices.current().is_host:
            pytest.skip("measures host tensors")
        mesh, shape, peaks = mesh_of(), [8192, 14336], {}
        state = {
            "w": dtx.dtensor_from_fn(paddle.rand, mesh, [S(0)], shape),
            "sum": dtx.dtensor_from_fn(paddle.ones, mesh, [P()], [4096, 4096]),
        }
        with peak_memory() as peaks["save"]:
            checkpoint.save(state, tmp_path)
        rows = memory.host_array(state["w"])[::1024].copy()
        state = {"w": dtx.dtensor_from_fn(paddle.ones, mesh, [S(dim)], shape, dtype)}
        with peak_memory() as peaks[name]:
            checkpoint.load(state, tmp_path)
        rank, width = dist.get_rank(), memory.shape_of(state["w"])[1]
        found = memory.host_array(state["w"])[::1024]
        found, expected = (
            (found, rows) if name == "same" else (found[4 * rank :][:4], rows[:, rank * width :])
        )
        np.testing.assert_array_equal(found, expected[:, :width].astype(dtype))
        assert max(peak.bytes for peak in peaks.values()) < 48 * MIB, peaks

    run_ranks(check, 2)
    for file in tmp_path.iterdir():
        file.unlink()


@pytest.mark.parametrize("nested", [False, True])
def test_a_model_with_a_sublayer_called_like_its_key_is_found_in_a_hub_file(tmp_path, nested):
    def build():
        return paddle.nn.LayerDict({"model": paddle.nn.Linear(2, 2), "lm_head": paddle.nn.Linear(2, 2)})

    saved, fresh = build(), build()
    weights = {key: tensor.numpy() for key, tensor in saved.state_dict().items()}
    checkpoint.export({"model": weights} if nested else weights, tmp_path)
    assert checkpoint.load({"model": fresh}, tmp_path) == ([], [])
    assert [p.tolist() for p in fresh.parameters()] == [p.tolist() for p in saved.parameters()]


def test_an_empty_counter_or_defaultdict_keeps_its_class(tmp_path):
    checkpoint.save({"seen": collections.Counter(a=2), "losses": {"val": [0.5]}}, tmp_path)
    state = {"seen": collections.Counter(), "losses": collections.defaultdict(list)}
    checkpoint.load(state, tmp_path)
    state["seen"].update("ab")
    state["losses"]["test"].append(0.25)
    assert state == {"seen": {"a": 3, "b": 1}, "losses": {"val": [0.5], "test": [0.25]}}


def test_an_object_gets_plain_entries_that_it_lacked_beside_a_nested_tensor(tmp_path):
    def loader(sampler):
        state = {"sampler": sampler}
        return types.SimpleNamespace(state_dict=lambda: state, set_state_dict=state.update)

    checkpoint.save({"loader": loader({"order": np.array([2, 0, 1]), "position": 2})}, tmp_path)
    fresh = loader({"order": np.arange(3)})
    assert checkpoint.load({"loader": fresh}, tmp_path) == ([], [])
    sampler = fresh.state_dict()["sampler"]
    assert (sampler["order"].tolist(), sampler["position"]) == ([2, 0, 1], 2)


def test_a_sibling_with_a_dot_is_no_entry_of_a_dict(tmp_path):
    def check():
        checkpoint.save({"a": {"c": 1}, "a.b": 2, "a.w": W}, tmp_path)
        state = {"a": {}, "a.b": 0, "a.w": np.zeros_like(W)}
        assert checkpoint.load(state, tmp_path) == ([], [])
        np.testing.assert_array_equal(state.pop("a.w"), W)
        assert state == {"a": {"c": 1}, "a.b": 2}
        checkpoint.save({"a": {"x": 1}, "a.b": {"y": 2}, "flat.z": 3}, tmp_path)
        state = {"a": {}, "flat": {}}
        assert checkpoint.load(state, tmp_path) == ([], ["a.b.y"])
        assert state == {"a": {"x": 1}, "flat": {"z": 3}}

    run_ranks(check, 1)


@pytest.mark.parametrize("name", ["run.pdparams", "run"])
def test_a_dict_from_paddle_save_keeps_its_keys(tmp_path, name):
    history = {3: {"val.loss": 0.5}, 10: {"val.loss": 0.25}}

    def check():
        paddle.save({"history": history, "w": dense(W)}, str(tmp_path / "run.pdparams"))
        state = {"history": {}}
        checkpoint.load(state, tmp_path / name)
        assert state == {"history": history}

    run_ranks(check, 1)
