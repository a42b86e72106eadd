"""Models under dist.to_static on CPU ranks, against the same model run densely in dygraph mode."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from programs import batches, needs_pir, to_static
from support import P, R, S, mesh_of, placements_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import collectives
from paddle_dtensor_ext.errors import CheckpointError, LayoutError, UnsupportedError
from paddle_dtensor_ext.static.lowering import passes
from paddle_dtensor_ext.testing import run_ranks

pytestmark = needs_pir


class Net(nn.Layer):
    """`mesh` has the batch on its first axis. Without one, this is the dense model."""

    def __init__(self, mesh=None, hidden=6, *, mapped=True, recomputes=False):
        super().__init__()
        self.mesh, self.mapped, self.recomputes = mesh, mapped, recomputes
        draw = np.random.default_rng(0)
        for name, shape in {"scale": [4], "up": [4, hidden], "down": [hidden, 4], "bias": [4]}.items():
            start = nn.initializer.Assign(draw.normal(size=shape).astype("float32") / 2)
            setattr(self, name, self.create_parameter(shape, default_initializer=start))
        if mesh is not None:
            others = [R()] * (mesh.ndim - 1)
            dtx.shard_parameters(self, mesh, {"up": [*others, S(1)], "down": [*others, S(0)]})

    def forward(self, x):
        if not self.mapped:
            return paddle.tanh((x * self.scale) @ self.up) @ self.down + self.bias
        x = recompute(self.centred, x) if self.recomputes else self.centred(x)
        rows = [S(0)] * (self.mesh.ndim - 1) if self.mesh else []
        addends = dtx.local_map(
            lambda x, up, down: paddle.tanh(x @ up) @ down,
            [[*rows, P()]],
            self.mesh and [[*rows, R()], None, None],
            reshard_inputs=True,
        )(x, self.up, self.down)
        return addends + self.bias

    def centred(self, x):
        return dtx.local_map(centred_and_scaled, [[S(0)]])(x, self.scale)


def centred_and_scaled(x, scale):
    return (x - collectives.all_reduce(x.sum(0), 0) / 8) * scale + x


def squared_error(out, labels):
    return ((out - labels) * (out - labels)).sum() / 8


def sgd(model):
    # Unlike Adam, it shows a gradient of the wrong scale.
    return paddle.optimizer.SGD(0.05, parameters=model.parameters())


def adamw(model):
    rate, clip = paddle.optimizer.lr.ExponentialDecay(0.05, 0.7), nn.ClipGradByGlobalNorm(0.5)
    return paddle.optimizer.AdamW(rate, parameters=model.parameters(), grad_clip=clip)


def after_step(optimizer):
    if not isinstance(optimizer._learning_rate, float):
        optimizer._learning_rate.step()


def train_dygraph(model, optimizer, data, loss=squared_error):
    losses = []
    for x, labels in data:
        value = loss(model(x), labels)
        value.backward(), optimizer.step(), optimizer.clear_grad(), after_step(optimizer)
        losses.append((whole(value) if value.is_dist() else value).item())
    return losses


def train_static(model, optimizer, data):
    losses = []
    for x, labels in data:
        losses.append(model(x, labels).item())
        after_step(optimizer)
    return losses


def replicated(loss, mesh):
    return lambda *arguments: dtx.reshard(loss(*arguments), mesh, [R()] * mesh.ndim)


def compare(
    mesh, make_optimizer, *, loss=squared_error, wrap=lambda optimizer: optimizer, strategy=None, **options
):
    dense = Net(**options | {"recomputes": False})
    expected = train_dygraph(dense, make_optimizer(dense), batches(4), loss)
    model = Net(mesh, **options)
    optimizer, data = make_optimizer(model), batches(4, mesh)
    static = to_static(model, data, replicated(loss, mesh), wrap(optimizer), strategy)
    assert_allclose(train_static(static, optimizer, data), expected, rtol=1e-5)
    state = static.state_dict("param")
    for key, parameter in dense.state_dict().items():
        assert_allclose(whole(state[key]), parameter.numpy(), atol=1e-5)
    return static


@pytest.mark.parametrize("shape", [pytest.param((2,), marks=pytest.mark.core), (2, 2)], ids=str)
def test_a_model_with_mapped_functions_trains_as_the_dense_one(shape):
    def on_rank():
        dtx.install()
        mesh = mesh_of(*shape)
        compare(mesh, sgd)
        static = compare(mesh, adamw, hidden=5)
        static.eval()
        first, second = (static(*batches(1, mesh)[0]) for _ in range(2))
        assert first == second > 0

    run_ranks(on_rank, int(np.prod(shape)))


def test_stock_operators_train_on_two_axes_with_a_sharded_optimizer_and_unsorted_ranks():
    def on_rank():
        dtx.install()
        mesh = mesh_of(2, 2)
        compare(mesh_of(2, 2, ranks=[3, 1, 0, 2]), sgd, mapped=False, loss=nn.MSELoss())
        compare(mesh, sgd, mapped=False, hidden=5)
        compare(
            mesh,
            adamw,
            mapped=False,
            wrap=lambda inner: dist.shard_optimizer(inner, dist.ShardingStage1("x", mesh)),
        )

    run_ranks(on_rank, 4)


def test_paddles_own_collectives_run_on_the_right_groups():
    """A GPU job keeps Paddle's reshards, and some strategies add collectives on any device."""

    def on_rank():
        dtx.install()
        passes.reshard_functions()[0]._prefers_stock = lambda: True
        static = compare(mesh_of(2, 2), sgd, mapped=False)
        assert "pd_op.all_reduce" in {op.name() for op in static.dist_main_program().global_block().ops}

    run_ranks(on_rank, 4)


