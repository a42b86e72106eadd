"""Views stay in step with their base when a write passes no operator, and serve as any tensor does afterwards."""

import copy

import numpy as np
import paddle
import pytest
from conformance import flat, value_of
from numpy.testing import assert_allclose
from support import MIB, S, dense, mesh_of, peak_memory, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.testing import run_ranks

VALUES = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
TRAINED = "x.stop_gradient = False; loss().backward(); v = x.grad.reshape([-1]); v.stop_gradient = True; "
STALE = "v = x[4]; x.scale_(2.0); "
PROGRAMS = [
    TRAINED + "loss().backward(); y = v",
    TRAINED + "x.clear_gradient(); y = v",
    TRAINED + "x.grad = other; y = v * 1; v.scale_(2.0); y = y, x.grad",
    TRAINED + "x.clear_gradient(False); x.sum().backward(); v.scale_(2.0); y = v, x.grad",
    TRAINED + "row = x.grad[4]; x.clear_gradient(False); v.scale_(2.0); y = row",
    TRAINED
    + "paddle.optimizer.SGD(0.1, [x]).step(); v.scale_(2.0); y = x.grad * 1; loss().backward(); y = y, v",
    "v, t = x[4], x.t(); x.get_tensor()._share_data_with(other.get_tensor()); v.scale_(2.0); y = x, v, t",
    STALE + "row = other[0]; v.get_tensor()._share_data_with(row.get_tensor()); v.scale_(3.0); y = x, v",
    "v = x[4]; double(x); y = v * 1; double(x); y = y, v",
    "v = x[1:]; double(v); double(v); y = x",
    "left, right = x[:, :2], x[:, 2:]; double(left, right); double(left, right); y = x",
    "v = x[1:]; mapped(lambda a: (a.copy_(a * 2, False), a)[1], v); y = x",
    "v = x[1:]; mapped(lambda a: (a.set_value(a * 2), a)[1], v); y = x",
    "v = x[4]; mapped(lambda a: (paddle.nn.initializer.Constant(3.0)(a), a)[1], x); y = v",
    "w = x.clone(); w.stop_gradient = False; mapped(lambda a, b: a.scale_(2.0) * b, x, w).sum().backward(); y = w.grad",
    TRAINED + "x._zero_grads(); y = v",
    STALE + "y = copy.deepcopy(v)",
    STALE + "y = v.cpu()",
    STALE + "y = v._is_initialized(), f'{VALUES[4, 0] * 2:.3f}'[:4] in str(v)",
    STALE + "w = other[0].clone(); w.stop_gradient = False; w.grad = v; y = w.grad",
    STALE + "y = paddle.zeros([4]); y.set_value(v); y = y, y.is_dist()",
]


def run(program, place):
    x, other, batch = place(VALUES, None), place(-VALUES, "S1"), place(VALUES.T, "S0")

    def mapped(function, *given):
        return dtx.local_map(function, [given[0].placements] if x.is_dist() else None)(*given)

    names = {"paddle": paddle, "copy": copy, "VALUES": VALUES, "x": x, "other": other, "mapped": mapped}
    names["double"] = lambda *given: mapped(
        lambda *pieces: [each.scale_(2.0) for each in pieces[::-1]].pop(), *given
    )
    names["loss"] = lambda: (batch @ x).square().sum()
    exec(program, names)
    return list(map(value_of, flat(names["y"])))


@pytest.mark.core
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("placed", ["S0", "S1", "R"])
@pytest.mark.on_ranks(3)
def test_programs_equal_dense(placed, program):
    found = run(program, lambda values, words: sharded(values, mesh_of(), *read_placements(words or placed)))
    for ours, theirs in zip(found, run(program, lambda values, _: dense(values)), strict=True):
        assert_allclose(ours, theirs, 1e-4, 1e-4)


