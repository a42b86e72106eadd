import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_array_equal
from support import P, R, S, dense, local, mesh_of, placements_of, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import dtypes
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.runtime import convert, memory, version
from paddle_dtensor_ext.testing import run_ranks

DTYPES = sorted(set(convert.DTYPE_CODES) - {np.dtype("uint16")}, key=str)
MAKERS = ["shard_tensor", "dtensor_from_local"]
TEN_OVER_FOUR = version.SPLIT_RULE.sizes(10, [4])
needs_nested_shards = pytest.mark.skipif(
    not version.HAS_NESTED_SHARDS, reason="this Paddle cannot split one dim over two mesh axes"
)


@pytest.mark.core
def test_uneven_pieces_get_one_global_shape():
    def worker():
        rank = dist.get_rank()
        tensor = dtx.dtensor_from_local(paddle.full([TEN_OVER_FOUR[rank], 2], float(rank)), mesh_of(), [S(0)])
        return list(tensor.shape), whole(tensor)[:, 0].tolist()

    assert run_ranks(worker, 4) == [([10, 2], np.repeat(range(4), TEN_OVER_FOUR).tolist())] * 4


def test_faulty_pieces_are_refused_on_every_rank():
    def worker():
        rank, mesh = dist.get_rank(), mesh_of()
        expected = r"\[4, 4, 4, 2\]" if version.NUMBERS >= (3, 0, 0) else r"\[4, 4, 3, 3\]"
        with pytest.raises(dtx.DTensorError, match=rf"dtensor_from_local: .*\[2, 3, 4, 5\].*{expected}"):
            dtx.dtensor_from_local(paddle.ones([2, 2 + rank]), mesh, [S(1)])
        with pytest.raises(ValueError, match="float32 on rank 0, but float64 on rank 2"):
            dtx.dtensor_from_local(paddle.ones([2], "float64" if rank == 2 else "float32"), mesh, [S(0)])
        with pytest.raises(dtx.DTensorError, match=r"rank 3 has shape \[2, 5\]"):
            dtx.dtensor_from_local(paddle.ones([2, 5 if rank == 3 else 4]), mesh, [S(0)])
        with pytest.raises(dtx.DTensorError, match="same number of dims"):
            dtx.dtensor_from_local(paddle.ones([2] * (1 + rank % 2)), mesh, [S(0)])
        with pytest.raises(dtx.DTensorError, match="placements differ"):
            dtx.dtensor_from_local(paddle.ones([2, 2]), mesh, [S(rank % 2)])
        with pytest.raises(dtx.DTensorError, match=r"got a list.*on rank 1"):
            dtx.dtensor_from_local([1.0] if rank == 1 else paddle.ones([1]), mesh, [S(0)])
        with pytest.raises(dtx.DTensorError, match="one placement per mesh axis"):
            dtx.dtensor_from_local(paddle.ones([2, 2]), mesh, [S(0), R()])
        with pytest.raises(dtx.DTensorError, match="differs between rank 0 and rank 3"):
            dtx.dtensor_from_local(paddle.full([2], float(rank == 3)), mesh, [R()], check=True)
        return list(dtx.dtensor_from_local(paddle.ones([2]), mesh, [S(0)], check=True).shape)

    assert run_ranks(worker, 4) == [[8]] * 4


def test_a_declared_shape_is_checked_without_communicating(patch_on_ranks):
    patch_on_ranks(control, "_exchange", None)

    def worker():
        piece = paddle.ones([3 - dist.get_rank(), 2])
        with pytest.raises(dtx.DTensorError, match=r"its part of shape \[8, 2\].*of shape \[4, 2\]"):
            dtx.dtensor_from_local(piece, mesh_of(), [S(0)], shape=[8, 2])
        return list(dtx.dtensor_from_local(piece, mesh_of(), [S(0)], shape=[5, 2]).shape)

    assert run_ranks(worker) == [[5, 2]] * 2


@pytest.mark.core
def test_wrapping_and_unwrapping_share_memory():
    piece = paddle.ones([2, 3])
    tensor = dtx.dtensor_from_local(piece, mesh_of(2), [S(0)])
    assert list(tensor.shape) == [4, 3]
    assert dtx.dtensor_to_local(tensor).data_ptr() == piece.data_ptr() == tensor._local_value().data_ptr()


@pytest.mark.core
def test_one_leaf_serves_two_training_steps():
    def worker():
        leaf = dense([1, 2], "float32", grad=True)
        for _ in range(2):
            tensor = dtx.dtensor_from_local(leaf, mesh_of(), [S(0)])
            (tensor * tensor).sum().backward()
        return leaf.is_leaf, leaf.is_dist(), leaf.grad.tolist()

    assert run_ranks(worker) == [(True, False, [4, 8])] * 2


