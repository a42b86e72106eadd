"""Everything passes the gate, which is on from the first call and leaves dense tensors alone."""

import copy
import types

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from conformance import SCOPE, distribute, value_of
from numpy.testing import assert_allclose
from paddle import nn
from paddle.base import core
from support import P, R, S, dense, local, mesh_of, placements_of, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import native, version, world
from paddle_dtensor_ext.testing import run_ranks

pytestmark = pytest.mark.core
VALUES = np.random.default_rng(0).normal(size=(5, 6)).astype("float32")
# The compiled methods and functions that compute nothing from a tensor's values. Any other must be gated.
HANDLE_NO_VALUES = """
get_core_ops_args_info get_core_ops_args_type_info get_core_ops_returns_info _add_backward_final_hook _add_docstr
_for_test_check_cuda_error _get_custom_operator_inplace_map _is_run_in_backward _start_capture_backward_viz_subgraph
_start_capture_backward_vlog_subgraph _stop_capture_backward_viz_subgraph _stop_capture_backward_vlog_subgraph
get_all_grads get_grads_lists get_grads_types read_next_tensor_list register_saved_tensors_hooks
reset_saved_tensors_hooks run_backward run_partial_grad set_master_grads __new__ _apply_backward_hook
_bump_inplace_version _clear _clear_dataptr _clear_to_zero_allocation _copy_gradient_from
_get_tensor_from_selected_rows _grad_ivar _grad_name _grad_value _holder_size _inplace_assign _inplace_version
_is_dense_tensor_hold_allocation _is_initialized _is_shared_buffer_with _is_shared_underline_tensor_with _local_value
_new_shared_tensor _offset _register_backward_hook _remove_grad_hook _reset_grad_inplace_version _set_grad_type
_set_impl _share_buffer_to _share_memory _share_underline_tensor_to _tensor_use_gpudnn _to_dist_
_unsafe_share_buffer_to _unset_fake_empty _zero_grads clear_gradient cols contiguous crows data_ptr dense_dim detach
detach_ element_size get_map_tensor get_selected_rows indices is_coalesced is_contiguous is_dense is_dist
is_same_shape is_selected_rows is_sparse is_sparse_coo is_sparse_csr nnz reconstruct_from_ retain_grads rows
set_string_list set_tensor set_vocab sparse_dim _tensor_uva async_read async_write to_uva_tensor
"""


def compiled_in(owner):
    kinds = types.BuiltinFunctionType, types.MethodDescriptorType
    return {name: value for name, value in vars(owner).items() if isinstance(value, kinds)}


@pytest.mark.on_ranks(1)
def test_every_entry_point_of_paddle_is_behind_the_gate():
    sharded([1], mesh_of(), R())
    owners = (
        paddle._C_ops,
        paddle._legacy_C_ops,
        core.eager.ops,
        core.pir.ops,
        core.eager,
        paddle,
        F,
        paddle.Tensor,
    )
    found = [(name, op) for owner in owners for name, op in compiled_in(owner).items()]
    assert len(found) > 2000
    assert (
        sorted({name for name, op in found if not native.load().is_gated(op)} - {*HANDLE_NO_VALUES.split()})
        == []
    )


@pytest.mark.on_ranks(1)
def test_the_gate_opens_at_the_first_call_and_stays_shut_after_uninstall():
    is_gated = native.load().is_gated
    assert not is_gated(paddle._C_ops.tanh)
    sharded([1], mesh_of(), R())
    assert is_gated(paddle._C_ops.tanh)
    dtx.uninstall()
    sharded([1], mesh_of(), R())
    assert not is_gated(paddle._C_ops.tanh)
    dtx.install()
    assert is_gated(paddle._C_ops.tanh)


@pytest.mark.on_ranks
def test_a_dense_operand_stays_dense_and_gets_a_dense_gradient():
    scale = dense(VALUES[0], grad=True)
    (sharded(VALUES, mesh_of(), S(0)) * scale.tanh()).sum().backward()
    assert not scale.is_dist() and not scale.grad.is_dist()
    assert_allclose(local(scale.grad), VALUES.sum(0) / np.cosh(VALUES[0]) ** 2, 1e-5)


@pytest.mark.on_ranks
def test_means_softmaxes_transposes_and_copies_of_uneven_shards():
    assert sharded(range(7), mesh_of(), S(0)).mean().item() == 3
    x = sharded(VALUES, mesh_of(), S(0))
    assert_allclose(whole(F.softmax(x)), np.exp(VALUES) / np.exp(VALUES).sum(1, keepdims=True), 1e-5)
    assert whole(x.transpose([1, 0])).tolist() == VALUES.T.tolist()
    assert whole(copy.deepcopy(x)).tolist() == VALUES.tolist()


