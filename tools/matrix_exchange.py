"""One Paddle build's part in the checks of tools/matrix.py that span builds.

    save FOLDER        make a model from a seed on 4 ranks, take a step, and save it with its optimizer
    check FOLDER...    on 3 ranks and in other layouts: make the same model, and load each checkpoint

Hardly a size here divides evenly, since that is where the builds' split rules differ.
"""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_dtensor_ext as dtx

ROWS, COLUMNS = [dist.Shard(0)], [dist.Shard(1)]


def make_state(seed: int, placements: list) -> dict:
    mesh = dist.ProcessMesh(list(range(dist.get_world_size())), ["x"])
    paddle.seed(seed)
    with paddle.LazyGuard(), paddle.utils.unique_name.guard():
        model = paddle.nn.Sequential(
            paddle.nn.Embedding(10, 14), paddle.nn.Linear(14, 11), paddle.nn.LayerNorm(11)
        )
    plan = {"0.weight": placements, "1.weight": placements, "1.bias": ROWS, "2.*": [dist.Replicate()]}
    dtx.shard_parameters(model, mesh, plan)
    dtx.materialize(model)
    schedule = paddle.optimizer.lr.StepDecay(0.1, step_size=1)
    tensors = {
        "uniform": dtx.dtensor_from_fn(paddle.rand, mesh, placements, [9, 5], "bfloat16"),
        "normal": dtx.dtensor_from_fn(paddle.randn, mesh, placements, [5, 9], "float64"),
        "integers": dtx.dtensor_from_fn(paddle.randint, mesh, placements, 0, 1000, [2, 7]),
    }
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
    return {"model": model, "optimizer": optimizer, "tensors": tensors, "step": 0}


def take_step(state: dict) -> None:
    dtx.materialize(state["optimizer"])
    for parameter in state["model"].parameters():
        whole = dtx.full_tensor(parameter)
        (whole * whole + whole).sum().backward()
    state["optimizer"].step()
    state["optimizer"]._learning_rate.step()
    state["step"] += 1


def values_of(state: dict) -> dict[str, np.ndarray]:
    """Everything in the state, whole."""
    tensors = {**state["model"].state_dict(), **state["tensors"]}
    names = {parameter.name: name for name, parameter in state["model"].named_parameters()}
    for kind, by_parameter in state["optimizer"]._accumulators.items():
        tensors.update({f"{names[name]} {kind}": tensor for name, tensor in by_parameter.items()})
    values = {name: (dtx.full_tensor(t) if t.is_dist() else t).numpy() for name, t in sorted(tensors.items())}
    return {**values, "step": np.array(state["step"]), "rate": np.array(state["optimizer"].get_lr())}


def save(folder: Path) -> None:
    state = make_state(7, ROWS)
    seeded = values_of(state)
    take_step(state)
    trained = values_of(state)
    dtx.checkpoint.save(state, folder / "checkpoint")
    if dist.get_rank() == 0:
        np.savez(folder / "seeded.npz", **seeded)
        np.savez(folder / "trained.npz", **trained)


def check(folders: list[Path]) -> None:
    seeded = values_of(make_state(7, COLUMNS))
    for folder in folders:
        compare(seeded, folder / "seeded.npz")
        state = make_state(8, COLUMNS)
        dtx.checkpoint.load(state, folder / "checkpoint")
        compare(values_of(state), folder / "trained.npz")


def compare(values: dict[str, np.ndarray], file: Path) -> None:
    with np.load(file) as expected:
        np.testing.assert_equal(sorted(values), sorted(expected), err_msg=f"the names in {file}")
        for name, value in values.items():
            np.testing.assert_array_equal(value, expected[name], err_msg=f"{name} in {file}", strict=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["save", folder]:
            dtx.testing.run_ranks(save, 4, args=(Path(folder),))
        case ["check", *folders] if folders:
            dtx.testing.run_ranks(check, 3, args=([Path(folder) for folder in folders],))
        case _:
            sys.exit(__doc__)
