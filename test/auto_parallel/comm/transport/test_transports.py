"""Both transports against NumPy. test_devices.py runs this file again with the tensors on the fake device."""

import contextlib
import inspect
import itertools
import os
import random
import re
from unittest import mock

import fake_device
import numpy as np
import paddle.distributed as dist
import pytest
from cases import naming
from fake_device import strict_nccl
from numpy.testing import assert_array_equal
from paddle.base import core
from support import S, dense, local, mesh_from, mesh_of, read_placements

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.comm import store
from paddle_dtensor_ext.comm.transport import communicator, current_transport, gloo, groups, nccl
from paddle_dtensor_ext.runtime import convert, devices, memory
from paddle_dtensor_ext.testing import run_ranks

DTYPES = sorted(convert.DTYPE_CODES, key=str)
ORACLES = {
    "sum": np.sum,
    "avg": np.mean,
    "prod": np.prod,
    "max": np.max,
    "min": np.min,
    "any": np.any,
    "all": np.all,
}


@pytest.fixture
def over_nccl(on_each_rank):
    fake_device.path()  # Compiled here, once for all ranks.
    on_each_rank(lambda: strict_nccl.install(lambda device: True))


@pytest.fixture(params=["gloo", "nccl"])
def transport(request, on_each_rank, patch_on_ranks):
    is_nccl = request.param == "nccl"
    fake_device.path()
    on_each_rank(lambda: strict_nccl.install(lambda device: is_nccl))
    patch_on_ranks(gloo, "_CHUNK_BYTES", 128)
    patch_on_ranks(nccl, "_MIN_ROUND_BYTES", 128)


