"""A load leaves nothing behind below the keys that it was given, and all ranks load the same."""

import collections
import shutil
import types

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from resuming import adamw, bits, network, train
from support import R, S, dense, local, mesh_of, sharded

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.testing import run_ranks

W = np.arange(6, dtype="float32").reshape(2, 3)


def layers(count):
    return paddle.nn.Sequential(*(paddle.nn.Linear(2, 2) for _ in range(count)))


def arrays_of(layer):
    return {key: local(tensor) for key, tensor in layer.state_dict().items()}


def weights(layer):
    return [local(parameter).tolist() for parameter in layer.parameters()]


@pytest.mark.core
@pytest.mark.parametrize("form", ["native", "hub", "mapping", "state_dict", "hub state_dict", "alone"])
def test_4_stored_layers_do_not_load_into_3_unless_ignored(tmp_path, form):
    def check():
        paddle.seed(0)
        saved, model = layers(4), dtx.shard_parameters(layers(3), mesh_of(), {"*.weight": [S(0)]})
        source = {"model": arrays_of(saved)} if form == "mapping" else tmp_path
        if "hub" not in form:
            checkpoint.save(saved if form == "alone" else {"model": saved}, tmp_path)
        elif dist.get_rank() == 0:
            checkpoint.export(arrays_of(saved) if form == "hub" else {"model": arrays_of(saved)}, tmp_path)
        dist.barrier()
        state = model if form == "alone" else {"model": model.state_dict() if "dict" in form else model}
        before, last = weights(model), "3" if form in ("hub", "alone") else "model.3"
        with pytest.raises(dtx.CheckpointError, match=rf"(?s)'{last}.weight' is stored, but the .*ignore="):
            checkpoint.load(state, source)
        with pytest.raises(dtx.CheckpointError, match=f"'{last}.bias' is stored"):
            checkpoint.load(state, source, ignore=f"{last}.weight")
        assert weights(model) == before
        for options in ({"ignore": [last]}, {"ignore": "*3.*"}, {"strict": False}):
            assert checkpoint.load(state, source, **options) == ([], [f"{last}.bias", f"{last}.weight"])
        assert model[2].bias.tolist() == saved[2].bias.tolist() and weights(model) != before

    run_ranks(check, 2)


@pytest.mark.parametrize("form", ["native", "pair"])
def test_adams_state_does_not_load_into_sgd_but_the_model_alone_loads(tmp_path, form):
    model, fresh = network(0), network(1)
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters())
    train(model, optimizer, 1)
    if form == "native":
        checkpoint.save({"model": model, "opt": optimizer, "step": 1}, tmp_path)
    else:
        paddle.save({**model.state_dict(), "epoch": 3}, str(tmp_path / "m.pdparams"))
        paddle.save(optimizer.state_dict(), str(tmp_path / "m.pdopt"))
    sgd = paddle.optimizer.SGD(0.1, parameters=fresh.parameters())
    with pytest.raises(dtx.CheckpointError, match="moment1.* is stored, but the optimizer at 'opt' does not"):
        checkpoint.load({"model": fresh, "opt": sgd}, tmp_path)
    checkpoint.load({"model": fresh}, tmp_path)
    assert weights(fresh) == weights(model)


def test_a_file_for_each_part_may_hold_what_belongs_to_no_part(tmp_path):
    model, fresh = network(0), network(1)
    optimizer = adamw(model)
    train(model, optimizer, 1)
    paddle.save({**model.state_dict(), "epoch": 3}, str(tmp_path / "m.pdparams"))
    checkpoint.save({**model.state_dict(), "dtx_draws": [1, 2]}, tmp_path / "native")
    assert checkpoint.load({"model": fresh}, {"model": tmp_path / "m.pdparams"}) == ([], ["model.epoch"])
    assert checkpoint.load({"model": fresh}, {"model": tmp_path / "native"}) == ([], [])
    assert weights(fresh) == weights(model)


def test_a_stored_schedule_does_not_load_into_a_fixed_rate(tmp_path):
    model = network()
    checkpoint.save([model, adamw(model)], tmp_path)
    with pytest.raises(dtx.CheckpointError, match="LR_Scheduler.last_epoch' is stored"):
        checkpoint.load([model, paddle.optimizer.AdamW(0.1, parameters=model.parameters())], tmp_path)


def test_leftover_buffers_and_the_draws_do_not_count_but_a_real_bias_does():
    model = paddle.nn.LayerDict({"attn": paddle.nn.LayerDict({"out": paddle.nn.Linear(2, 2)})})
    leftovers = ["attn.bias", "attn.masked_bias", "embeddings.position_ids", "attn.rotary_emb.inv_freq"]
    source = {**arrays_of(model), **dict.fromkeys(leftovers, W), "dtx_draws": [1, 2]}
    assert checkpoint.load(model, source) == ([], sorted(leftovers))
    unbiased = paddle.nn.LayerDict({"attn": paddle.nn.Linear(2, 3, bias_attr=False)})
    with pytest.raises(dtx.CheckpointError, match="'attn.bias' is stored"):
        checkpoint.load(unbiased, {"attn.weight": W, "attn.bias": W[0]})


