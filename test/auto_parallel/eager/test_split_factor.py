"""Making, moving and mapping tensors that are placed `Shard(dim, split_factor=k)`."""

import itertools
import math
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from cases import naming
from fused import Block, block_plan, dealt, needs_split_factor
from numpy.testing import assert_allclose, assert_array_equal
from programs import batches, building, fed, needs_pir, to_static
from support import MIB, S, dense, local, mesh_of, peak_memory, read_placements, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import memory, world

pytestmark = needs_split_factor

# Even; uneven; with empty chunks; beside another split; and with another axis on the same dim, inside or outside.
LAYOUTS = [
    ((4,), "S1/3", (5, 24)),
    ((4,), "S0/2", (15, 3)),
    ((4,), "S1/3", (2, 5)),
    ((2, 2), "S0 S1/2", (5, 10)),
    ((2, 2), "S0/3 R", (12, 2)),
    ((2, 2), "S1/3 S1", (2, 24)),
    ((2, 2), "S1 S1/2", (2, 15)),
]


def table(shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape)


def own(array, words, mesh_shape):
    return dealt(array, words, mesh_shape, np.unravel_index(world.rank(), mesh_shape))


@pytest.mark.parametrize(("mesh_shape", "words", "shape"), [case for case in LAYOUTS if case[2] != (2, 5)])
@pytest.mark.on_ranks(4)
def test_a_rank_gets_the_elements_that_paddle_gives_it(mesh_shape, words, shape):
    """Paddle itself raises where a chunk would start past the end."""
    mesh, placements, array = mesh_of(*mesh_shape), read_placements(words), table(shape)
    dtx.uninstall()
    stock = dist.shard_tensor(paddle.to_tensor(array), mesh, placements)
    assert_array_equal(stock._local_value().numpy(), own(array, words, mesh_shape))
    assert_array_equal(local(dtx.shard_tensor(array, mesh, placements)), own(array, words, mesh_shape))
    assert_array_equal(whole(stock), array)


@pytest.mark.parametrize(("mesh_shape", "words", "shape"), LAYOUTS)
@pytest.mark.on_ranks(4)
def test_every_way_of_making_one_gives_each_rank_its_chunks(mesh_shape, words, shape):
    mesh, placements, array = mesh_of(*mesh_shape), read_placements(words), table(shape)
    expected = own(array, words, mesh_shape)
    made = {
        "array": dtx.shard_tensor(array, mesh, placements),
        "tensor": dtx.shard_tensor(dense(array), mesh, placements),
        "function": dtx.dtensor_from_fn(lambda: dense(array), mesh, placements),
        "callback": dtx.dtensor_from_callback(lambda index: array[index], shape, mesh, placements),
        "pieces": dtx.dtensor_from_local(dense(expected), mesh, placements),
    }
    for name, value in {"set": array, "reshard": dtx.shard_tensor(array, mesh, [S(1)])}.items():
        made[name] = dtx.dtensor_from_fn(paddle.zeros, mesh, placements, shape)
        made[name].set_value(value)
    for name, tensor in made.items():
        with naming(name):
            assert list(tensor.shape) == list(shape) and tensor.placements == placements
            assert_array_equal(local(dtx.dtensor_to_local(tensor)), expected)
            assert_array_equal(whole(tensor), array)

    draws = []
    for each in (placements, []):
        paddle.seed(5)
        draws.append(dtx.dtensor_from_fn(paddle.randn, mesh, each, shape))
    assert_array_equal(local(draws[0]), own(local(draws[1]), words, mesh_shape))


@pytest.mark.on_ranks(4)
def test_reshard_goes_between_any_two_layouts_with_its_gradient():
    array, weights = table((6, 14)), np.cos(table((6, 14)))
    ends = [
        ((2, 2), words)
        for words in ("R R", "S1 R", "S0 S1/2", "R S1/2", "S1/2 R", "S1/3 S1", "P S0/3", "P P")
    ]
    ends += [((4,), "S1/2"), ((4,), "P"), ((3,), "S1/2")]
    for (before, source), (after, target) in itertools.product(ends, ends):
        with naming(f"{source} on {before} to {target} on {after}"):
            x = dtx.shard_tensor(array, mesh_of(*before), read_placements(source), stop_gradient=False)
            y = dtx.reshard(x, mesh_of(*after), read_placements(target))
            if world.rank() < np.prod(after) and "P" not in target:
                assert_array_equal(local(y), own(array, target, after))
            (y * dense(weights)).sum().backward()
            if world.rank() < np.prod(after):
                assert_array_equal(whole(y.detach()), array)
            if world.rank() < np.prod(before):
                assert_allclose(whole(x.grad), weights, 1e-6)


@pytest.mark.on_ranks(2)
def test_paddles_reshard_moves_the_chunks_without_install():
    for source, target in itertools.permutations(["S1/3", "S1/2", "S1", "S0", "R"], 2):
        x = dtx.shard_tensor(table((4, 12)), mesh_of(), read_placements(source))
        found = dist.reshard(x, mesh_of(), read_placements(target))
        assert_array_equal(local(found), own(table((4, 12)), target, (2,)), f"{source} to {target}")