def maybe_strided(values, transposed):
    if not transposed or values.dtype != np.float32 or not values.size:
        return dense(values)
    return dense(values.T).as_strided(
        values.shape, [s // 4 for s in np.empty(values.shape[::-1], "f4").T.strides]
    )


def cases(count):
    """Ranks in any order, a shape, a dim, and its even, uneven or partly empty split."""
    draw = random.Random(count)
    for case in range(count):
        ranks = draw.choice([[0, 1, 2], [0, 1, 2], draw.sample(range(3), draw.randint(1, 3))])
        shape = [draw.choice([1, 2, 3, 5, 5, 7, 0][: 6 + (case % 5 == 0)]) for _ in range(draw.randint(1, 3))]
        dim, even = draw.randrange(len(shape)), draw.random() < 0.5
        sizes = [shape[dim] if even else draw.randint(0, 5) for _ in ranks]
        shape[dim] = sum(sizes)
        dtype = draw.choice([*DTYPES, *[np.dtype("float32")] * 6])
        choice = random.Random(draw.random())
        if dist.get_rank() in ranks:
            yield ranks, shape, dim, sizes, dtype, choice


def split(values, sizes, dim):
    return np.split(values, np.cumsum(sizes)[:-1], dim)


def same(tensor, expected):
    assert memory.is_contiguous(tensor) and devices.device_of(tensor) == devices.current()
    assert (memory.shape_of(tensor), memory.dtype_of(tensor)) == (expected.shape, expected.dtype)
    assert_array_equal(local(tensor).astype(complex), expected.astype(complex))


@pytest.mark.core
def test_reductions_equal_numpy_for_every_dtype_order_and_split(transport):
    def worker():
        for ranks, shape, dim, sizes, dtype, draw in cases(90):
            op = draw.choice(["sum", "sum", "avg", "prod"] if dtype.kind == "c" else ["sum", "sum", *ORACLES])
            low = 0 if dtype.kind in "bu" else -2
            addends = np.random.default_rng(0).integers(low, 3, (len(ranks), *shape)).astype(dtype)
            if dtype.kind == "c":
                addends *= 1 + 2j
            if len(ranks) == 1 and op in ("any", "all"):
                continue
            if dtype.kind == "c" and op == "avg":
                addends *= len(ranks)
            expected = ORACLES[op](addends.astype(complex if dtype.kind == "c" else float), 0)
            expected = (np.trunc(expected) if dtype.kind in "biu" else expected).astype(dtype)
            index, label = ranks.index(dist.get_rank()), (op, ranks, shape, dim, sizes, dtype)
            with naming(label):
                own = maybe_strided(addends[index], index == 1)
                same(current_transport().all_reduce(own, ranks, op), expected)
                piece = current_transport().reduce_scatter(own, ranks, op, dim, sizes)
                same(piece, split(expected, sizes, dim)[index])
                assert_array_equal(local(own), addends[index])

    run_ranks(worker, 3)


@pytest.mark.core
def test_gathers_and_all_to_alls_equal_numpy_for_every_dtype_order_and_split(transport):
    def worker():
        for ranks, shape, dim, sizes, dtype, draw in cases(60):
            values = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
            index, label = ranks.index(dist.get_rank()), (ranks, shape, dim, sizes, dtype)
            with naming(label):
                pieces = split(values, sizes, dim)
                own = maybe_strided(pieces[index], index == 1)
                assert current_transport().share_integers([sizes[index]], ranks) == [[size] for size in sizes]
                same(current_transport().all_gather(own, ranks, dim, sizes), values)

                # Along the gathered dim itself, each rank splits its piece in its own way.
                other = draw.randrange(len(shape))
                splits = [uneven(draw, piece.shape[other], len(ranks)) for piece in pieces]
                splits = splits if other == dim else [splits[0]] * len(ranks)
                arriving = [
                    split(piece, cut, other)[index] for piece, cut in zip(pieces, splits, strict=True)
                ]
                arriving_sizes = [piece.shape[dim] for piece in arriving]
                result = current_transport().all_to_all(own, ranks, other, splits[index], dim, arriving_sizes)
                with naming((other, splits)):
                    same(result, np.concatenate(arriving, dim))

    run_ranks(worker, 3)


def uneven(draw, length, count):
    edges = [
        draw.choice([length * part // count] * 3 + [draw.randint(0, length)]) for part in range(1, count)
    ]
    return [stop - start for start, stop in itertools.pairwise([0, *sorted(edges), length])]


def test_half_types_are_added_in_float32(transport):
    def worker():
        own = dense([[256] * 3, [1] * 3, [1] * 3][dist.get_rank()], dtypes.BFLOAT16)
        total = current_transport().all_reduce(own, [0, 1, 2], "sum")
        piece = current_transport().reduce_scatter(own, [0, 1, 2], "sum", 0, [1, 1, 1])
        return [local(result).astype("float32").tolist() for result in (total, piece)]

    assert run_ranks(worker, 3, device="cpu") == [[[258] * 3, [258]]] * 3


@pytest.mark.parametrize(
    ("one_machine", "interface", "over_gloo"), [(True, "", True), (False, "lo", True), (False, "", False)]
)
def test_sizes_go_through_the_store_where_gloo_might_not_connect(
    over_nccl, one_machine, interface, over_gloo
):
    def worker():
        rank = dist.get_rank()
        if not one_machine:
            groups._network = lambda: rank
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=interface):
            groups.gloo_connects((0, 1))
        return current_transport().share_integers([rank, 7], [1, 0]), bool(groups._groups)

    assert run_ranks(worker, device="cpu") == [([[1, 7], [0, 7]], over_gloo)] * 2


@pytest.mark.parametrize(
    ("before", "grid", "after", "native"),
    [
        ("P", [0, 1], "R", ["all_reduce"]),
        ("P", [0, 1], "S0", ["reduce_scatter"]),
        ("P", [0, 1], "S1", ["reduce_scatter"]),
        ("S0", [0, 1], "R", ["all_gather"]),
        ("S1", [0, 1], "R", ["all_gather"]),
        ("S0", [0, 1], "S1", ["all_to_all"]),
        ("R", [0, 1], "S0", []),
        ("S0", [1, 0], "S0", ["send"]),
    ],
)
@pytest.mark.usefixtures("over_nccl")
@pytest.mark.on_ranks(device="cpu")
def test_each_reshard_is_the_one_native_call_that_fits(before, grid, after, native):
    mesh, values = mesh_of(), np.ones((4, 4), "float32")
    dtx.full_tensor(dtx.shard_tensor(values, mesh, [S(0)]))
    strict_nccl.calls.clear()
    dtx.reshard(
        dtx.shard_tensor(values, mesh, read_placements(before)), mesh_from(grid), read_placements(after)
    )
    assert list(strict_nccl.calls.elements()) == native


LINE, GRID = [0, 1, 2, 3], [[0, 1], [2, 3]]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("grid", "before", "other", "after"),
    [
        (LINE, "S1", LINE, "S2"),
        (LINE, "S1", LINE, "R"),
        (LINE, "P", LINE, "S1"),
        (LINE, "Pavg", LINE, "R"),
        (LINE, "S1", [3, 2, 1], "S2"),
        (GRID, "S1 S2", GRID, "S2 S1"),
        (GRID, "P S1", GRID, "R S2"),
    ],
)
@pytest.mark.usefixtures("over_nccl")
@pytest.mark.on_ranks(4, device="cpu")
def test_a_reshard_over_nccl_holds_under_twice_the_larger_shard_beside_its_ends(
    grid, before, other, after, dtype
):
    nccl._MIN_ROUND_BYTES = 1024  # scaled down with the tensors
    source = dtx.shard_tensor(np.ones((8, 63, 128), dtype), mesh_from(grid), read_placements(before))
    with allocations() as peak:
        result = dtx.reshard(source, mesh_from(other), read_placements(after))
    shards = [np.dtype(dtype).itemsize * dtx.get_tensor(tensor).numel() for tensor in (source, result)]
    assert 0 <= peak() - shards[1] < 2 * max(shards)


@contextlib.contextmanager
def allocations():
    """Gives the peak of Paddle's host allocator above its level at the start, without the stand-in's buffers."""
    start = core.host_memory_stat_current_value("Allocated", 0)
    allocate, levels = memory.allocate, []

    def measured(*args):
        tensor = allocate(*args)
        levels.append(core.host_memory_stat_current_value("Allocated", 0))
        return tensor

    with mock.patch.object(memory, "allocate", measured):
        yield lambda: max(levels) - start


@pytest.mark.core
@pytest.mark.parametrize(
    "name", [name for name in vars(strict_nccl.StrictGroup) if name.endswith("_on_calc_stream")]
)
def test_the_stand_in_has_the_signatures_of_paddles_groups(name):
    bound, method = (
        getattr(core, "ProcessGroupNCCL", core.ProcessGroup),
        getattr(strict_nccl.StrictGroup, name),
    )
    ours = [parameter.rstrip("_") for parameter in inspect.signature(method).parameters]
    assert ours == re.findall(r"[( ](\w+): ", getattr(bound, name).__doc__)


@pytest.mark.core
@pytest.mark.skipif(not hasattr(core, "ProcessGroupNCCL"), reason="this Paddle has no NCCL")
def test_paddle_makes_an_nccl_group_from_our_store_and_id():
    def worker():
        group = communicator._create_group(store.connection(), dist.get_rank(), 2, 1 << 24)
        return group.name(), group.rank(), group.size()

    assert run_ranks(worker) == [("NCCL", 0, 2), ("NCCL", 1, 2)]


@pytest.mark.parametrize(
    ("mistake", "rule"),
    [
        (lambda group, rank: group.all_reduce(dense([], "float32"), "sum"), "no buffer is empty"),
        (lambda group, rank: group.all_reduce(dense([1], "int16"), "sum"), "NCCL has no int16"),
        (lambda group, rank: group.all_reduce(dense([1.0] * (rank + 1)), "sum"), "the same call"),
        (lambda group, rank: group.all_gather(dense([1.0] * 3), dense([1.0])), "one piece for each"),
        (lambda group, rank: group.swap([(1 - rank, dense([1.0]))], []), "a send meets a receive"),
    ],
)
def test_the_stand_in_refuses_what_nccl_would_get_wrong(over_nccl, mistake, rule):
    def worker():
        group = communicator.Communicator([0, 1])
        with pytest.raises(strict_nccl.BrokenRule, match=rule):
            mistake(group, dist.get_rank())

    run_ranks(worker, device="cpu")


@pytest.mark.parametrize(
    ("before", "after"), [("P", "R"), ("P", "S0"), ("S0", "R"), ("S1", "R"), ("S0", "S1")]
)
@pytest.mark.usefixtures("over_nccl")
@pytest.mark.on_ranks
def test_a_first_call_on_a_full_card_goes_through_the_host(before, after):
    values, mesh = np.arange(20, dtype="float32").reshape(4, 5), mesh_of()
    x = dtx.shard_tensor(values, mesh, read_placements(before))
    fake_device.free_bytes().value = (8 << 30, 1 << 20)[dist.get_rank()]
    with pytest.warns(UserWarning, match="free on rank 1.*through the host"):
        assert_array_equal(local(dtx.full_tensor(dtx.reshard(x, mesh, read_placements(after)))), values)
    assert not strict_nccl.calls


@pytest.mark.usefixtures("over_nccl")
@pytest.mark.filterwarnings("ignore:NCCL needs memory")
def test_a_save_needs_no_room_on_the_card_and_nccl_takes_over_once_there_is_some(tmp_path):
    def worker():
        values, free = np.arange(20, dtype="float32").reshape(4, 5), fake_device.free_bytes()
        x = dtx.shard_tensor(values, mesh_of(), read_placements("P"))
        free.value = 1 << 20
        dtx.checkpoint.save({"x": x}, tmp_path / "saved")
        loaded = dtx.shard_tensor(0 * values, mesh_of(), read_placements("R"))
        dtx.checkpoint.load({"x": loaded}, tmp_path / "saved")
        assert_array_equal(local(loaded), values)
        assert not strict_nccl.calls
        # Paddle's cache held the memory. Once NCCL has its buffers, a full card is no matter.
        with mock.patch.object(communicator, "release_cache", lambda: setattr(free, "value", 1 << 30)):
            dtx.full_tensor(x)
        free.value, made = 0, strict_nccl.calls["all_reduce"]
        assert_array_equal(local(dtx.full_tensor(x)), values)
        assert made and strict_nccl.calls["all_reduce"] == made + 1

    run_ranks(worker)
