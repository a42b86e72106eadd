"""The names of sharded parameters."""

import paddle
import pytest
from paddle import nn
from support import S, mesh_of, placements_of

import paddle_dtensor_ext as dtx


@pytest.mark.core
def test_names_end_in_one_dist_and_are_never_shared():
    layer, mesh = nn.Linear(2, 2, paddle.ParamAttr(name="shared_1.weight")), mesh_of(1)
    first, second = (dtx.shard_tensor(layer.weight, mesh, [S(0)]) for _ in range(2))
    again = dtx.shard_tensor(first, mesh, [S(1)])
    name = dtx.shard_parameters(layer, mesh, {}).weight.name
    assert dtx.shard_parameters(layer, mesh, {"weight": [S(0)]}).weight.name == name
    assert first.name == "shared_1.weight.dist" and placements_of(again) == "[Shard(1)]"
    names = {first.name, second.name, again.name, name}
    assert len(names) == 4 and all(name.endswith(".dist") and name.count(".dist") == 1 for name in names)