@pytest.mark.parametrize("maker", MAKERS)
def test_shard_dims_count_from_the_end_and_must_exist(maker):
    mesh, matrix = mesh_of(2), np.arange(8).reshape(2, 4)
    make = getattr(dtx, maker)
    assert placements_of(make(dense(matrix), mesh, [S(-1)])) == "[Shard(1)]"
    with pytest.raises(dtx.DTensorError, match=r"Shard\(5\).*2-d tensor"):
        make(dense(matrix), mesh, [S(5)])
    with pytest.raises(dtx.DTensorError, match="0-d tensor"):
        make(dense(1.0), mesh, [S(0)])


def test_a_negative_dim_gives_the_shard_of_that_dim():
    mesh, matrix = mesh_of(2), np.arange(8).reshape(2, 4)
    assert_array_equal(local(dtx.shard_tensor(matrix, mesh, [S(-1)])), matrix[:, :2])


@pytest.mark.core
def test_strided_input_is_read_by_value():
    def worker():
        transposed = paddle.arange(6).reshape([3, 2]).t()
        wrapped = dtx.dtensor_from_local(transposed, mesh_of(), [S(0)])
        by_stock = dist.reshard(wrapped, mesh_of(), [R()])
        return local(dtx.shard_tensor(transposed, mesh_of(), [S(0)])).tolist(), local(by_stock).tolist()

    rows = [[0, 2, 4], [1, 3, 5]]
    assert run_ranks(worker) == [([rows[0]], rows * 2), ([rows[1]], rows * 2)]


@pytest.mark.core
def test_the_last_shard_may_be_empty():
    def worker():
        tensor = sharded(range(5), mesh_of(), S(0))
        rebuilt = dtx.dtensor_from_local(dtx.dtensor_to_local(tensor), mesh_of(), [S(0)])
        return len(local(tensor)), whole(rebuilt).tolist()

    sizes = [2, 2, 1, 0] if version.NUMBERS >= (3, 0, 0) else [2, 1, 1, 1]
    assert run_ranks(worker, 4) == [(size, [0, 1, 2, 3, 4]) for size in sizes]


@needs_nested_shards
def test_nested_shards_split_as_paddle_splits_them():
    def worker():
        mesh, values = mesh_of(2, 2), np.arange(8, dtype="float32")
        swapped = [S(0, shard_order=1), S(0, shard_order=0)]
        assert_array_equal(
            local(dtx.shard_tensor(values, mesh, swapped)), local(dist.shard_tensor(values, mesh, swapped))
        )
        tensor = sharded(range(5), mesh, S(0), S(0))
        assert tensor.placements == [S(0), S(0)]
        return local(tensor).tolist()

    assert run_ranks(worker, 4) == [[0, 1], [2], [3], [4]]


