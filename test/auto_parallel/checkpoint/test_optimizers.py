"""Optimizers through a checkpoint: against the unbroken run, and bit for bit across layouts."""

import os

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from resuming import adamw, all_tensors, bits, network, scramble, train
from support import MIB, R, S, local, mesh_of, peak_memory, placements_of, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint, dtypes
from paddle_dtensor_ext.params import optimizers
from paddle_dtensor_ext.runtime import devices, memory, version
from paddle_dtensor_ext.testing import run_ranks

needs_stages = pytest.mark.skipif(version.NUMBERS < (3,), reason="this Paddle has no sharding stages")


@pytest.mark.core
def test_step_4_of_a_rebuilt_lazy_model_equals_the_unbroken_run(tmp_path):
    def check():
        def build(seed, lazy):
            model = dtx.shard_parameters(network(seed, lazy=lazy), mesh_of(), {"0.weight": [S(1)]})
            return {"model": model, "optimizer": adamw(model)}

        first, second = build(0, False), build(1, True)
        assert first["model"][0].weight.name != second["model"][0].weight.name
        train(*first.values(), 3)
        checkpoint.save(first, tmp_path)
        assert checkpoint.load(second, tmp_path) == ([], [])
        moment = optimizers.state_of(second["optimizer"], second["model"][0].weight)["moment1"]
        assert memory.shape_of(moment) == (6, 3)
        for state in (first, second):
            train(*state.values(), 1)
        assert bits(*second.values()) == bits(*first.values())

    run_ranks(check, 2)


def groups(model):
    return [{"params": model[0].parameters(), "beta1": 0.5}, {"params": model[2].parameters(), "beta2": 0.6}]


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    "make",
    [
        *(
            pytest.param(
                lambda model, name=name: getattr(paddle.optimizer, name)(0.1, parameters=model.parameters()),
                id=name,
            )
            for name in (
                "SGD",
                "Momentum",
                "Adam",
                "Adamax",
                "Adagrad",
                "Adadelta",
                "RMSProp",
                "Lamb",
                "NAdam",
                "RAdam",
                "Rprop",
                "ASGD",
            )
            if hasattr(paddle.optimizer, name)
        ),
        pytest.param(lambda model: paddle.optimizer.Adam(0.1, parameters=groups(model)), id="groups"),
        pytest.param(
            lambda model: paddle.optimizer.Adam(0.1, parameters=model.parameters(), use_multi_tensor=True),
            id="multi",
        ),
    ],
)
def test_each_optimizer_resumes_as_if_it_had_never_been_saved(tmp_path, make, steps):
    unbroken, saved, resumed = ([model, make(model)] for model in (network(0), network(0), network(1)))
    train(*unbroken, steps + 2)
    train(*saved, steps)
    checkpoint.save(saved, tmp_path)
    checkpoint.load(resumed, tmp_path)
    train(*saved, 2)
    train(*resumed, 2)
    assert bits(*resumed) == bits(*saved) == bits(*unbroken)


def staged(stage, dtype, lazy=False):
    mesh = mesh_of()
    model = dtx.shard_parameters(network(stage, lazy=lazy, dtype=dtype), mesh, {})
    optimizer = adamw(model, multi_precision=dtype != "float32")
    if stage:
        optimizer = dist.shard_optimizer(optimizer, getattr(dist, f"ShardingStage{stage}")("x", mesh))
    return {"model": model, "optimizer": optimizer}


@pytest.fixture(scope="module", params=range(4), ids="from stage {}".format)
def saved_by_two(request, tmp_path_factory):
    """A checkpoint of one sharding stage, and its bits."""
    stage, folder = request.param, tmp_path_factory.mktemp("stage")

    def save():
        state = staged(stage, "bfloat16", lazy=True)
        scramble(*state.values())
        checkpoint.save(state, folder)
        return bits(*state.values())

    expected, _ = run_ranks(save, 2)
    assert len(expected) == 4 * 6
    return folder, expected


@needs_stages
@pytest.mark.parametrize("stage", range(4), ids="to stage {}".format)
def test_weights_moments_and_masters_cross_sharding_stages_and_degrees_bit_for_bit(saved_by_two, stage):
    def resume(folder, expected):
        state = staged(stage, "bfloat16", lazy=True)
        assert checkpoint.load(state, folder) == ([], [])
        assert bits(*state.values()) == expected
        held = all_tensors(*state.values())
        rows = [memory.shape_of(held[f"0.weight {kind}"])[0] for kind in ("", "master_weight", "moment2")]
        assert rows == [[6, 6, 6], [6, 2, 2], [6, 2, 2], [2, 2, 2]][stage]

    run_ranks(resume, 3, args=saved_by_two)


