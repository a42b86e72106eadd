"""What an optimizer chooses by name is what it chooses for the dense model."""

import paddle
import pytest
from models import assert_same_run, train
from paddle import nn
from programs import batches, needs_pir, to_static
from support import S, mesh_of, whole

import paddle_dtensor_ext as dtx

# Each gets the biases' names, and says whether a name is to decay.
CHOICES = {
    "a list of exceptions": lambda biases: lambda name: name not in biases,
    "a list of those to decay": lambda biases: lambda name: name in biases,
    "an ending": lambda _: lambda name: not name.endswith(".b_0"),
    "an ending to decay": lambda _: lambda name: name.endswith(".w_0"),
    "a table": lambda biases: (
        {**dict.fromkeys(biases, False), biases[0].replace(".b_", ".w_"): True}.__getitem__
    ),
}


def layer_and_choice(choice, mesh, collects_first):
    paddle.seed(0)
    layer = nn.Linear(4, 4, bias_attr=nn.initializer.Constant(1))
    names = [layer.bias.name]
    if mesh:
        dtx.shard_parameters(layer, mesh, {"weight": [S(1)]})
    return layer, CHOICES[choice](names if collects_first else [layer.bias.name])


def trained(layer, optimizer):
    return train(layer, optimizer, lambda step: layer(batches(3)[step][0]).square().mean())


OPTIMIZERS = {
    "decay": lambda ps, chooses: paddle.optimizer.AdamW(
        0.1, parameters=ps, weight_decay=1.0, apply_decay_param_fun=chooses
    ),
    "lamb": lambda ps, chooses: paddle.optimizer.Lamb(
        0.1, 1.0, parameters=ps, exclude_from_weight_decay_fn=lambda p: not chooses(p.name)
    ),
}


@pytest.mark.core
@pytest.mark.parametrize("collects_first", [True, False], ids=["names from before", "names from after"])
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.on_ranks
def test_the_intended_parameters_decay(kind, choice, collects_first):
    def run(mesh):
        layer, chooses = layer_and_choice(choice, mesh, collects_first)
        return trained(layer, OPTIMIZERS[kind](layer.parameters(), chooses))

    assert_same_run(run(mesh_of()), run(None))


@pytest.mark.on_ranks
def test_a_name_that_also_got_a_number_and_an_optimizer_that_came_first():
    def run(mesh):
        paddle.seed(0)
        with paddle.utils.unique_name.guard():
            layer = nn.Linear(4, 4, bias_attr=nn.initializer.Constant(1))
        optimizer = OPTIMIZERS["decay"](layer.parameters(), CHOICES["an ending"](None))
        return layer, trained(dtx.shard_parameters(layer, mesh, {}) if mesh else layer, optimizer)

    (first, _), (second, found) = run(mesh_of()), run(mesh_of())
    assert (first.bias.name, second.bias.name) == ("linear_0.b_0.dist", "linear_0.b_0_1.dist")
    assert_same_run(found, run(None)[1])


@needs_pir
@pytest.mark.on_ranks
def test_the_intended_parameters_decay_in_a_program():
    layer, chooses = layer_and_choice("an ending", None, True)
    expected = trained(layer, OPTIMIZERS["decay"](layer.parameters(), chooses))
    layer, chooses = layer_and_choice("an ending", mesh_of(), True)
    data = batches(3, mesh_of())
    program = to_static(
        layer, data, lambda out, _: out.square().mean(), OPTIMIZERS["decay"](layer.parameters(), chooses)
    )
    for batch in data:
        program(*batch)
    found = {key: whole(tensor) for key, tensor in program.state_dict("param").items()}
    assert_same_run(found, {key: expected[key] for key in ("weight", "bias")})