@pytest.mark.on_ranks
def test_a_replicated_gradient_and_a_split_batchs_add_up():
    weight = sharded(np.ones((6, 1)), mesh_of(), R(), grad=True)
    weight.sum().backward()
    (sharded(VALUES, mesh_of(), S(0)) @ weight).sum().backward()
    assert_allclose(whole(weight.grad)[:, 0], 1 + VALUES.sum(0), 1e-5)


@pytest.mark.on_ranks
def test_clip_grad_norm_over_split_gradients():
    weights = [sharded(VALUES, mesh_of(), placement, grad=True) for placement in (S(0), S(1), R())]
    sum((w * w).sum() for w in weights).backward()
    norm = np.sqrt(3 * np.square(2 * VALUES).sum())
    assert nn.utils.clip_grad_norm_(weights, 1.0).item() == pytest.approx(norm, 1e-5)
    for weight in weights:
        assert_allclose(whole(weight.grad), 2 * VALUES / norm, 1e-4)


@pytest.mark.on_ranks
def test_a_grouped_convolution_of_a_split_batch_sums_its_filters_gradient():
    x = sharded(np.arange(1, 5).reshape(2, 2, 1, 1), mesh_of(), S(0))
    filters = sharded(np.ones((2, 1, 1, 1)), mesh_of(), R(), grad=True)
    F.conv2d(x, filters, groups=2).sum().backward()
    assert whole(filters.grad).ravel().tolist() == [4, 6]


@pytest.mark.parametrize("placed", ["S0", "S1", "R", "P"])
@pytest.mark.on_ranks
def test_writes_at_an_index_and_through_a_view(placed):
    x = distribute(np.array([[1, 2], [3, 4]], "float32"), mesh_of(), placed)
    x[paddle.to_tensor([0])] = paddle.to_tensor([[9.0, 9.0]])
    assert whole(x).tolist() == [[9, 9], [3, 4]]
    x[[0]] = 2.0
    assert whole(x).tolist() == [[2, 2], [3, 4]]
    x[0].add_(paddle.ones([2]))
    assert whole(x).tolist() == [[3, 3], [3, 4]]
    assert x.placements == read_placements(placed)


@pytest.mark.on_ranks
def test_a_view_follows_its_base():
    x = sharded(VALUES, mesh_of(), S(0))
    columns, transposed, row = x[:, 1:3], x.T, x[4]
    x.scale_(2.0)
    assert whole(columns).tolist() == (2 * VALUES[:, 1:3]).tolist()
    assert whole(transposed).tolist() == (2 * VALUES.T).tolist()
    assert whole(row + 0).tolist() == (2 * VALUES[4]).tolist()


PROGRAMS = [
    "v = x[:, 1]; v.unsqueeze_(0); v.zero_(); y = x",
    "v = x[:, 1]; x.unsqueeze_(0); x.scale_(2.0); y = v",
    "v = x[1:]; v.reshape_([-1]); x.scale_(2.0); y = v",
    "q, k = x[:, :3], x[:, 3:]; q.scale_(0.5); y = q @ k.T",
    "first = x[0]; x[3] = 0; x[0] = 1; y = first.numpy()",
    "v = x[1:][1:]; x.scale_(2.0); v.scale_(3.0); y = x",
    "[row.scale_(2.0) for row in x.unbind(0)]; y = x",
    "x.stop_gradient = False; h = x * 2; h.cumsum(0), h.cumsum(1); h.data = -h.data; y = h.cumsum(0) + h.cumsum(1)",
    "x.stop_gradient = False; paddle.assign(x.detach() * 2, x); y = x",
    "x.data = paddle.ones([5, 6]); y = x * 2",
    "y = F.dropout(x / 0, 1.0) + F.dropout(x, paddle.to_tensor([0.0]))",
]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.on_ranks(4)
def test_programs_that_change_tensors_equal_dense(dim, program):
    ours, theirs = SCOPE | {"x": sharded(VALUES, mesh_of(), S(dim))}, SCOPE | {"x": dense(VALUES)}
    exec(program, ours), exec(program, theirs)
    assert_allclose(value_of(ours["y"]), value_of(theirs["y"]), 1e-5, 1e-6)
    assert "unsqueeze_" in program or ours["x"].placements == [S(dim)]


@pytest.mark.on_ranks(timeout=30)
def test_one_rank_alone_can_read_the_loss_of_a_batch_of_one_row():
    loss = F.cross_entropy(sharded(VALUES[:1], mesh_of(), S(0)), dense([1]), reduction="none")
    if world.rank() == 0:
        assert loss.item() == pytest.approx(F.cross_entropy(dense(VALUES[:1]), dense([1])).item())


