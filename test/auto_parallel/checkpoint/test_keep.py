"""`keep` removes earlier steps of its own run and nothing else; `latest` never hides damage."""

import errno
import os
import random

import numpy as np
import pytest
from cases import naming

import paddle_dtensor_ext as dtx
from paddle_dtensor_ext import checkpoint
from paddle_dtensor_ext.testing import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore:save. keep=", "ignore:latest. passed over")
MANIFEST = "dtx-manifest.json"
DAMAGES = {
    "truncated": lambda folder: os.truncate(next(folder.glob("*.safetensors")), 9),
    "no data": lambda folder: next(folder.glob("*.safetensors")).unlink(),
    "cut manifest": lambda folder: os.truncate(folder / MANIFEST, 150),
    "empty manifest": lambda folder: os.truncate(folder / MANIFEST, 0),
    "no manifest": lambda folder: (folder / MANIFEST).unlink(),
}


def save(path, step=0, keep=None):
    checkpoint.save({"w": np.full(2, step), "step": step}, path, keep=keep)


@pytest.mark.parametrize(
    ("older", "newer", "is_pruned"),
    [
        ("seed1-final", "seed2-final", False),
        ("opt-6b", "opt-13b", False),
        ("ckpt-6b", "ckpt-13b", False),
        ("ckpt-1.5", "ckpt-2.5", False),
        ("run1-epoch-1", "run2-epoch-1", False),
        ("run1-step-400", "run2-step-400", False),
        ("run1-step-300", "run2-step-400", False),
        ("seed1_iter=5_fp16", "seed2_iter=5_fp16", False),
        ("step-5-seed1", "step-5-seed2", False),
        ("accum_step4-epoch-1", "accum_step8-epoch-1", False),
        ("max_steps100", "max_steps200", False),
        ("step-1000", "step-2", False),
        ("41", "42", False),
        ("1", "2", True),
        ("step-100-fp16", "step-200-fp16", True),
        ("epoch-1-of-10", "epoch-2-of-10", True),
        ("checkpoint-500", "checkpoint-1000", True),
        ("global_step9", "global_step10", True),
        ("iter_0000009", "iter_0000010", True),
        ("bert-3epoch-42", "bert-3epoch-43", False),
        ("lr0.1-warmup_step-100", "lr0.1-warmup_step-500", False),
        ("max_epoch=3", "max_epoch=5", False),
        ("ckpt-1-final", "ckpt-2-final", False),
        ("ckpt-1-step-100", "ckpt-2-step-200", False),
        ("step-1-lr-0.1", "step-2-lr-0.2", False),
        ("epoch-1-step-100", "epoch-2-step-20", True),
        ("step-1-loss-0.53", "step-2-loss-0.41", True),
    ],
)
def test_only_an_earlier_step_of_the_same_run_is_removed(tmp_path, older, newer, is_pruned):
    save(tmp_path / older, 1)
    save(tmp_path / newer, 2, keep=1)
    assert set(os.listdir(tmp_path)) == ({newer} if is_pruned else {older, newer})


def test_a_name_without_a_step_is_told_why_nothing_goes(tmp_path):
    save(tmp_path / "model-1")
    with pytest.warns(UserWarning, match="keep=1 removed nothing.*'model-2'"):
        save(tmp_path / "model-2", keep=1)


@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("run/best", "step-1"),
        ("best", "run/step-1"),
        ("export/best", "../run/step-1"),
        ("run/tags/best", "../step-1/"),
        (f"run/best/{MANIFEST}", f"../step-1/{MANIFEST}"),
    ],
)
@pytest.mark.parametrize("root", ["run", "alias"])
def test_the_target_of_a_link_stays(tmp_path, root, link, target):
    save(tmp_path / "run/step-1", 1)
    (tmp_path / "alias").symlink_to("run")
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(target)
    for step in (2, 3):
        save(tmp_path / root / f"step-{step}", step, keep=1)
    assert sorted(path.name for path in tmp_path.glob("run/step-*")) == ["step-1", "step-3"]
    assert checkpoint.open(tmp_path / "run/step-1")["w"].numpy().tolist() == [1, 1]


RUNS_WITH_STEPS = [
    *(f"{run}step-{{}}" for run in ("", "run1-", "run2-", "opt-6b-", "opt-13b-", "lr0.1_", "lr0.2_")),
    *(f"run{run}-epoch-{{}}" for run in (1, 2)),
    *(f"checkpoint-{{}}-seed{seed}" for seed in (1, 2)),
    "iter_{:07}",
    "step-{}-ema",
]
# Each number is a run of its own.
FINAL_NAMES = ["seed{}-final", "opt-{}b", "fold{}", "v{}", "2024-01-{:02}", "ckpt-{}b"]