def test_recompute_and_gradient_merge_keep_the_gradients():
    def on_rank():
        dtx.install()
        mesh, strategy = mesh_of(), dist.Strategy()
        compare(mesh, sgd, recomputes=True)

        dense, model, data = Net(), Net(mesh), batches(2, mesh)
        for x, labels in batches(2):
            (squared_error(dense(x), labels) / 2).backward()
        sgd(dense).step()
        strategy.gradient_merge.enable, strategy.gradient_merge.k_steps = True, 2
        static = to_static(model, data, squared_error, sgd(model), strategy)
        static(*(paddle.concat(list(map(dtx.dtensor_to_local, parts))) for parts in zip(*data, strict=True)))
        assert_allclose(whole(static.state_dict()["up"]), dense.up.numpy(), atol=1e-5)

    run_ranks(on_rank, 2)


def test_paddles_own_names_give_the_dense_gradients_and_unused_parameters_stay(tmp_path):
    class ByPaddlesNames(Net):
        def forward(self, x):
            if self.mesh is None:
                return (x * self.scale).sum(0) * x
            scale = dist.dtensor_to_local(self.scale, self.mesh, [P()])
            scaled = dist.dtensor_from_local(dist.dtensor_to_local(x) * scale, self.mesh, [S(0)])
            columns = dist.reshard(scaled, self.mesh, [S(1)])
            return dist.local_map(lambda columns: columns.sum(0), [[S(0)]])(columns) * x

    def on_rank():
        dtx.install()
        mesh, dense = mesh_of(), ByPaddlesNames()
        model, data = ByPaddlesNames(mesh), batches(3, mesh)
        static = to_static(model, data, replicated(squared_error, mesh), optimizer := sgd(model))
        assert_allclose(
            train_static(static, optimizer, data), train_dygraph(dense, sgd(dense), batches(3)), rtol=1e-5
        )
        dtx.checkpoint.save(static, tmp_path)
        assert_array_equal(dtx.checkpoint.open(tmp_path)["up"].numpy(), dense.up.numpy())

    run_ranks(on_rank, 2)


def test_a_failed_check_inside_a_step_is_raised_as_our_error():
    def claims_replicas(out, labels):
        return dtx.local_map(paddle.sum, [[R()]], check=True)(labels) + out.sum()

    def on_rank():
        dtx.install()
        model, data = Net(mesh_of(), mapped=False), batches(1, mesh_of())
        with pytest.raises(LayoutError, match="local_map: output 0 is placed Replicate"):
            to_static(model, data, claims_replicas, sgd(model))(*data[0])

    run_ranks(on_rank, 2)


def test_set_state_dict_reshards_and_refuses_another_shape():
    def on_rank():
        dtx.install()
        mesh, values = mesh_of(), np.arange(32, dtype="float32").reshape(8, 4)
        model = Net(mesh, hidden=8)
        static = to_static(model, batches(1, mesh), squared_error, sgd(model))
        static.set_state_dict({"down": sharded(values, mesh, S(1)), "bias": np.ones(4, "float32")})
        with pytest.raises(LayoutError, match=r"set_state_dict: 'up' is float32 of shape \[8, 4\]"):
            static.set_state_dict({"bias": np.zeros(4, "float32"), "up": sharded(values, mesh, S(0))})
        with pytest.warns(UserWarning, match=r"no tensors named:\s+other"):
            static.set_state_dict({"other": values})
        state = static.state_dict()
        assert placements_of(state["down"]) == "[Shard(0)]"
        assert_array_equal(whole(state["down"]), values)
        assert_array_equal(whole(state["bias"]), np.ones(4))

    run_ranks(on_rank, 2)