@pytest.mark.on_ranks
def test_increment_adds_to_the_sum_of_a_partial():
    addends = dtx.dtensor_from_local(dense([[8.0], [12.0]][world.rank()], "float32"), mesh_of(), [P()])
    assert whole(paddle.increment(addends, 5)).tolist() == [25]


@pytest.mark.on_ranks
def test_results_whose_shape_depends_on_the_values_or_the_operator():
    assert paddle.unique(sharded([1, 1, 2, 3], mesh_of(), S(0))).shape == [3]
    matrix = [[2, 0], [1, 3]]
    assert_allclose(whole(paddle.linalg.slogdet(sharded(matrix, mesh_of(), S(0)))), [1, np.log(6)], 1e-6)


@pytest.mark.on_ranks
def test_batch_norm_with_split_channels_moves_its_running_mean():
    layer = dtx.shard_parameters(nn.BatchNorm1D(6), mesh_of(), {})
    layer(sharded(VALUES, mesh_of(), S(1)))
    assert_allclose(layer._mean.numpy(), 0.1 * VALUES.mean(0), 1e-5)


@pytest.mark.on_ranks(3)
def test_a_tensor_with_an_empty_shard_can_be_read():
    x = sharded(VALUES[:2], mesh_of(), S(0))
    assert x.numpy().tolist() == VALUES[:2].tolist() and x.max().item() == VALUES[:2].max()


@pytest.mark.on_ranks
def test_reshapes_stay_split():
    values = np.arange(2 * 3 * 51, dtype="float32").reshape(2, 3, 51)
    logits = sharded(values, mesh_of(), S(2)).reshape([-1, 51])
    heads = sharded(VALUES, mesh_of(), S(0)).reshape([5, 2, 3])
    assert (placements_of(logits), whole(logits).tolist()) == ("[Shard(1)]", values.reshape(6, 51).tolist())
    assert (placements_of(heads), whole(heads).tolist()) == ("[Shard(0)]", VALUES.reshape(5, 2, 3).tolist())


@pytest.mark.parametrize(("dim", "options"), [(0, "weight"), (1, "weight"), (1, "label_smoothing")])
@pytest.mark.on_ranks
def test_cross_entropy_with_options(dim, options):
    labels = dense([0, 5, 2, 2, 1])
    given = {options: dense(np.abs(VALUES[0])) if options == "weight" else 0.1}
    found, expected = (
        F.cross_entropy(x, labels, **given).item()
        for x in (sharded(VALUES, mesh_of(), S(dim)), dense(VALUES))
    )
    assert found == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("label", [-1, 6])
def test_a_class_that_does_not_exist_raises_on_every_rank(label):
    def on_rank():
        with pytest.raises((ValueError, IndexError)):
            F.cross_entropy(sharded(VALUES, mesh_of(), S(1)), dense([0, 1, label, 2, 3]))

    run_ranks(on_rank, 2)


@pytest.mark.on_ranks
def test_einsum_a_row_mask_and_a_copy_across_layouts():
    x, y = sharded(VALUES, mesh_of(), S(0)), sharded(2 * VALUES, mesh_of(), S(1))
    assert_allclose(whole(paddle.einsum("ij,kj->ik", x, y)), 2 * VALUES @ VALUES.T, 1e-5)
    assert whole(x[x[:, 0] > 0]).tolist() == VALUES[VALUES[:, 0] > 0].tolist()
    x.copy_(y, False)
    assert (placements_of(x), whole(x).tolist()) == ("[Shard(0)]", (2 * VALUES).tolist())


@pytest.mark.parametrize(
    "call",
    [
        "F.embedding(paddle.to_tensor([3, 999]), x)",
        "F.cross_entropy(x.T, paddle.to_tensor([1, 2, 3, 999]))",
        "F.log_softmax(x.T)",
        "x.argmax(0)",
        "x.topk(3, 0)[0]",
        "x.logsumexp(0)",
    ],
)
@pytest.mark.on_ranks(3)
def test_a_split_vocabulary_is_never_gathered(call):
    table = np.random.default_rng(0).normal(size=(1000, 4)).astype("float32")
    x = sharded(table, mesh_of(), S(0), grad=True)
    with dtx.trace() as moved:
        result = eval(call, SCOPE | {"x": x})
        if not result.stop_gradient:
            result.sum().backward()
    assert 0 < moved.bytes < 1000
    assert_allclose(whole(result), local(eval(call, SCOPE | {"x": dense(table)})), 1e-5)


