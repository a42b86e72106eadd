"""The calls that only a GPU build makes, through Paddle's own wrappers, on stand-ins for their kernels."""

import sys
from unittest import mock

import conformance
import gpu_kernels
import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from cases import naming
from gpu_kernels import OPERANDS
from numpy.testing import assert_allclose, assert_array_equal
from support import R, S, dense, local, mesh_of, placements_of, read_placements, sharded, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.comm import control
from paddle_dtensor_ext.ops import outside
from paddle_dtensor_ext.runtime import memory, tensors, version, world

pytestmark = pytest.mark.skipif(version.NUMBERS < (3, 3), reason="the stand-ins have Paddle 3.3's signatures")

HEADS, ROWS = ("S0", "S2"), ("S0", "S1")
# Each call, and the splits of its activations for which they stay where they are.
CALLS = {
    "C.flash_attn(q, k, v, None, None, 0.0, True, False, False, '')[::2]": HEADS,
    "C.flash_attn(q, k, v, None, mask, 0.3, False, False, True, '')[0]": HEADS,
    "C.flashmask_attention(q, k, v, ranges, None, 0.0, True, False, False, '')[::2]": HEADS,
    "C.flash_attn_v3(q, k, v, None, None, None, None, 0.5, True, -1, -1, 0.0, 1, False, False, 0)": HEADS,
    "unpadded(tq, tk, tk, edges, edges, 5, 5, 0.5)[0]": ("S1",),
    "C.flash_attn_qkvpacked(qkv, None, None, 0.0, True, False, False, '')[0]": ("S0", "S3"),
    "efficient(k, v, v, mask)": HEADS,
    "fused.fused_dot_product_attention(q, k, v, is_causal=True)": HEADS,
    "fused.fused_rotary_position_embedding(q, k, v)": HEADS,
    "fused.fused_rotary_position_embedding(q, k, None, sin, cos)[:2]": (*HEADS, "S1"),
    "fused.fused_rotary_position_embedding(q, None, v, sin, cos, positions)[::2]": (*HEADS, "S1"),
    "fused.fused_rotary_position_embedding(k, v, None, sin[:, :3], cos[:, :3], time_major=True)[:2]": (
        *HEADS,
        "S1",
    ),
    "fused.fast_rms_norm(x, scale)": ROWS,
    "fused.fused_rms_norm_ext(x, scale)": ("S0",),
    "fused.fused_rms_norm(x, scale, None, 1e-5, 2, residual=r)": ROWS,
    "fused.fused_rms_norm(x, scale, None, 1e-5, 2)[0]": ROWS,
    "fused.fused_layer_norm(x, scale, shift, 1e-5, 0.5, 2, residual=r)": ("S0",),
    "fused.fused_layer_norm(x, scale, shift, 1e-5, 0.5, 2)[::2]": ("S0",),
    "fused.fused_bias_dropout_residual_layer_norm(x, r, shift, scale, shift, training=False)": ROWS,
    "fused.fused_bias_act(x, shift)": (*ROWS, "S2"),
    "fused.fused_bias_act(x, shift, act_method='swiglu')": ROWS,
    "fused.fused_linear(x, w, shift)": ROWS,
    "C.fused_gemm_epilogue(x, w, shift, False, True, 'relu')[0]": ROWS,
}
ACTIVATIONS = {"q", "k", "v", "qkv", "tq", "tk", "x", "r"}


@pytest.fixture
def real_kernels(on_each_rank):
    on_each_rank(gpu_kernels.use_operands)


@pytest.fixture
def stand_ins(on_each_rank, real_kernels):
    on_each_rank(lambda: gpu_kernels.patch().start())


def operands(call, mesh, placed):
    return {
        name: dtx.shard_tensor(OPERANDS[name], mesh, read_placements(placed if name in ACTIVATIONS else "R"))
        for name in conformance.operands_of(call)
    }


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.on_ranks(4, timeout=600)
def test_a_fused_call_equals_dense_on_sampled_layouts(call):
    for sample in range(6):
        with naming(conformance.sample_layouts(call, sample)):
            conformance.check(call, sample, True)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.on_ranks