def test_a_run_that_began_in_dygraph_mode_goes_on_with_its_optimizer_state():
    def on_rank():
        dtx.install()
        mesh, dense = mesh_of(), Net(hidden=5)
        expected = train_dygraph(dense, adamw(dense), batches(5))
        with paddle.LazyGuard():
            model, unfilled = Net(mesh, hidden=5), Net(mesh, hidden=5)
        optimizer, data = adamw(dtx.materialize(model)), batches(5, mesh)
        losses = train_dygraph(model, optimizer, data[:2])
        static = to_static(model, data, replicated(squared_error, mesh), optimizer)
        assert_allclose(losses + train_static(static, optimizer, data[2:]), expected, rtol=1e-5)
        static = to_static(unfilled, data, replicated(squared_error, mesh), sgd(unfilled))
        assert_allclose(static(*data[0]), expected[0], rtol=1e-5)

    run_ranks(on_rank, 2)


def test_a_model_is_evaluated_before_it_is_trained():
    def on_rank():
        dtx.install()
        mesh, dense = mesh_of(), Net(mapped=False)
        expected = train_dygraph(dense, sgd(dense), batches(2))
        model, data, loss = Net(mesh, mapped=False), batches(2, mesh), replicated(squared_error, mesh)
        untrainable = to_static(Net(mesh, mapped=False), data, loss, None, train=False)
        untrainable.eval()
        with pytest.raises(dtx.DTensorError, match="a loss and an optimizer"):
            untrainable(*data[0])
        static = to_static(model, data, loss, optimizer := sgd(model), train=False)
        static.eval()
        assert_allclose(static(*data[0]).item(), expected[0], rtol=1e-5)
        static.train()
        assert_allclose(train_static(static, optimizer, data), expected, rtol=1e-5)

    run_ranks(on_rank, 2)


def test_a_run_resumes_in_the_other_mode_on_another_mesh(tmp_path):
    dense = Net(hidden=5)
    expected = train_dygraph(dense, adamw(dense), batches(8))

    def fresh(mesh):
        dtx.install()
        with paddle.LazyGuard():
            model = Net(mesh, hidden=5)
        return model, adamw(model), batches(8, mesh)

    def begin_in_dygraph():
        model, optimizer, data = fresh(mesh_of())
        losses = train_dygraph(dtx.materialize(model), optimizer, data[:2])
        dtx.checkpoint.save({"model": model, "opt": optimizer}, tmp_path / "dygraph")
        dtx.checkpoint.save({"model": model}, tmp_path / "weights")
        return losses

    def go_on_in_static_mode():
        mesh = mesh_of(2, 2)
        model, optimizer, data = fresh(mesh)
        static = to_static(model, data, replicated(squared_error, mesh), optimizer, train=False)
        with pytest.raises(CheckpointError, match="To load only the weights"):
            dtx.checkpoint.load({"model": static}, tmp_path / "weights")
        for state, kind in (({"model": model}, "layer"), ({"opt": optimizer}, "optimizer")):
            with pytest.raises(dtx.DTensorError, match=f"the {kind} at .* Put that DistModel in the state"):
                dtx.checkpoint.load(state, tmp_path / "dygraph")
        assert dtx.checkpoint.load({"model": static}, tmp_path / "dygraph") == ([], [])
        losses = train_static(static, optimizer, data[2:4])
        dtx.checkpoint.save({"opt": optimizer, "model": static}, tmp_path / "named")
        losses += train_static(static, optimizer, data[4:6])
        saving = dtx.checkpoint.save({"model": static}, tmp_path / "static", blocking=False)
        train_static(static, optimizer, data[:1])
        saving.wait()
        return losses

    def end_in_dygraph():
        model, optimizer, data = fresh(mesh_of())
        assert dtx.checkpoint.load({"model": model, "optimizer": optimizer}, tmp_path / "static") == ([], [])
        return train_dygraph(model, optimizer, data[6:])

    stages = ((begin_in_dygraph, 2), (go_on_in_static_mode, 4), (end_in_dygraph, 1))
    assert_allclose([loss for stage in stages for loss in run_ranks(*stage)[0]], expected, rtol=1e-5)
    assert set(dtx.checkpoint.open(tmp_path / "named")) == set(dtx.checkpoint.open(tmp_path / "dygraph"))


