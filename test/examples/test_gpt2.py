import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from paths import EXAMPLES
from programs import needs_pir
from support import MIB, peak_memory, whole

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext.runtime import version
from paddle_dtensor_ext.testing import run_ranks

sys.path.insert(0, str(EXAMPLES))

from gpt2 import run, text, weights
from gpt2.dense import DenseGPT2
from gpt2.model import build, make_mesh
from gpt2.training import make_optimizer, train_step

PROMPT_IDS = [464, 2068, 7586, 21831, 18045, 625, 262, 16931]
needs_empty_tensors = pytest.mark.skipif(
    not version.HAS_EMPTY_OPERANDS, reason="this Paddle's operators refuse empty tensors"
)


def five_losses(model, optimizer):
    batches = [text.batch(text.WordTokenizer(), step) for step in range(5)]
    losses = [train_step(model, optimizer, rows) for rows in batches]
    return [float(whole(loss)) if loss.is_dist() else loss.item() for loss in losses]


@pytest.fixture(scope="module")
def distilgpt2():
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return weights.find_folder("distilbert/distilgpt2")
    except LocalEntryNotFoundError as error:
        pytest.skip(f"distilgpt2 is not cached, and the hub cannot be reached: {error}")


@pytest.mark.parametrize("ranks", [2, 3])
def test_distilgpt2_loads_as_shards_and_gives_the_published_models_values(distilgpt2, ranks):
    def load_and_run():
        config = weights.read_config(distilgpt2)
        with peak_memory() as peak:
            model = build(config, make_mesh())
            weights.load(model, distilgpt2, config)
        held = sum(4 * dtx.get_tensor(parameter).numel() for parameter in model.parameters())
        with paddle.no_grad():
            loss = whole(model.loss(np.array([PROMPT_IDS])))
        return peak.bytes, held, float(loss), model.generate(PROMPT_IDS, 8)

    assert text.HubTokenizer(distilgpt2).encode(text.PROMPT) == PROMPT_IDS
    for peak, held, loss, continuation in run_ranks(load_and_run, ranks):
        assert loss == pytest.approx(7.2273, abs=0.001)
        assert continuation == [21831, 290, 262, 21831, 18045, 625, 262, 16931]
        assert held < 313 * MIB / ranks + 4 * MIB
        assert peak <= held + 48 * MIB


@pytest.mark.parametrize(
    ("data_ranks", "tensor_ranks"),
    [(1, 2), (1, 3), (2, 2), pytest.param(1, 4, marks=needs_empty_tensors, id="a rank with no heads")],
)
def test_five_clipped_adamw_steps_equal_the_dense_run(tmp_path, data_ranks, tensor_ranks):
    def train():
        model = build(weights.SMALL_CONFIG, make_mesh(data_ranks))
        weights.load(model, tmp_path, weights.SMALL_CONFIG)
        optimizer = make_optimizer(model, 1e-2)
        dtx.materialize(optimizer)
        return five_losses(model, optimizer)

    weights.write_small_model(tmp_path)
    dense = DenseGPT2(weights.SMALL_CONFIG, weights.small_weights())
    dense.loss(text.batch(text.WordTokenizer(), 0)).backward()
    assert np.sqrt(sum(np.square(p.grad.numpy()).sum() for p in dense.parameters())) > 1  # So the clip acts.
    optimizer = make_optimizer(dense, 1e-2)
    optimizer.clear_grad()
    expected = five_losses(dense, optimizer)
    assert expected[-1] < expected[0] - 0.3
    for losses in run_ranks(train, data_ranks * tensor_ranks):
        assert losses == pytest.approx(expected, abs=1e-4)


@needs_pir
def test_the_static_flag_gives_the_dygraph_losses_across_a_save_and_a_resume(tmp_path):
    def losses_of(ranks, *options):
        def main():
            sys.argv = ["run.py", "--steps", "4", *map(str, options)]
            with contextlib.redirect_stdout(io.StringIO()) as output:
                run.main()
            return [float(loss) for loss in re.findall(r"loss +(\S+)", output.getvalue())]

        return run_ranks(main, ranks, timeout=300)[0]

    _, *expected = losses_of(2, "--save", tmp_path, "--save-after", 1)
    _, *resumed = losses_of(4, "--static", "--data-ranks", 2, "--resume", tmp_path)
    assert len(resumed) == 4  # Three steps, and the prompt afterwards.
    assert resumed == pytest.approx(expected[1:], abs=1e-4)


def test_a_model_made_from_scratch_is_the_same_on_any_mesh():
    def first_loss():
        paddle.seed(0)
        model = build(weights.SMALL_CONFIG, make_mesh())
        dtx.materialize(model)
        return float(whole(model.loss(text.batch(text.WordTokenizer(), 0)))), whole(model.words)

    (loss, words), (other_loss, other_words) = (run_ranks(first_loss, ranks)[0] for ranks in (1, 3))
    assert words.std() == pytest.approx(0.02, rel=0.1)
    assert np.array_equal(words, other_words)
    assert loss == pytest.approx(other_loss, abs=1e-5)


def test_a_variant_that_the_model_would_get_wrong_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"activation_function": "relu"}')
    with pytest.raises(ValueError, match="activation_function='relu'"):
        weights.read_config(tmp_path)


@pytest.mark.slow
def test_the_demo_runs_offline_under_the_launcher_resumes_on_three_ranks_and_leaves_nothing(tmp_path):
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "TMPDIR": str(tmp_path)}
    environment["PYTHONPATH"] = str(Path(dtx.__file__).parents[1])
    command = [sys.executable, EXAMPLES / "gpt2" / "demo.py"]
    demo = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    against_dense = np.array(re.findall(r"loss +(\S+)  \(dense: (\S+)\)", demo.stdout), float)
    against_unbroken = np.array(re.findall(r"^ +\d +([\d.]+) +([\d.]+)$", demo.stdout, re.MULTILINE), float)
    assert (len(against_dense), len(against_unbroken)) == (8, 3)
    np.testing.assert_allclose(*against_dense.T, atol=1e-4)
    np.testing.assert_allclose(*against_unbroken.T, atol=1e-4)
    assert re.search(r"rank 2 holds .* of weights \(\d+%\), peak memory \d+ MiB", demo.stdout)
    assert "LAUNCH INFO" not in demo.stdout + demo.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_mapping_takes_a_sharded_model_back_to_the_hubs_tensors(tmp_path):
    weights.write_small_model(tmp_path)

    def there_and_back():
        model = build(weights.SMALL_CONFIG, make_mesh())
        weights.load(model, tmp_path, weights.SMALL_CONFIG)
        dtx.checkpoint.export(
            model, tmp_path / "back", mapping=weights.mapping(weights.SMALL_CONFIG, ""), like=tmp_path
        )

    run_ranks(there_and_back, 3)
    back = dtx.checkpoint.open(tmp_path / "back")
    np.testing.assert_equal({key: back[key].numpy() for key in back}, weights.small_weights())