def test_ignore_excuses_a_missing_key_and_skips_nothing_that_fits():
    state = {"a": np.zeros_like(W), "new[0]": 5}
    assert checkpoint.load(state, {"a": W}, ignore=["a", "new[0]"]) == (["new[0]"], [])
    np.testing.assert_array_equal(state["a"], W)
    with pytest.raises(dtx.DTensorError, match="ignore is True"):
        checkpoint.load(state, {"a": W}, ignore=True)


def test_20000_misnamed_keys_give_a_count_and_the_first_few():
    state, source = ({f"{word}.{n}": 0 for n in range(20_000)} for word in ("layer", "block"))
    with pytest.raises(dtx.CheckpointError, match=r"(?s)'layer.0' is missing.*20,000 in all") as caught:
        checkpoint.load(state, source)
    assert len(str(caught.value)) < 2000


def holder(state):
    return types.SimpleNamespace(state_dict=lambda: state, set_state_dict=state.update)


def described(value):
    """With every type, so that a list that comes back as a dict, or a tensor as an array, differs."""
    if isinstance(value, paddle.Tensor | np.ndarray):
        return type(value).__name__, str(value.dtype), value.tolist()
    if isinstance(value, dict):
        return type(value).__name__, {key: described(item) for key, item in value.items()}
    return (type(value).__name__, [*map(described, value)]) if isinstance(value, list | tuple) else value


# What was saved, and what a fresh program has in its place.
GROWN = {
    "dict": lambda: ({"a": 1, "b": 2}, {"a": 0}),
    "nested": lambda: ({"a": {"x": 1, 2: 3}, "a.b": {7: [1]}}, {"a": {"x": 0}}),
    "Counter": lambda: (collections.Counter(a=1, b=2), collections.Counter(a=5)),
    "empty list": lambda: ([W, W + 1, W[0].astype("int64")], []),
    "long list": lambda: ([W + n for n in range(12)], [0 * W]),
    "tuple": lambda: ((W, dense(W), "x"), (0 * W,)),
    "None": lambda: (dense(W), None),
    "records": lambda: ([{"obs": dense(W), "done": False, "next": (W, 1)}, {0: W}], []),
    "arrays by key": lambda: ({"a": W, 3: dense(W), "fc.w": W}, {"a": 0 * W}),
}


@pytest.mark.parametrize("inside", ["state", "object", "per_rank"])
@pytest.mark.parametrize("case", GROWN)
def test_dicts_and_lists_that_grew_come_back_whole(tmp_path, case, inside):
    saved, fresh = ({"it": value} for value in GROWN[case]())
    wrap = {"state": lambda state: state, "object": lambda state: {"x": holder(state)}}.get(
        inside, lambda state: {"x": checkpoint.per_rank(state)}
    )
    checkpoint.save(wrap(saved), tmp_path)
    assert checkpoint.load(wrap(fresh), tmp_path) == ([], [])
    assert described(fresh) == described(saved)


def test_an_object_gets_the_arrays_of_a_file_that_records_no_types(tmp_path):
    paddle.save({"buffer": {"items": [W, W + 1], "last": W}}, str(tmp_path / "run.pdparams"))
    state = {"items": []}
    assert checkpoint.load({"buffer": holder(state)}, tmp_path) == ([], [])
    assert described(state) == described({"items": [W, W + 1], "last": W})


def test_a_container_never_grows_by_a_whole_disttensor_or_by_another_ranks_keys(tmp_path):
    def check():
        rank = dist.get_rank()
        stage = paddle.nn.LayerDict({f"stage{rank}": paddle.nn.Linear(2, 2)})
        rows = [sharded(W, mesh_of(), S(0)) for _ in range(2)]
        checkpoint.save({"model": stage, "stats": {f"loss{rank}": 1, "all": 2}, "rows": rows}, tmp_path)
        state = {"model": stage, "stats": {f"loss{rank}": 0}, "rows": rows}
        assert checkpoint.load(state, tmp_path) == ([], [])
        assert state["stats"] == {f"loss{rank}": 1, "all": 2}
        with pytest.raises(dtx.CheckpointError, match="'rows.1' is stored, but the list at 'rows'"):
            checkpoint.load({"rows": rows[:1]}, tmp_path)
        with pytest.raises(dtx.CheckpointError, match="'rows' is missing. Put the tensors"):
            checkpoint.load({"rows": []}, tmp_path)

    run_ranks(check, 2)