def test_a_fused_call_moves_nothing_where_its_kernel_can_take_the_pieces(call):
    for placed in CALLS[call]:
        given = operands(call, mesh_of(), placed)
        with dtx.trace() as moved:
            result = conformance.flat(eval(call, conformance.SCOPE | given))[0]
        # Flat statistics of uneven rows have their edges moved.
        assert moved.bytes <= (32 if "_ext" in call or "fused_layer" in call else 0), (placed, str(moved))
        assert "Shard" in placements_of(result)


@pytest.mark.parametrize("call", [call for call, splits in CALLS.items() if splits == HEADS])
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.on_ranks
def test_a_split_sequence_is_traded_for_another_dim_and_not_gathered(call):
    given = operands(call, mesh_of(), "S1")
    with dtx.trace() as moved:
        result = conformance.flat(eval(call, conformance.SCOPE | given))[0]
    assert {event.collective for event in moved.events} == {"all_to_all"} and "Shard" in placements_of(result)


@pytest.mark.parametrize("keys", ["k1", "k2"])
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.on_ranks(4)
def test_queries_stay_split_among_more_ranks_than_there_are_key_heads(keys):
    call = f"C.flash_attn(q, {keys}, {keys}, None, None, 0.0, True, False, False, '')[0]"
    given = operands(call, mesh_of(), "S2")
    with dtx.trace() as moved:
        eval(call, conformance.SCOPE | given)
    (result,), gradients = conformance.run(call, given, True)
    (expected,), expected_gradients = conformance.run_dense(call, True)
    assert moved.bytes == 0 and memory.shape_of(result) == (3, 6, 2, 4)
    conformance.compare(result, expected, "the result")
    conformance.compare(gradients[keys], expected_gradients[keys], "the keys' gradient")


@pytest.mark.parametrize(
    "call",
    [
        "C.flashmask_attention(q, k, v, ranges * 0 + 6, None, 0.5, True, False, False, '')[0]",
        "fused.fused_dot_product_attention(q, k, v, dropout_p=0.5)",
    ],
)
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.on_ranks(4)
def test_a_kernels_own_mask_differs_between_pieces_and_calls_and_not_between_replicas(call):
    paddle.seed(world.rank())
    mesh = mesh_of(2, 2)
    # Two equal samples, one for each piece.
    given = {
        name: dtx.shard_tensor(OPERANDS[name][[0, 0]], mesh, [S(0), R()])
        for name in conformance.operands_of(call)
    }
    eval(call, conformance.SCOPE | given)
    with dtx.trace() as moved:
        first, second = (local(eval(call, conformance.SCOPE | given)) for _ in range(2))
    pieces = whole(dtx.dtensor_from_local(dense(first), mesh_of(), [S(0)]))
    assert moved.bytes == 0 and (first != second).any() and (pieces[0] != pieces[2]).any()
    assert_array_equal(pieces[::2], pieces[1::2])


@pytest.mark.parametrize(
    "call",
    [
        "C.flash_attn(q, k, v, None, None, 0.5, True, False, False, '')[0]",
        "efficient(k, v, v, mask, p=0.5)",
        "fused.fused_bias_dropout_residual_layer_norm(x, r, shift, scale, shift)",
    ],
)
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.on_ranks
def test_a_fused_dropout_ignores_the_mesh_and_replicas_agree(call):
    found = []
    for placed in ("R", "S0"):
        paddle.seed(world.rank())
        found.append(eval(call, conformance.SCOPE | operands(call, mesh_of(), placed)))
    assert "Shard" in placements_of(found[1])
    assert_allclose(whole(found[1]), local(found[0]), 1e-4, 1e-5)
    both = whole(dtx.dtensor_from_local(dense(local(found[0])[None]), mesh_of(), [S(0)]))
    assert_array_equal(both[0], both[1])


@pytest.mark.parametrize(
    "call",
    [
        "C.flash_attn(q, k, v, None, mask, 1e-9, False, False, False, '')[0]",
        "C.flash_attn(q, k, v, None, None, 1e-9, True, False, False, '')[0]",
        "efficient(k, v, v, mask, p=1e-9)",
    ],
)
@pytest.mark.usefixtures("stand_ins")
@pytest.mark.on_ranks
def test_attention_in_the_open_is_the_kernels(call):
    found = eval(call, conformance.SCOPE | operands(call, mesh_of(), "S2"))
    conformance.compare(found, conformance.run_dense(call, False)[0][0], call)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.usefixtures("real_kernels")
