"""Views stay in step with their base when a write passes no operator, and serve as any tensor does afterwards."""

import copy

import numpy as np
import paddle
import pytest
from conformance import flat, value_of
from numpy.testing import assert_allclose
from support import S, dense, mesh_of, read_placements, sharded, whole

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
    STALE + "y = copy.deepcopy(v)",
    STALE + "y = v._is_initialized(), f'{VALUES[4, 0] * 2:.3f}'[:4] in str(v)",
    STALE + "w = other[0].clone(); w.stop_gradient = False; w.grad = v; y = w.grad",
    STALE + "y = paddle.zeros([4]); y.set_value(v); y = y, y.is_dist()",
]


def run(program, place):
    x, other, batch = place(VALUES, None), place(-VALUES, "S1"), place(VALUES.T, "S0")

    def double(*given):
        def function(*pieces):
            return [piece.scale_(2.0) for piece in pieces]

        return dtx.local_map(
            function, [list(each.placements or []) for each in given] if x.is_dist() else None
        )(*given)

    names = {"paddle": paddle, "copy": copy, "VALUES": VALUES, "x": x, "other": other, "double": double}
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