@pytest.mark.parametrize("write", ["save", "export"])
@pytest.mark.parametrize("through", ["path", "views"])
def test_ranks_that_open_different_checkpoints_raise_and_two_paths_to_one_do_not(tmp_path, write, through):
    values = np.zeros((600, 1000), "float32")
    for name in ("first", "second"):
        getattr(checkpoint, write)({"b": W, "w": values}, tmp_path / name)
        values[300, 500] = 1
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    (tmp_path / "link").symlink_to("first")

    def check():
        def load(*names):
            path = tmp_path / names[dist.get_rank()]
            checkpoint.load(state, path if through == "path" else {"w": checkpoint.open(path)["w"][:]})

        state = {"w": sharded(np.ones((600, 1000)), mesh_of(), R())}
        with pytest.raises(dtx.CheckpointError, match="ranks [01] and 2 opened different checkpoints"):
            load("first", "first", "second")
        assert local(state["w"]).all()
        load("first", "link", "copy")
        assert not local(state["w"]).any()

    run_ranks(check, 3)


def test_pipeline_stages_do_not_resume_from_different_steps(tmp_path):
    for step in (0, 1):
        checkpoint.save({"stage0": W, "stage1": W + step}, tmp_path / f"step-{step}")

    def check():
        with pytest.raises(dtx.CheckpointError, match="different checkpoints, .*step-0 and .*step-1"):
            checkpoint.load({f"stage{dist.get_rank()}": 0 * W}, tmp_path / f"step-{dist.get_rank()}")

    run_ranks(check, 2)


@pytest.mark.parametrize("change", ["listed backwards", "created backwards"])
def test_an_optimizer_saved_alone_follows_its_parameters_into_another_order(tmp_path, change):
    model = network()
    optimizer = adamw(model)
    train(model, optimizer, 2)
    checkpoint.save(optimizer, tmp_path)
    if change == "listed backwards":
        other = network()
        parameters = other.parameters()[::-1]
    else:
        other = paddle.nn.Sequential(*((name, paddle.nn.Linear(6, 6)) for name in "20"))
        parameters = other.parameters()
    wrapper = paddle.nn.LayerList([other])
    fresh = adamw(types.SimpleNamespace(parameters=lambda: parameters))
    assert checkpoint.load(fresh, tmp_path) == ([], [])
    wrapper[0].set_state_dict(model.state_dict())
    assert bits(other, fresh) == bits(model, optimizer)


def test_an_optimizer_of_loose_parameters_loads_in_their_order_and_raises_in_another(tmp_path):
    def build(order):
        parameters = [paddle.create_parameter([2], "float32") for _ in range(12)]
        return parameters, paddle.optimizer.Momentum(0.1, parameters=parameters[::order])

    parameters, optimizer = build(1)
    sum(n * parameter.sum() for n, parameter in enumerate(parameters)).backward()
    optimizer.step()
    checkpoint.save({"opt": optimizer}, tmp_path)
    with pytest.raises(dtx.CheckpointError, match="saved without its model.*in another order"):
        checkpoint.load({"opt": build(-1)[1]}, tmp_path)
    parameters, fresh = build(1)
    checkpoint.load({"opt": fresh}, tmp_path)
    assert [fresh._accumulators["velocity"][p.name].tolist()[0] for p in parameters] == list(range(12))


def test_the_new_keys_of_a_dict_that_grew_keep_their_type(tmp_path):
    def worker():
        names = [(1, 2), (2, 3), ("a.b", (0.5, None)), np.int64(7), 2j]
        arrays = {name: np.full(2, at) for at, name in enumerate(names)}
        dtx.checkpoint.save({"seen": dict.fromkeys(names, 4), "arrays": arrays}, tmp_path)
        state = {"seen": {(1, 2): 0}, "arrays": {(1, 2): np.ones(2, int)}}
        dtx.checkpoint.load(state, tmp_path)
        assert state["seen"] == dict.fromkeys(names, 4)
        assert {name: array[0] for name, array in state["arrays"].items()} == dict(
            zip(names, range(5), strict=True)
        )

    run_ranks(worker, 1)


def test_an_ignored_head_of_another_shape_is_left_for_materialize(tmp_path):
    checkpoint.export({"0.weight": W, "1.weight": np.ones((3, 9), "float32")}, tmp_path)

    def check():
        with paddle.LazyGuard():
            model = paddle.nn.Sequential(
                *(paddle.nn.Linear(*sizes, bias_attr=False) for sizes in ((2, 3), (3, 4)))
            )
        dtx.shard_parameters(model, mesh_of(), {"*": [S(0)]})
        for options in {"strict": False}, {"ignore": "*"}:
            with pytest.raises(dtx.CheckpointError, match=r"(?s)has shape \[3, 4\].*ignore="):
                checkpoint.load(model, tmp_path, **options)
        assert checkpoint.load(model, tmp_path, ignore=["0", "1"]) == (["1.weight"], ["1.weight"])
        body, head = (local(dtx.full_tensor(p)) for p in dtx.materialize(model).parameters())
        assert (body == W).all() and len(np.unique(head)) == 12

    run_ranks(check)
    with pytest.raises(dtx.CheckpointError, match="has shape"):
        checkpoint.load({"model": layers(1)}, {"model": {"0.weight": W, "0.bias": W[0]}}, ignore="model")