@pytest.mark.parametrize("seed", range(12))
def test_in_any_folder_of_runs_keep_removes_just_the_surplus_earlier_steps(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    rng = random.Random(seed)
    patterns = rng.sample(RUNS_WITH_STEPS, 4) + rng.sample(FINAL_NAMES, 2)
    good, links, removals = {}, {}, 0  # good: the run and the step by name, oldest save first
    for turn in range(80):
        pattern, step, keep = rng.choice(patterns), rng.randint(1, 5 + turn), rng.randint(1, 3)
        name, before = pattern.format(step), set(os.listdir(tmp_path))
        earlier = {pattern.format(n) for n in range(step)} if pattern in RUNS_WITH_STEPS else set()
        surplus = set([other for other in reversed(good) if other in earlier][keep - 1 :])
        save(tmp_path / name, step, keep)
        removed = before - set(os.listdir(tmp_path))
        with naming((turn, name, keep)):
            assert removed <= earlier - {*links.values()}
            assert removed & good.keys() == surplus - {*links.values()}
            good = {other: n for other, n in good.items() if other not in {name, *removed}} | {name: step}
            for other, n in good.items():
                assert checkpoint.open(tmp_path / other)["w"].numpy().tolist() == [n, n]
            assert checkpoint.latest(tmp_path) == tmp_path / name
        removals += len(removed)
        if rng.random() < 0.2:
            link = tmp_path / rng.choice(["best", "last", "step-0"])
            link.unlink(missing_ok=True)
            links[link.name] = rng.choice(list(good))
            link.symlink_to(rng.choice([links[link.name], tmp_path / links[link.name]]))
        if rng.random() < 0.2:
            del good[victim := rng.choice(list(good))]
            rng.choice(list(DAMAGES.values()))(tmp_path / victim)
    assert removals > 5


@pytest.mark.parametrize("damage", DAMAGES)
def test_latest_raises_on_every_rank_where_all_checkpoints_are_damaged(tmp_path, damage):
    for step in (1, 2):
        save(tmp_path / f"step-{step}")
        DAMAGES[damage](tmp_path / f"step-{step}")

    def check():
        with pytest.raises(dtx.CheckpointError, match=r"(?s)every checkpoint in .* is damaged.*step-1"):
            checkpoint.latest(tmp_path)

    run_ranks(check, 2)


def test_latest_raises_for_a_link_to_storage_that_is_gone(tmp_path):
    (tmp_path / "run").symlink_to("unmounted/run")
    with pytest.raises(dtx.CheckpointError, match="links to unmounted/run"):
        checkpoint.latest(tmp_path / "run")


def test_a_state_that_has_come_further_stays_whatever_its_name(tmp_path):
    save(tmp_path / "step-100", 500)
    save(tmp_path / "step-500", 7, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["step-100", "step-500"]


@pytest.mark.parametrize(
    ("scores", "mode", "best"),
    [
        ([0.9, 0.2, 0.5, 0.4], "min", 1),
        ([0.9, 0.2, 0.5, 0.4], "max", 0),
        ([None, 3, 3, 3], "max", 1),
        ([float("nan"), np.float32(2), np.array([1.0]), float("nan")], "min", 2),
        ([3, 2, 1, 0], "min", 3),
        ([None] * 4, "min", None),
    ],
)
def test_the_best_step_stays_too(tmp_path, scores, mode, best):
    for step, score in enumerate(scores):
        state = {"step": step, "eval": {"score": score}}
        checkpoint.save(state, tmp_path / f"step-{step}", keep=1, keep_best=("eval.score", mode))
    assert set(os.listdir(tmp_path)) == {"step-3", f"step-{3 if best is None else best}"}
    assert checkpoint.best(tmp_path, ("eval.score", mode)) == (
        None if best is None else tmp_path / f"step-{best}"
    )


def test_a_damaged_best_step_gives_way_to_the_next(tmp_path):
    for step, loss in enumerate([0.1, 0.2, 0.9]):
        checkpoint.save({"w": np.ones(2), "loss": loss}, tmp_path / f"step-{step}")
    DAMAGES["no data"](tmp_path / "step-0")
    checkpoint.save({"loss": 0.8}, tmp_path / "step-3", keep=1, keep_best=("loss", "min"))
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-3"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 1, "keep_best": "loss"}, "which end is best"),
        ({"keep": 1, "keep_best": ("los", "min")}, "no number there"),
        ({"keep_best": ("loss", "min")}, "Pass keep too"),
    ],
)
def test_a_metric_that_cannot_be_used_is_refused(tmp_path, options, message):
    with pytest.raises(dtx.DTensorError, match=message):
        checkpoint.save({"loss": 1.0}, tmp_path / "step-1", **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("pattern", ["*.json", "*.safetensors"])
def test_latest_does_not_pass_over_a_checkpoint_that_it_may_not_read(pattern, tmp_path):
    for step in (1, 2):
        dtx.checkpoint.save({"w": np.full(2, step)}, tmp_path / f"step-{step}")
    (locked,), real_open = (tmp_path / "step-2").glob(pattern), os.open

    def guarded_open(path, *args, **kwargs):
        if os.fspath(path) == str(locked):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *args, **kwargs)

    def worker():
        os.open = guarded_open
        with pytest.raises(dtx.DTensorError, match="step-2.*Permission denied"):
            dtx.checkpoint.latest(tmp_path)

    run_ranks(worker, 1)
