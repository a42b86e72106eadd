"""The Llama of the examples, on meshes and without install(), against itself on one rank."""

import importlib.util
import os
import subprocess
import sys

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from models import adamw, assert_same_run, train, value_of
from paths import EXAMPLES
from programs import needs_pir, to_static
from sockets import bytes_sent
from support import MIB, R, S, mesh_of, peak_memory, placements_of

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import run_ranks

sys.path.insert(0, str(EXAMPLES))

from llama import weights
from llama.model import Llama, generate, loss_of
from llama.plan import BATCH, make_mesh, plan_for

SMALL = weights.SMALL_CONFIG
# Its heads and sizes split evenly over 2 and 4 ranks.
EVEN = SMALL | {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
# "What is the capital of France?" as a chat, and what transformers 5.27.1 generates in float32 without sampling.
PROMPT = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]
ANSWER = [504, 3575, 282, 4649, 314, 7042, 30, 7042, 314, 253, 2240, 3807, 281, 260, 5761, 599]
needs_stages = pytest.mark.skipif(version.NUMBERS < (3,), reason="Paddle 2.6 has no sharding stages")


def build(config=SMALL, mesh=None, plan=None):
    paddle.seed(0)
    with paddle.LazyGuard():
        model = Llama(config)
    if mesh is not None:
        dtx.shard_parameters(model, mesh, plan_for(model) if plan is None else plan)
    return dtx.materialize(model)


def batch(step, rows, mesh=None, placements=BATCH, length=7):
    ids = np.random.default_rng(step).integers(0, SMALL["vocab_size"], (rows, length + 1))
    parts = ids[:, :-1].copy(), ids[:, 1:].copy()
    return [dtx.shard_tensor(part, mesh, placements) if mesh else paddle.to_tensor(part) for part in parts]


def run(model, rows, mesh=None, placements=BATCH, wrap=lambda optimizer: optimizer, **options):
    def loss_at(step):
        inputs, labels = batch(step, rows, mesh, placements)
        return loss_of(model(inputs), labels)

    return train(model, wrap(adamw(model)), loss_at, **options)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    ("ranks", "data_ranks", "rows"),
    [
        pytest.param(2, 1, 2, id="tensor 2", marks=pytest.mark.core),
        pytest.param(3, 1, 2, id="tensor 3"),
        pytest.param(4, 1, 2, id="tensor 4"),
        pytest.param(3, 3, 5, id="data, uneven batch", marks=pytest.mark.core),
        pytest.param(2, 2, 1, id="data, one row"),
        pytest.param(4, 2, 3, id="2x2"),
    ],
)
@pytest.mark.on_ranks
def test_three_steps_equal_dense(ranks, data_ranks, rows, tied):
    config, mesh = SMALL | {"tie_word_embeddings": tied}, make_mesh(data_ranks)
    model = build(config, mesh)
    before = [placements_of(p) for p in model.parameters()]
    assert_same_run(run(model, rows, mesh), run(build(config), rows))
    assert [placements_of(p) for p in model.parameters()] == before


@pytest.mark.parametrize("shape", [(3,), (2, 2)])
@pytest.mark.parametrize("stage", [1, 2, 3])
@needs_stages
def test_sharding_stages_equal_dense_with_accumulation(stage, shape):
    def on_rank():
        mesh = mesh_of(*shape)
        model = build(SMALL, mesh, None if len(shape) == 2 else {})

        def sharded(optimizer):
            return dist.shard_optimizer(optimizer, getattr(dist, f"ShardingStage{stage}")("x", mesh))

        found = run(model, 5, mesh, [S(0)], sharded, micro_batches=2)
        assert_same_run(found, run(build(), 5, micro_batches=2))
        assert model.norm.weight.placements[0] == (S(0) if stage == 3 else R())

    run_ranks(on_rank, int(np.prod(shape)))


@pytest.mark.on_ranks(3)
def test_splitting_the_sequence_is_a_matter_of_placements():
    mesh = make_mesh()
    model = build(SMALL, mesh)
    for block in model.layers:
        block.register_forward_pre_hook(lambda _, args: (dtx.reshard(args[0], mesh, [R(), S(1)]), *args[1:]))
    with dtx.trace() as moved, paddle.no_grad():
        model(batch(0, 2, mesh)[0])
    assert {"reduce_scatter", "all_gather"} <= {event.collective for event in moved.events}
    assert_same_run(run(model, 2, mesh), run(build(), 2))


@needs_pir
@pytest.mark.parametrize("config", [SMALL, EVEN], ids=["uneven", "even"])
@pytest.mark.parametrize(("ranks", "data_ranks"), [(2, 1), (3, 1), (3, 3), (4, 2)])
def test_a_program_equals_dense(ranks, data_ranks, config):
    def on_rank():
        mesh = make_mesh(data_ranks)
        expected, model = run(build(config), 4), build(config, mesh)
        program = to_static(model, [batch(0, 4, mesh)], loss_of, adamw(model))
        found = {f"loss {step}.0": program(*batch(step, 4, mesh)) for step in range(3)}
        found |= {key: value_of(tensor) for key, tensor in program.state_dict("param").items()}
        assert_same_run(found, {key: value for key, value in expected.items() if ".grad" not in key})

    run_ranks(on_rank, ranks)


