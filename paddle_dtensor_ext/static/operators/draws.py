"""Random operators in a program. They take their keys as dygraph mode does, and so give its values."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ...fill import draws, formulas, shards
from ...layout import Layout, Mesh
from ...layout.rules import Plan
from ...runtime import devices, memory, tensors, world
from .. import moves, steps, values
from ..steps import Step, StepResult
from ..values import Value
from .pieces import Call, run_on_pieces

_KEY, _SINGLE = "a random operator", np.dtype(np.float32)


def append(call: Call, plan: Plan | None) -> Any:
    args, _ = call.with_operands(call.given)
    if call.name == "bernoulli":
        return (_chances(args[0]) < args[0].detach().astype("float32")).astype(args[0].dtype)
    if call.name == "dropout" and not any(map(values.is_value, args[1:])):
        x, _, p, is_test, mode = args[:5]
        upscales = mode == "upscale_in_train"
        if is_test:
            return x * (1.0 if upscales else 1.0 - p)
        return paddle.where(
            _chances(x) >= p, x * (1 / (1 - p) if upscales and p < 1 else 1.0), paddle.zeros_like(x)
        )
    key, place = _key(call.mesh), plan.piece_numbers(world.rank()) if plan else ()
    return run_on_pieces(call, plan, lambda pieces: _seeded(call, pieces, key, place))


def append_inside(call: Call, mesh: Mesh, shared_axes: frozenset[int]) -> Any:
    """A dense draw in a mapped function: equal along `shared_axes`, and different along the others."""
    call = call._replace(mesh=mesh)
    place = [0 if axis in shared_axes else at for axis, at in enumerate(mesh.coordinates(world.rank()))]
    return _seeded(call, call.given, _key(mesh), place)


def _key(mesh: Mesh) -> Value:
    """A rank outside the mesh counts the draw too."""

    def draw(*_: paddle.Tensor) -> paddle.Tensor:
        # On the host, where the steps that take it can read it without waiting for the device.
        return memory.from_array(np.array([draws.next_key(mesh)], np.uint64).view(np.int64), devices.HOST)

    step = Step(_KEY, draw)
    own = mesh if world.rank() in mesh else Mesh.of([1], [world.rank()])
    return steps.append(step, None, (1,), own, dtype=np.dtype(np.int64)).value


def draw_keys_first(program: Any) -> None:
    """Outside the parts that Paddle's recompute pass repeats, which then draw the same values again."""
    ops = program.global_block().ops
    start = next((op for op in ops if op.has_attr("fwd_recompute_id")), None)
    keys = [op for op in ops if (step := steps.step_of(op)) and step.function == _KEY]
    for key in keys[: len(keys) if start else 0]:
        if ops.index(key) > ops.index(start):
            for op in (key.operand_source(0).get_defining_op(), key):
                op.move_before(start)
                if op.has_attr("fwd_recompute_id"):
                    op.erase_attr("fwd_recompute_id")


def _chances(like: Value) -> Value:
    own: Layout = values.distributed_layout(like)

    def make(piece: paddle.Tensor, key: paddle.Tensor) -> paddle.Tensor:
        layout = moves.sized(own, piece).reduced
        drawn = shards.create(layout, _SINGLE, devices.current(), formulas.Uniform(), int(key.item()) % 2**64)
        return tensors.local_of(drawn)

    step = Step("dropout", make)
    result = steps.append(step, like, own.reduced, own.mesh, dtype=_SINGLE, saved=_key(own.mesh))
    result.value.stop_gradient = result.token.stop_gradient = True
    return result.value


def _seeded(call: Call, pieces: Sequence[Value], key: Value, place: Sequence[int] = ()) -> Any:
    """The ranks of one `place` draw from one seed. A step before the op sets it, and one after undoes that."""
    seeding = contextlib.ExitStack()

    def start(x: paddle.Tensor, key: paddle.Tensor) -> paddle.Tensor:
        seeding.enter_context(
            draws.seeded(draws.mixed(int(key.item()), *place) if place else int(key.item()) % 2**64)
        )
        return x

    def stop(x: paddle.Tensor, _: paddle.Tensor) -> paddle.Tensor:
        seeding.close()
        return x

    def through(run: steps.Run, x: Value) -> Value:
        step = Step(call.name, run, lambda _, gradient, token: StepResult(gradient, token))
        return steps.append(step, x, tuple(x.shape), call.mesh, saved=key).value

    # Programs run in order, so for an op without operands a step on the key does as well.
    first = through(start, pieces[0] if pieces else key)
    found = call.stock([first, *pieces[1:]] if pieces else [])
    if values.is_value(found):
        return through(stop, found)
    return type(found)([through(stop, found[0]), *found[1:]])