@pytest.mark.on_ranks
def test_another_stage_gets_the_shapes_from_paddles_real_operator(call):
    """Outside a mesh no kernel runs, so a CPU build can try the operators themselves, but for those given filler."""
    if world.rank() == 0:
        with gpu_kernels.patch():
            expected = conformance.run_dense(call, False)[0]
        given = operands(call, mesh_of(ranks=[1]), CALLS[call][0])
        for x in given.values():
            x.stop_gradient = x.dtype != paddle.float32
        filled = {
            name: kernel
            for name, kernel in gpu_kernels.KERNELS.items()
            if outside.needs_filler(name, None, [])
        }
        with mock.patch.multiple(paddle._C_ops, **filled):
            found = conformance.flat(eval(call, conformance.SCOPE | given))
        assert [x.shape for x in found] == [x.shape for x in expected]
        assert tensors.is_dist(found[0]) and not memory.has_data(found[0])
        if not found[0].stop_gradient:
            found[0].sum().backward()


@pytest.mark.on_ranks
def test_the_fused_adam_updates_each_shard_where_it_lies():
    def updated(make):
        parameters, gradients = (
            [make(OPERANDS[name] * n, S(dim)) for dim, name in enumerate("xr")] for n in (1, 3)
        )
        first, second = ([paddle.zeros_like(x) for x in parameters] for _ in range(2))
        powers = [[make(np.float32([beta]), R()) for _ in parameters] for beta in (0.9, 0.99)]
        state = first, second, None, *powers, None, None
        with dtx.trace() as moved:
            paddle._C_ops.fused_adam_(
                parameters,
                gradients,
                dense([0.1], "f4"),
                *state,
                0.9,
                0.99,
                1e-8,
                64,
                0.01,
                True,
                False,
                False,
                False,
            )
        assert moved.bytes == 0
        return *parameters, *second, *powers[0]

    pairs = updated(lambda x, p: sharded(x, mesh_of(), p)), updated(lambda x, _: dense(x))
    for found, expected in zip(*pairs, strict=True):
        conformance.compare(found, expected, "the state")


def host_visits(work):
    """The calls in `work()` that would make the host wait for a device, or for the store."""
    found = []

    def note(frame, event, builtin):
        if event == "c_call" and builtin.__name__ in ("numpy", "_getitem_from_offset"):
            found.append(frame.f_back.f_code.co_name)
        elif event == "call" and frame.f_code in (memory.read.__code__, control.exchange.__code__):
            # The host's own transport reads what it sends.
            found.extend(
                [] if "transport" in frame.f_back.f_code.co_filename else [frame.f_back.f_code.co_name]
            )

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return found


@pytest.mark.parametrize("kind", ["AdamW", "Adam", "Momentum"])
@pytest.mark.on_ranks(4)
def test_a_steady_training_step_reads_no_value(kind):
    paddle.seed(0)
    mesh = mesh_of(2, 2)
    block = paddle.nn.TransformerEncoderLayer(8, 2, 16)
    model = paddle.nn.Sequential(paddle.nn.Embedding(11, 8), block, paddle.nn.Linear(8, 11))
    rows, columns = [R(), S(0)], [R(), S(1)]
    plan = {"0.weight": rows, "*.[qkv]_proj.weight": columns, "*.out_proj.weight": rows, "2.weight": columns}
    dtx.shard_parameters(model, mesh, plan)
    optimizer = getattr(paddle.optimizer, kind)(
        0.01,
        parameters=model.parameters(),
        grad_clip=paddle.nn.ClipGradByGlobalNorm(1.0),
        **({} if kind == "AdamW" else {"use_multi_tensor": True}),
    )
    ids = sharded(np.arange(15).reshape(3, 5) % 11, mesh, S(0), R(), dtype="int64")

    def step():
        F.cross_entropy(model(ids), ids).backward()
        optimizer.step()
        optimizer.clear_grad()

    assert host_visits(step)  # the ranks compare their replicas
    for _ in range(3):
        step()
    assert host_visits(step) == []
