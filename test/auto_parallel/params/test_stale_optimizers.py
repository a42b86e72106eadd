"""Optimizers that were built before their parameters were sharded."""

import numpy as np
import pytest
from support import S, mesh_of, placements_of
from training import OPTIMIZERS, backward, dense_run, linear, train

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.testing import run_ranks


@pytest.mark.core
@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_optimizer_built_before_shard_parameters_goes_on_as_if_dense(steps_before):
    def run():
        layer = dtx.materialize(linear())
        opt = OPTIMIZERS["AdamW"](layer.parameters())
        train(layer, opt, steps_before)
        backward(layer)
        dtx.shard_parameters(layer, mesh_of(), {"*": [S(-1)]})
        assert placements_of(layer.weight.grad) == "[Shard(1)]"
        opt.step()
        opt.clear_grad()
        return train(layer, opt, 3 - steps_before)

    np.testing.assert_allclose(run_ranks(run, 2)[1], dense_run("AdamW", 4), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("times_sharded", [1, 2])
def test_an_optimizer_built_before_shard_tensor_raises_at_its_step(times_sharded):
    layer = dtx.materialize(linear())
    opt = OPTIMIZERS["SGD"](layer.parameters())
    train(layer, opt, 1)
    for _ in range(times_sharded):
        layer.weight = dtx.shard_tensor(layer.weight, mesh_of(1), [S(0)])
    with pytest.raises(dtx.DTensorError, match="Build the optimizer after sharding"):
        train(layer, opt, 1)


def test_an_optimizer_may_go_on_training_a_parameter_that_was_copied():
    layer = dtx.materialize(linear())
    opt = OPTIMIZERS["SGD"](layer.parameters())
    copied = dtx.shard_tensor(layer.weight, mesh_of(1), [S(0)])
    dtx.dtensor_to_local(copied).sum().backward()
    np.testing.assert_array_equal(train(layer, opt, 3), dense_run("SGD"))