@pytest.mark.on_ranks(4)
def test_a_lazy_model_gets_the_values_that_it_gets_unsplit():
    def made(mesh):
        paddle.seed(1)
        with paddle.LazyGuard():
            model = paddle.nn.Sequential(
                ("block", Block()), ("words", paddle.nn.Embedding(16, 3, padding_idx=10))
            )
        plan = {f"block.{name}": each for name, each in block_plan().items()}
        plan["words.weight"] = read_placements("S0/2")
        return dtx.materialize(dtx.shard_parameters(model, mesh, plan) if mesh else model).state_dict()

    dtx.install()  # before Paddle 3.3, a lazy Embedding takes a padding row only then
    found, expected = made(mesh_of()), made(None)
    assert (
        list(local(found["block.qkv.weight"]).shape) == [16, 12]
        and not local(expected["words.weight"])[10].any()
    )
    for key, tensor in expected.items():
        assert_array_equal(whole(found[key]), local(tensor), key)


@pytest.mark.on_ranks(4)
def test_no_rank_holds_the_whole_on_the_way():
    mesh, placements = mesh_of(), read_placements("S1/3")
    dtx.reshard(dtx.dtensor_from_fn(paddle.randn, mesh, placements, [8, 24]), mesh, [S(1)])
    for _ in range(8):  # malloc maps the first large blocks apart, and takes later ones from its heap
        with peak_memory() as making:
            x = dtx.dtensor_from_fn(paddle.randn, mesh, placements, [4096, 6144])
        with peak_memory() as moving:
            dtx.reshard(x, mesh, [S(1)])
        assert making.bytes < (24 + 12) * MIB and moving.bytes < 2.5 * 24 * MIB


@pytest.mark.on_ranks(2)
def test_all_chunks_are_filled_through_one_buffer():
    with mock.patch.object(memory, "allocate", wraps=memory.allocate) as allocate:
        dtx.dtensor_from_fn(paddle.randn, mesh_of(), read_placements("S1/3"), [2048, 6144])
    sizes = [4 * math.prod(call.args[0]) for call in allocate.call_args_list]
    assert [size for size in sizes if size > MIB] == [24 * MIB, memory.STAGING_BYTES]


@pytest.mark.on_ranks(2)
def test_a_mapped_function_gets_the_joined_chunks():
    mesh, array, fused = mesh_of(), np.cos(table((3, 12))), read_placements("S1/2")

    def gated(piece):
        gate, up = piece.chunk(2, 1)
        return gate * up, piece * 2

    x, reference = dtx.shard_tensor(array, mesh, [S(0)], stop_gradient=False), dense(array, grad=True)
    mapped = dtx.local_map(gated, [[S(1)], fused], [fused], mesh, reshard_inputs=True)
    for found, expected in zip(mapped(x), gated(reference), strict=True):
        assert_allclose(whole(found), local(expected), 1e-6)
    for results in (mapped(x), gated(reference)):
        sum(result.square().sum() for result in results).backward()
    assert_allclose(whole(x.grad), local(reference.grad), 1e-5)
    with pytest.raises(
        dtx.DTensorError, match=r"is placed \[Shard\(1, split_factor=2\)\], but in_placements"
    ):
        dtx.local_map(gated, [[S(1)], fused], [[S(1)]], mesh)(dtx.shard_tensor(array, mesh, fused))


@needs_pir
@pytest.mark.on_ranks(2)
def test_static_mode_refuses_it_with_a_remedy():
    mesh, fused = mesh_of(), read_placements("S1/2")
    refused = pytest.raises(dtx.DTensorError, match="static passes ignore a split_factor. Use dygraph mode")
    with building(), refused:
        fed("x", table((4, 8)), mesh, fused)
    dtx.install()
    with building(), refused:
        dist.shard_tensor(fed("x", table((4, 8))), mesh, fused)
    with building(), refused:
        dist.reshard(fed("x", table((4, 8)), mesh), mesh, fused)
    model = dtx.shard_parameters(paddle.nn.Linear(4, 4), mesh, {"weight": fused})
    with refused:
        to_static(model, batches(1, mesh), paddle.nn.MSELoss(), paddle.optimizer.SGD(0.1, model.parameters()))
    # A feed is resharded to the program's layout.
    with building() as program:
        doubled = fed("x", table((4, 8)), mesh, [S(1)]) * 2
    (result,) = dtx.static.run(program, {"x": dtx.shard_tensor(table((4, 8)), mesh, fused)}, [doubled])
    assert_array_equal(whole(result), 2 * table((4, 8)))


def test_bad_factors_are_refused():
    with pytest.raises(dtx.DTensorError, match="split_factor is 0. Pass how many parts"):
        dtx.shard_tensor(table((8,)), mesh_of(2), [S(0, split_factor=0)])
    with pytest.raises(dtx.DTensorError, match="several mesh axes"):
        dtx.shard_tensor(table((8, 8)), mesh_of(2, 2), read_placements("S0/2 S1/2"))


def test_visualize_names_the_chunks(capsys):
    dtx.visualize([4, 12], mesh_of(2), read_placements("S1/3"))
    assert "[0:4, 2:4+6:8+10:12]" in capsys.readouterr().out