@pytest.mark.parametrize("placed", ["S0", "S1", "R"])
def test_a_load_reaches_the_bases_and_the_views_of_its_targets(tmp_path, placed):
    def check():
        fused, turned, plain = (sharded(VALUES * 0, mesh_of(), *read_placements(placed)) for _ in range(3))
        row = plain[4]
        dtx.checkpoint.load({"q": fused[:, :1], "k": fused[:, 1:], "t": turned.t(), "w": plain}, tmp_path)
        for tensor in (fused, turned, plain):
            assert whole(tensor).tolist() == VALUES.tolist()
        assert whole(row).tolist() == VALUES[4].tolist()

    dtx.checkpoint.save({"q": VALUES[:, :1], "k": VALUES[:, 1:], "t": VALUES.T, "w": VALUES}, tmp_path)
    run_ranks(check, 3)


def test_views_whose_base_has_changed_are_saved_and_exported_in_any_order(tmp_path):
    def check():
        x = sharded(VALUES, mesh_of(), S(0))
        rows = {f"row{at}": x[at] for at in (0, 4)}
        rows = dict(sorted(rows.items(), reverse=paddle.distributed.get_rank() == 1))
        x.scale_(2.0)
        dtx.checkpoint.save(rows, tmp_path / "saved")
        x.scale_(2.0)
        dtx.checkpoint.export(rows, tmp_path / "exported")

    run_ranks(check, 2)
    for folder, factor in (("saved", 2), ("exported", 4)):
        for at in (0, 4):
            stored = dtx.checkpoint.open(tmp_path / folder)[f"row{at}"]
            assert stored.numpy().tolist() == (factor * VALUES[at]).tolist()


@pytest.mark.parametrize("is_stale", [False, True])
def test_ranks_may_list_the_views_that_they_load_in_different_orders(tmp_path, is_stale):
    def check():
        x = sharded(VALUES * 0, mesh_of(), S(0))
        parts = {"a": x[:2], "b": x[2:4], "c": x[4]}
        if is_stale:
            x.scale_(2.0)
        dtx.checkpoint.load(dict(sorted(parts.items(), reverse=paddle.distributed.get_rank() == 1)), tmp_path)
        for tensor, expected in zip([x, *parts.values()], [VALUES, *stored.values()], strict=True):
            assert whole(tensor).tolist() == expected.tolist()

    stored = {"a": VALUES[:2], "b": VALUES[2:4], "c": VALUES[4]}
    dtx.checkpoint.save(stored, tmp_path)
    run_ranks(check, 2, timeout=30)


@pytest.mark.on_ranks(2)
def test_a_view_of_a_gradient_keeps_the_memory_that_they_share():
    x = sharded(VALUES, mesh_of(), S(0), grad=True)
    x.sum().backward()
    piece = dtx.dtensor_to_local(view := x.grad.unsqueeze(0))
    x.sum().backward()
    assert view.data_ptr() == piece.data_ptr()
    assert (piece.numpy() == 2).all()


@pytest.mark.on_ranks(2)
def test_a_mapped_function_may_not_write_to_a_tensor_and_to_a_copied_view_of_it():
    x = sharded(VALUES, mesh_of(), S(0))
    with pytest.raises(dtx.DTensorError, match="one is a view of the other"):
        dtx.local_map(lambda a, b: (a.scale_(2.0), b.scale_(3.0)), [[S(0)]] * 2)(x, x[:, 1:])


def test_writes_that_pass_no_operator_take_no_second_shard(tmp_path):
    def check():
        x, value = (sharded(np.ones((4096, 4096)), mesh_of(), S(0), grad=grad) for grad in (True, False))
        x.sum().backward()
        view = value.reshape([4096, 64, 64])
        with peak_memory() as peak:
            dtx.checkpoint.load({"w": view}, tmp_path)
            dtx.local_map(lambda a: a.scale_(2.0), [[S(0)]])(view)
            x.grad = value
        assert x.grad.mean().item() == 6
        return peak.bytes

    dtx.checkpoint.save({"w": np.full((4096, 64, 64), 3, "float32")}, tmp_path)
    assert max(run_ranks(check, 2)) < 16 * MIB  # a shard has 32