@needs_stages
@pytest.mark.parametrize(("saved_stage", "stage"), [(1, 3), (3, 2), (2, 1)])
def test_training_goes_on_under_another_stage_and_saving_takes_no_step(tmp_path, saved_stage, stage):
    def check():
        first, second = staged(saved_stage, "float32"), staged(stage, "float32")
        before = local(first["model"][0].weight)
        checkpoint.save(first, tmp_path)
        np.testing.assert_array_equal(local(first["model"][0].weight), before)
        train(*first.values(), 3)
        checkpoint.save(first, tmp_path)
        checkpoint.load(second, tmp_path)
        assert bits(*second.values()) == bits(*first.values())
        for state in (first, second):
            train(*state.values(), 1)
        for ours, theirs in zip(
            *(all_tensors(*state.values()).values() for state in (first, second)), strict=True
        ):
            np.testing.assert_allclose(whole(ours), whole(theirs), rtol=1e-5, atol=1e-7)

    run_ranks(check, 2)


@pytest.mark.parametrize("whole_model", [True, False], ids=["every rank has all keys", "own stage only"])
def test_two_pipeline_stages_of_two_data_ranks_and_one_stage_exchange_state(tmp_path, whole_model):
    def pipelined():
        meshes = {"0": mesh_of(ranks=[0, 1]), "2": mesh_of(ranks=[2, 3])}
        plan = {f"{name}.weight": (mesh, [S(0)]) for name, mesh in meshes.items()}
        plan |= {f"{name}.bias": (mesh, [R()]) for name, mesh in meshes.items()}
        model = dtx.shard_parameters(network(lazy=True, dtype="bfloat16"), meshes["0"], plan)
        if not whole_model:
            own = "02"[dist.get_rank() // 2]
            model = paddle.nn.LayerDict({own: model[own]})
        return {"model": model, "optimizer": adamw(model, multi_precision=True)}

    def check():
        single, stages = staged(0, "bfloat16"), pipelined()
        scramble(*single.values())
        expected = bits(*single.values())
        checkpoint.save(single, tmp_path / "single")
        assert checkpoint.load(stages, tmp_path / "single") == ([], [])
        own = "02"[dist.get_rank() // 2]
        assert bits(*stages.values()) == {key: data for key, data in expected.items() if key[0] == own}
        checkpoint.save(stages, tmp_path / "stages")
        single = staged(0, "bfloat16", lazy=True)
        assert checkpoint.load(single, tmp_path / "stages") == ([], [])
        assert bits(*single.values()) == expected

    run_ranks(check, 4)


def test_master_weights_follow_weights_that_are_loaded_without_them(tmp_path):
    def check():
        precise = staged(0, "float32")
        checkpoint.save(precise, tmp_path)
        weight = whole(precise["model"][0].weight)
        state = staged(1 if version.NUMBERS >= (3,) else 0, "bfloat16")
        scramble(*state.values())
        master = optimizers.master_of(state["optimizer"], state["model"][0].weight)
        checkpoint.load({"model": state["model"]}, tmp_path)
        np.testing.assert_array_equal(whole(master), weight.astype(dtypes.BFLOAT16).astype("float32"))
        assert checkpoint.load(state, tmp_path) == ([], [])
        np.testing.assert_array_equal(whole(master), weight)

    run_ranks(check, 2)


@needs_stages
def test_sharded_master_weights_are_made_and_follow_within_48_mib():
    def check():
        if not devices.current().is_host:
            pytest.skip("measures host tensors")
        shape, mesh, peaks = [8192, 9216], mesh_of(), {}
        paddle.set_default_dtype("bfloat16")
        with paddle.LazyGuard():
            model = paddle.nn.Linear(*shape, weight_attr=paddle.nn.initializer.Constant(1), bias_attr=False)
        dtx.materialize(dtx.shard_parameters(model, mesh, {}))
        inner = paddle.optimizer.SGD(parameters=model.parameters(), multi_precision=True)
        optimizer = dist.shard_optimizer(inner, dist.ShardingStage1("x", mesh))
        rows = (np.arange(shape[0]) // 64).astype(dtypes.BFLOAT16)[:, None]
        with peak_memory() as peaks["made"]:
            checkpoint.load([model, optimizer], {"0.weight": np.broadcast_to(-rows, shape)})
        master = memory.host_array(optimizers.master_of(optimizer, model.weight))
        with peak_memory() as peaks["follow"]:
            checkpoint.load(model, {"weight": np.broadcast_to(rows, shape)})
        np.testing.assert_array_equal(master[:, -1], np.split(rows[:, 0], 2)[dist.get_rank()].astype("f4"))
        assert max(peaks["made"].bytes - master.nbytes, peaks["follow"].bytes) < 48 * MIB, peaks

    run_ranks(check, 2)


def test_a_lazy_dense_model_resumes_with_its_master_weights(tmp_path):
    saved, resumed = (
        [m, adamw(m, multi_precision=True)]
        for m in (network(dtype="bfloat16"), network(lazy=True, dtype="bfloat16"))
    )
    dtx.materialize(saved[1])
    for number, tensor in enumerate(all_tensors(*saved).values()):
        memory.fill(tensor, number + 1 / 3)
    checkpoint.save(saved, tmp_path)
    checkpoint.load(resumed, tmp_path)
    assert bits(*resumed) == bits(*saved)


def test_an_optimizer_saved_without_its_model_resumes_before_the_model_does(tmp_path):
    model, other = network(), network()
    optimizer, fresh = adamw(model), adamw(other)
    train(model, optimizer, 2)
    checkpoint.save(optimizer, tmp_path / "optimizer")
    checkpoint.save(model, tmp_path / "model")
    checkpoint.load(fresh, tmp_path / "optimizer")
    checkpoint.load(other, tmp_path / "model")
    assert bits(other, fresh) == bits(model, optimizer)


def test_a_plateau_scheduler_gets_its_best_metric_back(tmp_path):
    first, second = (paddle.optimizer.lr.ReduceOnPlateau(1.0, patience=1) for _ in range(2))
    for metric in (3.0, 4.0, 5.0, 6.0):
        first.step(paddle.to_tensor(metric))
    checkpoint.save({"rate": first}, tmp_path)
    checkpoint.load({"rate": second}, tmp_path)
    assert second.state_dict() == first.state_dict() != paddle.optimizer.lr.ReduceOnPlateau(1.0).state_dict()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("LBFGS", lambda model: paddle.optimizer.LBFGS(parameters=model.parameters())),
        ("LookAhead", lambda model: paddle.incubate.LookAhead(adamw(model))),
    ],
)
def test_state_that_belongs_to_no_parameter_is_refused_by_name(tmp_path, name, make):
    model = network()
    optimizer = make(model)
    with pytest.raises(dtx.DTensorError, match=f"cannot be checkpointed: a {name}"):
        checkpoint.save([model, optimizer], tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(version.NUMBERS < (3, 3), reason="this Paddle has no fully_shard")
def test_fully_shard_resumes_and_its_fused_form_is_refused_by_name(tmp_path):
    from paddle.distributed.auto_parallel import fully_shard_fusion
    from paddle.distributed.auto_parallel.fully_shard import FullyShardAuto

    def check():
        fusing = staged(1, "float32")
        fusing["optimizer"]._shard_fn._enable_tensor_fusion()
        with pytest.raises(dtx.DTensorError, match="tensor fusion"):
            checkpoint.save(fusing, tmp_path)

        mesh = dist.ProcessMesh([0, 1], dim_names=["dp"])
        dist.auto_parallel.set_mesh(mesh)

        def build(seed, fused=False):
            model = dtx.shard_parameters(network(seed), mesh, {})
            FullyShardAuto(model, mesh, fused)
            return model, adamw(model)

        first, second = build(0), build(1)
        train(*first, 2)
        checkpoint.save(first, tmp_path)
        checkpoint.load(second, tmp_path)
        for state in (first, second):
            train(*state, 1)
        assert bits(*second) == bits(*first)
        assert placements_of(second[0][0].weight) == "[Shard(0)]"

        # The fused form asks for a GPU only to choose an alignment.
        fully_shard_fusion.get_current_device_type = lambda: "gpu"
        for part in build(2, fused=True):
            with pytest.raises(dtx.DTensorError, match="fully_shard"):
                checkpoint.load([part], tmp_path)

    run_ranks(check, 2)


@pytest.mark.parametrize("growth", [1, 2])
@pytest.mark.parametrize("steps", [0, 2, 3, 5, 9, 13])
def test_warm_restarts_resume_at_their_place_in_the_cycle(tmp_path, steps, growth):
    first, second = (paddle.optimizer.lr.CosineAnnealingWarmRestarts(0.1, 3, growth) for _ in range(2))
    for _ in range(steps):
        first.step()
    checkpoint.save({"rate": first}, tmp_path)
    checkpoint.load({"rate": second}, tmp_path)
    for _ in range(15):
        assert second() == first()
        first.step()
        second.step()


def test_a_refused_load_leaves_no_master_weight_to_go_stale(tmp_path):
    checkpoint.save({"step": 1}, tmp_path)
    model = network(dtype="float16")
    optimizer = adamw(model, multi_precision=True)
    with pytest.raises(dtx.DTensorError, match="nothing was changed"):
        checkpoint.load({"model": model, "optimizer": optimizer}, tmp_path)
    assert [optimizers.state_of(optimizer, p) for p in model.parameters()] == [{}] * 4


def test_paddles_own_setters_still_resume_after_a_refused_load(tmp_path):
    def build(seed):
        with paddle.utils.unique_name.guard():
            model = network(seed)
        return model, adamw(model)

    checkpoint.save({"step": 1}, tmp_path)
    first, second = build(0), build(1)
    with paddle.utils.unique_name.guard():
        train(*first, 2)
    paddle.save([part.state_dict() for part in first], str(tmp_path / "stock"))
    with paddle.utils.unique_name.guard():
        with pytest.raises(dtx.DTensorError, match="nothing was changed"):
            checkpoint.load(list(second), tmp_path)
        for part, stored in zip(second, paddle.load(str(tmp_path / "stock")), strict=True):
            part.set_state_dict(stored)
        train(*second, 1)
    train(*first, 1)
    assert bits(*second) == bits(*first)