@pytest.mark.core
@pytest.mark.parametrize("as_tensor", [False, True], ids=["array", "tensor"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.on_ranks
def test_every_dtype_shards_and_gathers(dtype, as_tensor):
    values = (np.arange(10).reshape(5, 2) % 3).astype(dtype)
    gathered = whole(dtx.shard_tensor(dense(values) if as_tensor else values, mesh_of(), [S(0)]))
    assert gathered.dtype == dtype
    assert gathered.tobytes() == values.tobytes()


@pytest.mark.core
def test_a_scalar_shards_and_gathers():
    assert run_ranks(lambda: whole(dtx.shard_tensor(np.float32(3), mesh_of(), [R()])).shape) == [()] * 2


@pytest.mark.parametrize(
    "data", [[1.5, 2], [1, 2], [True], np.ones(2), np.array([16320], "uint16"), 2.5, [1j]], ids=repr
)
def test_data_is_typed_as_paddle_types_it(data):
    assert dtx.shard_tensor(data, mesh_of(1), [R()]).dtype == paddle.to_tensor(data).dtype


def test_data_may_be_cast_to_bfloat16_or_be_big_endian():
    mesh = mesh_of(1)
    assert local(dtx.shard_tensor([1.5], mesh, [R()], dtype="bfloat16")).dtype == dtypes.BFLOAT16
    assert local(dtx.shard_tensor(np.array([1.5], ">f4"), mesh, [R()])).tolist() == [1.5]


@pytest.mark.parametrize("op", ["sum", "avg", "max", "min", "prod"])
def test_a_partial_made_from_a_value_has_that_value(op):
    def worker():
        tensor = sharded([-3, 3], mesh_of(), P(op))
        return placements_of(tensor), whole(tensor).tolist()

    assert run_ranks(worker) == [(f"[Partial({op})]", [-3, 3])] * 2


def test_stop_gradient_is_as_asked():
    mesh = mesh_of(2)
    assert not dtx.shard_tensor(paddle.ones([2]), mesh, [S(0)], stop_gradient=False).stop_gradient
    assert dtx.shard_tensor(dense([1.0], grad=True), mesh, [R()], stop_gradient=True).stop_gradient
    assert dtx.shard_tensor(paddle.ones([2]), mesh, [S(0)]).stop_gradient


def test_shard_tensor_copies():
    values = paddle.ones([2])
    tensor = dtx.shard_tensor(values, mesh_of(2), [R()])
    values.zero_()
    assert local(tensor).tolist() == [1, 1]


@pytest.mark.core
def test_a_sharded_parameter_stays_a_parameter_with_a_dist_name():
    settings = paddle.ParamAttr(name="linear_1.weight", learning_rate=0.5, need_clip=False)
    weight = paddle.nn.Linear(4, 2, weight_attr=settings).weight
    shard = dtx.shard_tensor(weight, mesh_of(2), [S(0)])
    assert type(shard) is type(weight)
    assert (shard.name, shard.trainable, shard.is_leaf) == ("linear_1.weight.dist", True, True)
    assert (shard.optimize_attr["learning_rate"], shard.need_clip) == (0.5, False)
    assert_array_equal(local(shard), weight.numpy()[:2])


def test_a_distributed_parameter_is_resharded_and_keeps_one_suffix():
    def worker():
        paddle.seed(0)
        weight = paddle.nn.Linear(4, 2).weight
        again = dtx.shard_tensor(dtx.shard_tensor(weight, mesh_of(), [S(0)]), mesh_of(), [S(1)])
        assert type(again) is type(weight)
        assert_array_equal(whole(again), weight.numpy())
        return again.name.count(".dist"), again.name.endswith(".dist"), placements_of(again)

    assert run_ranks(worker) == [(1, True, "[Shard(1)]")] * 2


def test_a_rank_outside_the_mesh_gets_no_data_and_waits_for_nobody():
    def worker():
        mesh = mesh_of(ranks=[0, 1])
        piece = dtx.dtensor_from_local(paddle.ones([2]), mesh, [S(0)])
        tensor = sharded(range(4), mesh, S(0))
        dtx.set_value(tensor, np.ones(4, "float32"))
        results = [piece, tensor, dtx.reshard(tensor, mesh, [R()]), dtx.full_tensor(tensor)]
        results += [dtx.dtensor_to_local(tensor), dtx.reshard(piece, mesh, [R()]), dtx.full_tensor(piece)]
        return {memory.has_data(result) for result in results}, list(tensor.shape)

    assert run_ranks(worker, 3) == [({True}, [4]), ({True}, [4]), ({False}, [4])]


def test_a_single_process_refuses_to_invent_its_peers_data():
    tensor = sharded(range(4), mesh_of(2), S(0))
    with pytest.raises(dtx.DTensorError, match=r"full_tensor: .*rank 1.*only 1 process"):
        dtx.full_tensor(tensor)


@pytest.mark.skipif(version.NUMBERS < (3, 0, 0), reason="this Paddle has no dtensor_from_local")
def test_a_tensor_that_stock_mislabelled_is_refused():
    def worker():
        tensor = paddle.Tensor(paddle.ones([3]), dims=[4], process_mesh=mesh_of(), placements=[S(0)])
        with pytest.raises(dtx.DTensorError, match="mislabelled"):
            dtx.dtensor_to_local(tensor)

    run_ranks(worker)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda mesh: dtx.shard_tensor([1], [0, 1], [R()]), "ProcessMesh"),
        (lambda mesh: dtx.shard_tensor([1], mesh, S(0)), "list with one per mesh axis"),
        (lambda mesh: dtx.shard_tensor([1], mesh, ["x"]), "not a placement"),
        (lambda mesh: dtx.shard_tensor([[1], [1, 2]], mesh, [R()]), "rectangular"),
        (lambda mesh: dtx.shard_tensor(None, mesh, [R()]), "NoneType"),
        (lambda mesh: dtx.shard_tensor([1], mesh, [R()], dtype="int3"), "int3"),
        (lambda mesh: dtx.shard_tensor([1], mesh, [R()], place="moon"), "moon"),
        (lambda mesh: dtx.shard_tensor(np.ones([1] * 10), mesh, [R()]), "at most 9 dims"),
        (lambda mesh: dtx.shard_tensor([1], mesh_of(2, 2), [P(), P("max")]), "depends on their order"),
        (lambda mesh: dtx.dtensor_from_local(sharded([1], mesh, R()), mesh, [R()]), "Use reshard"),
        (lambda mesh: dtx.dtensor_from_local(paddle.ones([1]), mesh, [R()], shape=[-1]), "negative"),
        (lambda mesh: dtx.dtensor_to_local(paddle.ones([1])), "expected a DistTensor"),
        (lambda mesh: dtx.dtensor_to_local(sharded([1], mesh, R()), mesh_of(3)), "reshard first"),
        (lambda mesh: dtx.dtensor_to_local(sharded([1, 2], mesh, S(0), grad=True), mesh, [R()]), "Keep each"),
        (lambda mesh: dtx.reshard(np.ones(2), mesh, [R()]), "got a ndarray"),
        (lambda mesh: dtx.get_tensor(paddle.ones([1])), "expected a DistTensor"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(dtx.DTensorError, match=message):
        call(mesh_of(2))


@pytest.mark.on_ranks(2)
def test_a_malformed_shape_on_one_rank_raises_on_all():
    with pytest.raises(dtx.DTensorError, match="4.5"):
        dtx.dtensor_from_local(
            paddle.ones([2]), mesh_of(), [S(0)], shape=[[4, 4.5][dist.get_rank()]], check=True
        )