def traffic_of_a_step(model, optimizer, inputs, labels):
    """At the sockets and in the trace, for a step after the first."""
    for _ in range(2):
        with bytes_sent() as sent, dtx.trace() as moved:
            loss_of(model(inputs), labels).backward()
            optimizer.step()
            optimizer.clear_grad()
    assert moved.bytes == pytest.approx(sent.bytes, rel=0.05), str(moved)
    return sent.bytes, moved


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.on_ranks
def test_tensor_parallelism_moves_what_megatrons_does(ranks):
    mesh, rows, length = make_mesh(), 8, 64
    model = build(EVEN, mesh)
    sent, moved = traffic_of_a_step(model, adamw(model), *batch(0, rows, mesh, length=length))
    # In each direction: two all-reduces in each layer, and one at either end. The loss takes three of a number.
    activation = rows * length * EVEN["hidden_size"]
    numbers = (4 * EVEN["num_hidden_layers"] + 2) * activation + 3 * rows * length
    assert sent <= 1.2 * 4 * numbers * 2 * (ranks - 1) / ranks, str(moved)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.on_ranks
def test_data_parallelism_reduces_the_gradients_once_and_in_one_bucket(ranks):
    mesh = make_mesh(ranks)
    model = build(EVEN, mesh)
    sent, moved = traffic_of_a_step(model, adamw(model), *batch(0, 5, mesh))
    assert sent <= 1.2 * 4 * sum(np.prod(p.shape) for p in model.parameters()) * 2 * (ranks - 1) / ranks, str(
        moved
    )
    assert (
        len([event for event in moved.events if event.collective == "all_reduce" and event.bytes > 100]) == 1
    )


def test_no_rank_holds_the_whole_table_or_the_whole_logits():
    config = EVEN | {"vocab_size": 1 << 17, "num_hidden_layers": 1}
    table, logits = 4 * config["vocab_size"] * config["hidden_size"], 4 * config["vocab_size"] * 256

    def on_rank():
        mesh = make_mesh()
        model = build(config, mesh)
        with peak_memory() as lookup, paddle.no_grad():
            model.embed_tokens(batch(0, 4, mesh)[0])
        inputs, labels = batch(0, 4, mesh, length=64)
        with peak_memory() as forward, paddle.no_grad():
            loss_of(model(inputs), labels)
        with peak_memory() as step, dtx.trace() as moved:
            loss_of(model(inputs), labels).backward()
        return lookup.bytes, forward.bytes, step.bytes, max(event.bytes for event in moved.events)

    for lookup, forward, step, largest in run_ranks(on_rank, 4):
        assert lookup < table / 4 and largest < MIB
        assert forward < 0.75 * logits and step < logits


@pytest.fixture(scope="module")
def smol():
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return weights.find_folder(weights.HUB_MODEL)
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{weights.HUB_MODEL} is not cached, and the hub cannot be reached: {error}")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.slow
def test_smollm2_gives_the_greedy_tokens_of_transformers(smol, ranks):
    def on_rank():
        with paddle.LazyGuard():
            model = Llama(weights.read_config(smol))
        weights.load(dtx.shard_parameters(model, make_mesh(), plan_for(model)), smol)
        return generate(model, PROMPT, len(ANSWER))

    assert run_ranks(on_rank, ranks, timeout=600) == [ANSWER] * ranks


@pytest.mark.slow
def test_the_demo_says_so_when_it_has_no_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    done = subprocess.run([sys.executable, EXAMPLES / "llama/demo.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "runs a small random Llama" in done.stdout and "The two runs agree" in done.stdout


def in_transformers(folder, tmp_path):
    """The logits for PROMPT, from a process of its own. It fails on a missing or unexpected key."""
    code = f"""
import numpy, torch, transformers
model, found = transformers.AutoModelForCausalLM.from_pretrained({str(folder)!r}, output_loading_info=True)
assert not any(found.values()), found
assert transformers.AutoTokenizer.from_pretrained({str(folder)!r}).decode({ANSWER[:4]}) == "The capital of France"
numpy.save({str(tmp_path / "logits")!r}, model(torch.tensor([{PROMPT}])).logits.detach().numpy())
"""
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return np.load(tmp_path / "logits.npy")


@pytest.mark.slow
def test_smollm2_goes_from_the_hub_through_a_bucket_to_transformers(smol, bucket, tmp_path):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    name, ids = f"hf://{weights.HUB_MODEL}", np.array([PROMPT])

    def fine_tune(is_resumed):
        with paddle.LazyGuard():
            model = Llama(weights.read_config(smol))
        dtx.shard_parameters(model, make_mesh(), plan_for(model))
        state = {"model": model, "optimizer": paddle.optimizer.SGD(1e-3, parameters=model.parameters())}
        if is_resumed:
            dtx.checkpoint.load(state, dtx.checkpoint.latest(f"{bucket.url}/run"))
        else:
            dtx.checkpoint.load(model, name, mapping=weights.HUB)
        loss = loss_of(model(paddle.to_tensor(ids[:, :-1])), paddle.to_tensor(ids[:, 1:]))
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].clear_grad()
        if is_resumed:
            with peak_memory() as peak:
                dtx.checkpoint.export(model, tmp_path / "tuned", mapping=weights.HUB, like=name)
            assert peak.bytes < 48 * MIB
        else:
            dtx.checkpoint.save(state, f"{bucket.url}/run/step-1")
        with paddle.no_grad():
            return loss.item(), value_of(model(paddle.to_tensor(ids)))

    first, _ = run_ranks(fine_tune, 3, args=(False,), timeout=600)[0]
    second, logits = run_ranks(fine_tune, 2, args=(True,), timeout=600)[0]
    assert second < first - 0.05
    np.testing.assert_allclose(in_transformers(tmp_path / "tuned", tmp_path), logits, rtol=0, atol=1e-4)