class Stages(nn.Layer):
    def __init__(self, meshes):
        super().__init__()
        self.meshes, self.first, self.second = meshes, Net(meshes[0]), Net(meshes[1])

    def forward(self, x):
        x = self.first(x)
        return self.second(x if self.meshes[1] is None else dtx.reshard(x, self.meshes[1], [S(0)]))


def test_micro_batches_go_through_a_pipeline_in_the_one_schedule_that_cpus_can_run():
    dense = Stages([None, None])
    for x, labels in batches(2):
        (squared_error(dense(x), labels) / 2).backward()
    sgd(dense).step()
    expected = {key: tensor.numpy() for key, tensor in dense.state_dict().items()}

    def on_rank():
        dtx.install()
        meshes = [mesh_of(ranks=[0]), mesh_of(ranks=[1])]

        def build(schedule):
            model, strategy = Stages(meshes), dist.Strategy()
            strategy.pipeline.enable, strategy.pipeline.accumulate_steps = True, 2
            strategy.pipeline.schedule_mode, strategy.pipeline.pp_degree = schedule, 2
            example = [batches(1, mesh)[0][0] for mesh in meshes]
            return to_static(model, [example], squared_error, sgd(model), strategy)

        with pytest.raises(UnsupportedError, match="1F1B schedule.*FThenB"):
            build("1F1B")
        static, joined = build("FThenB"), map(paddle.concat, zip(*batches(2), strict=True))
        static(*(dtx.shard_tensor(part, mesh, [S(0)]) for part, mesh in zip(joined, meshes, strict=True)))
        key = ("first.up", "second.up")[dist.get_rank()]
        assert_allclose(whole(static.state_dict()[key]), expected[key], atol=1e-5)

    run_ranks(on_rank, 2)


def test_a_pipeline_of_two_meshes_trains_and_is_saved(tmp_path):
    def momentum(model):
        return paddle.optimizer.Momentum(0.01, parameters=model.parameters())

    dense = Stages([None, None])
    expected = train_dygraph(dense, momentum(dense), batches(3))

    def on_rank():
        dtx.install()
        meshes = [mesh_of(ranks=[0, 1]), mesh_of(ranks=[2, 3])]
        model = Stages(meshes)
        data = [
            (x, labels) for (x, _), (_, labels) in zip(*(batches(3, mesh) for mesh in meshes), strict=True)
        ]
        static = to_static(model, data, replicated(squared_error, meshes[1]), momentum(model))
        losses = [static(*batch) for batch in data]
        dtx.checkpoint.save(static, tmp_path)
        assert dtx.checkpoint.load(static, tmp_path) == ([], [])
        return losses

    assert_allclose(run_ranks(on_rank, 4)[3], expected, rtol=1e-5)
    for key, parameter in dense.state_dict().items():
        assert_allclose(dtx.checkpoint.open(tmp_path)[key].numpy(), parameter.numpy(), atol=1e-5)


def test_a_forward_draws_dygraphs_random_values_afresh_in_each_step():
    class Noisy(nn.Layer):
        def __init__(self, mesh):
            super().__init__()
            self.mesh, self.scale = (
                mesh,
                self.create_parameter([4], default_initializer=nn.initializer.Constant(2)),
            )

        def forward(self, x):
            scaled = dtx.local_map(lambda x, scale: x * scale, [[S(0)]], [[S(0)], [R()]])(x, self.scale)
            return scaled + dtx.dtensor_from_fn(paddle.randn, self.mesh, [S(0)], [8, 4])

    def on_rank():
        dtx.install()
        mesh = mesh_of()
        model, data, loss = Noisy(mesh), batches(1, mesh), replicated(squared_error, mesh)
        paddle.seed(dist.get_rank())
        expected = [loss(model(data[0][0]), data[0][1]).item() for _ in range(3)]
        static = to_static(model, data, loss, paddle.optimizer.SGD(0.0, parameters=model.parameters()))
        paddle.seed(dist.get_rank())
        assert_allclose([static(*data[0]) for _ in range(3)], expected, rtol=1e-6)
        assert len(set(expected)) == 3

    run_ranks(on_rank, 2)