@pytest.mark.on_ranks
def test_masks_and_repeats_leave_split_heads_where_they_are():
    heads = sharded(np.ones((2, 4, 3, 3)), mesh_of(), S(1))
    with dtx.trace() as moved:
        results = heads.masked_fill(dense(np.eye(3, dtype=bool)), 0), heads.repeat_interleave(2, 1)
    assert moved.bytes == 0 and list(map(placements_of, results)) == ["[Shard(1)]"] * 2


@pytest.mark.on_ranks(timeout=30)
def test_one_rank_alone_can_read_a_loss():
    loss = sharded(VALUES, mesh_of(), S(0), grad=True).square().mean()
    if world.rank() == 0:
        assert loss.item() == float(loss) == loss.numpy() == pytest.approx(np.square(VALUES).mean())
        assert str(loss.item())[:5] in str(loss)


@pytest.mark.on_ranks
def test_paddles_shard_tensor_of_a_leaf_gives_a_new_leaf_after_install():
    dtx.install()
    x = dense(VALUES, grad=True)
    d = dist.shard_tensor(x, mesh_of(), [S(0)])
    d.sum().backward()
    assert d.is_leaf and x.grad is None and whole(d.grad).tolist() == np.ones((5, 6)).tolist()


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.on_ranks(3)
def test_a_convolution_layer_on_a_split_width(data_format):
    paddle.seed(0)
    layer, width = nn.Conv2D(5, 2, 3, padding=1, data_format=data_format), 3 if data_format == "NCHW" else 2
    images = np.random.default_rng(0).normal(size=(2, 5, 5, 5)).astype("float32")
    expected = local(layer(dense(images)))
    result = dtx.shard_parameters(layer, mesh_of(), {})(sharded(images, mesh_of(), S(width)))
    assert_allclose(whole(result), expected, atol=1e-5)
    assert result.placements == [S(width)] or version.NUMBERS < (3, 1)


@pytest.mark.parametrize("placed", ["S0 S1", "P S0", "S1 R"])
@pytest.mark.on_ranks(4)
def test_a_gradient_penalty_equals_dense(placed):
    def gradients(x, weight):
        x.stop_gradient = weight.stop_gradient = False
        (slope,) = paddle.grad(paddle.tanh(paddle.matmul(x, weight)).sum(), x, create_graph=True)
        (slope * slope).sum().backward()
        return x.grad, weight.grad

    mesh = mesh_of(2, 2)
    found = gradients(distribute(VALUES, mesh, placed), sharded(VALUES.T / 3, mesh, R(), S(1)))
    for ours, expected in zip(found, gradients(dense(VALUES), dense(VALUES.T / 3)), strict=True):
        assert_allclose(whole(ours), local(expected), atol=1e-4)


# What stock Paddle does right without moving data, and the placements that it gives.
KEPT = [
    ("x + y", "S0", "R"),
    ("x * y", "S1", "S1"),
    ("x @ y", "S1", "S0"),
    ("x @ y", "S0", "R"),
    ("x @ y", "R", "S1"),
    ("x.sum(0)", "S0", "R"),
    ("x.sum(1)", "S0", "R"),
    ("x.mean(0)", "S0", "R"),
    ("x.reshape([2, 2, 4])", "S0", "R"),
    ("x.reshape([16])", "S0", "R"),
    ("x.transpose([1, 0])", "S1", "R"),
    ("x.unsqueeze(0)", "S1", "R"),
    ("x[:, :2]", "S0", "R"),
    ("paddle.concat([x, y], 1)", "S0", "S0"),
    ("paddle.stack([x, y])", "S1", "S1"),
    ("paddle.split(x, 2, 1)[1]", "S0", "R"),
    ("F.softmax(x)", "S0", "R"),
    ("F.layer_norm(x, [4])", "S0", "R"),
    ("x.astype('float64')", "S1", "R"),
    ("paddle.zeros_like(x)", "S0", "R"),
    ("paddle.where(x > 0, x, y)", "S0", "R"),
]


@pytest.mark.skipif(version.NUMBERS < (3, 3), reason="older releases have other rules")
@pytest.mark.parametrize(("call", "first", "second"), KEPT)
@pytest.mark.on_ranks
def test_placements_stay_as_stock_paddle_gives_them(call, first, second):
    def result():
        x, y = (sharded(VALUES[:4, :4], mesh_of(), *read_placements(each)) for each in (first, second))
        found = eval(call, SCOPE | {"x": x, "y": y})
        return placements_of(found), whole(found).round(4).tolist()

    dtx.install()
    ours = result()
    dtx.uninstall()
    assert ours == result()
