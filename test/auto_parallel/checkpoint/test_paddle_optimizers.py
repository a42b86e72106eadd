"""Optimizer state from files that Paddle and PaddleNLP wrote."""

import paddle
import pytest
from paths import FIXTURES
from resuming import adamw, all_tensors, bits, network, train
from support import S, local, mesh_of

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.params import optimizers
from paddle_dtensor_ext.runtime import memory
from paddle_dtensor_ext.testing import run_ranks


@pytest.mark.parametrize("way", ["stem", "nested", "paths", "opened"])
def test_a_pair_from_paddle_save_resumes_on_a_mesh_however_it_is_named(tmp_path, way):
    model = network()
    optimizer = adamw(model)
    train(model, optimizer, 3)
    parts = {"model": tmp_path / "m.pdparams", "optimizer": str(tmp_path / "m.pdopt")}
    paddle.save(model.state_dict(), str(parts["model"]))
    paddle.save(optimizer.state_dict(), parts["optimizer"])
    paddle.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, str(tmp_path / "nested"))
    expected, rate = bits(model, optimizer), optimizer.get_lr()

    def check():
        opened = {name: checkpoint.open(path) for name, path in parts.items()}
        source = {"stem": tmp_path / "m", "nested": tmp_path / "nested", "paths": parts, "opened": opened}[
            way
        ]
        fresh = dtx.shard_parameters(network(lazy=True), mesh_of(), {"*.weight": [S(1)]})
        state = {"optimizer": adamw(fresh), "model": fresh}
        assert checkpoint.load(state, source) == ([], [])
        assert bits(fresh, state["optimizer"]) == expected
        assert state["optimizer"].get_lr() == rate
        with pytest.raises(dtx.DTensorError, match="Put the model in the state too"):
            checkpoint.load(adamw(fresh), parts["optimizer"])

    run_ranks(check, 2)


@pytest.mark.parametrize("release", ["2.6.2", "3.0.0", "3.2.2", "3.3.1"])
def test_the_pair_of_each_paddle_release_resumes(release):
    model = paddle.nn.Linear(3, 4)
    rate = paddle.optimizer.lr.StepDecay(1.0, 2)
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    assert checkpoint.load([model, optimizer], FIXTURES / release / "pair") == ([], [])
    state = optimizers.state_of(optimizer, model.weight)
    assert (local(state["moment1"]) == 0.5).all() and local(state["beta1_pow_acc"]) == 0.25
    assert rate.last_epoch == 1


@pytest.mark.parametrize("name", ["m", "unified"], ids=["Paddle", "PaddleNLP"])
def test_master_weights_come_from_paddles_and_paddlenlps_files(tmp_path, name):
    def build(seed):
        model = network(seed, dtype="bfloat16")
        return model, dtx.materialize(
            paddle.optimizer.AdamW(parameters=model.parameters(), multi_precision=True)
        )

    model, optimizer = build(0)
    for number, tensor in enumerate(all_tensors(model, optimizer).values()):
        memory.fill(tensor, number + 1 / 3)
    paddle.save(model.state_dict(), str(tmp_path / "m.pdparams"))
    paddle.save(optimizer.state_dict(), str(tmp_path / "m.pdopt"))
    families = {"model": {}, "master_weights": {}, "optimizer": {}}
    for key, tensor in all_tensors(model, optimizer).items():
        owner, kind = key.split(" ")
        family = {"": "model", "master_weight": "master_weights"}.get(kind, "optimizer")
        families[family][f"{owner}/{kind}_0" if family == "optimizer" else owner] = local(tensor)
    for family, arrays in families.items():
        checkpoint.export(arrays, tmp_path / f"unified/{family}.safetensors")
    source = tmp_path / name
    fresh = build(1)
    assert checkpoint.load(dict(zip(("model", "optimizer"), fresh, strict=True)), source) == ([], [])
    assert bits(*fresh) == bits(model, optimizer)


def test_without_a_table_of_names_automatic_ones_are_used_with_a_warning(tmp_path):
    model = network()
    optimizer, fresh = adamw(model), adamw(model)
    train(model, optimizer, 2)
    paddle.save(optimizer.state_dict(), str(tmp_path / "m.pdopt"))
    with pytest.warns(UserWarning, match="matched by Paddle's automatic names"):
        checkpoint.load(fresh, tmp_path / "m.pdopt")
    assert bits(model, fresh) == bits(model, optimizer)
