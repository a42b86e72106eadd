"""The table of hooks is the whole truth about what changes in Paddle."""

import copy
import importlib
import inspect
import re
import subprocess
import sys
import types

import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed.auto_parallel import api
from paddle_snapshot import changes, snapshot
from paths import ROOT
from support import R, S, local, mesh_of, sharded

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.errors import GradientError
from paddle_dtensor_ext.params import optimizers
from paddle_dtensor_ext.runtime import hooks

UNDONE = [
    name
    for name, row in hooks.TABLE.items()
    if row.when in (hooks.When.NEED, hooks.When.FIRST_USE, hooks.When.INSTALL)
]

IMPORT = """
import paddle, paddle.distributed, paddle_snapshot
before = paddle_snapshot.snapshot()
import paddle_dtensor_ext as dtx
print(sorted(paddle_snapshot.changes(before, paddle_snapshot.snapshot())))
for name in dtx.__all__:
    getattr(dtx, name)
print(sorted(paddle_snapshot.changes(before, paddle_snapshot.snapshot())))
dtx.install()
dtx.uninstall()
print(sorted(paddle_snapshot.changes(before, paddle_snapshot.snapshot())))
"""


def pristine():
    """A snapshot with every hook off, and with whatever they import."""
    dtx.install()
    dtx.uninstall()
    return snapshot()


def names_in(row):
    return {name.rpartition(".")[2] for name in row.replaces.split()}


@pytest.mark.core
def test_importing_the_package_and_its_names_and_a_first_install_undone_change_nothing():
    result = subprocess.run(
        [sys.executable, "-c", IMPORT], cwd=ROOT / "test" / "helpers", capture_output=True, text=True
    )
    assert result.stdout == "[]\n" * 3, result.stderr


@pytest.mark.core
@pytest.mark.on_ranks(1)
@pytest.mark.parametrize("installed", [False, True])
def test_uninstall_restores_everything(installed):
    before = pristine()
    if installed:
        dtx.install()
    layer = dtx.shard_parameters(paddle.nn.Linear(2, 2), mesh_of(), {"weight": [S(0)]})
    optimizers.holders_of(layer.parameters())
    dtx.local_map(paddle.tanh, [[S(0)]])(layer.weight).sum().backward()
    assert changes(before, snapshot()) >= {"__setattr__", "process_group"}
    dtx.uninstall()
    assert changes(before, snapshot()) == set()


@pytest.mark.core
@pytest.mark.on_ranks(1)
@pytest.mark.parametrize("name", UNDONE)
def test_a_row_changes_only_what_it_lists(name):
    row, before = hooks.TABLE[name], pristine()
    row.enable()
    changed = changes(before, snapshot())
    hooks.disable_all()
    assert changes(before, snapshot()) == set()
    assert row.replaces == "*" or changed <= names_in(row)


@pytest.mark.on_ranks(1)
def test_every_row_has_its_code():
    dtx.install()
    assert [name for name, row in hooks.TABLE.items() if row.code is None and row is not hooks.FORKS] == []


@pytest.mark.core
@pytest.mark.on_ranks(1)
def test_install_reaches_every_module_and_the_manual_lists_what_changed():
    before, signature = pristine(), inspect.signature(dist.reshard)
    early, late = (sys.modules.setdefault(name, types.ModuleType(name)) for name in ("early", "late"))
    early.reshard = dist.reshard
    importlib.import_module("paddle_dtensor_ext.auto")
    installed = snapshot()
    dtx.install()
    assert changes(installed, snapshot()) == set()
    assert early.reshard is dist.reshard is api.reshard and inspect.signature(dist.reshard) == signature
    late.reshard = dist.reshard
    dtx.uninstall(), dtx.uninstall()
    assert early.reshard is late.reshard is dist.reshard

    changed, manual = changes(before, installed), (ROOT / "docs" / "install.md").read_text()
    assert changed >= {
        "shard_tensor",
        "dtensor_from_local",
        "local_map",
        "set_value",
        "load_state_dict",
        "dropout",
    }
    assert [name for name in changed if not re.search(rf"[`.]{name}[`(]", manual)] == []


@pytest.mark.on_ranks(1)
def test_an_install_that_fails_changes_nothing():
    before = pristine()

    def fail(patcher):
        patcher.set(paddle.Tensor, "tanh", None)
        raise MemoryError

    hooks.TO_STATIC.code = fail
    with pytest.raises(MemoryError):
        dtx.install()
    assert changes(before, snapshot()) == set()


@pytest.mark.on_ranks(1)
def test_optimizers_made_while_uninstalled_are_still_found():
    layer = dtx.shard_parameters(paddle.nn.Linear(2, 2), mesh_of(), {"weight": [S(0)]})
    assert optimizers.holders_of([layer.weight]) == []
    dtx.uninstall()
    first = paddle.optimizer.SGD(parameters=layer.parameters())
    assert optimizers.holders_of([layer.weight]) == [first]
    second = copy.copy(first)
    assert set(optimizers.holders_of([layer.weight])) == {first, second}


@pytest.mark.on_ranks(2)
def test_a_mapped_function_notices_paddles_collectives_after_uninstall():
    def summed(piece):
        total = piece.sum()
        dist.all_reduce(total)
        return total

    rows = sharded([1, 2], mesh_of(), S(0), grad=True)
    dtx.install()
    dtx.uninstall()
    total = dtx.local_map(summed, [[R()]])(rows)
    assert local(total) == 3
    with pytest.raises(Exception, match="in_grad_placements") as caught:
        total.backward()
    assert GradientError.__name__ in repr(caught.value)


@pytest.mark.skipif(not hasattr(dist, "ShardingStage3"), reason="this Paddle has no sharding stages")
@pytest.mark.on_ranks(2)
def test_a_lazy_parameter_keeps_its_hook_through_uninstall():
    mesh = mesh_of()
    with paddle.LazyGuard():
        layer = dtx.shard_parameters(paddle.nn.Linear(4, 4), mesh, {})
    dtx.uninstall()
    dist.shard_optimizer(
        paddle.optimizer.AdamW(parameters=layer.parameters()), dist.ShardingStage3("x", mesh)
    )
    assert layer.weight.placements == [S(0)]


@pytest.mark.on_ranks(1)
def test_copying_an_optimizer_keeps_its_slots_and_its_own_setstate():
    class Restoring:
        def __setstate__(self, state):
            vars(self).update(state, restored=True)

    class Mixed(paddle.optimizer.SGD, Restoring):
        pass

    class Slotted(paddle.optimizer.SGD):
        __slots__ = ("extra",)

    dtx.install()
    parameters = paddle.nn.Linear(2, 2).parameters()
    slotted = Slotted(parameters=parameters)
    slotted.extra = 3
    assert copy.copy(slotted).extra == 3 and copy.copy(Mixed(parameters=parameters)).restored
