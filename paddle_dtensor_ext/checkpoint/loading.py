"""Fill a state from a checkpoint: plan and check on every rank first, and only then read."""

import collections
import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..comm import control
from ..errors import CheckpointError, DTensorError
from ..runtime.modes import eager_entry_point
from . import async_save, coordinator
from .entries import Entries
from .handlers import HANDLERS
from .load_plan import LoadPlan
from .source import Source


class LoadResult(NamedTuple):
    """The keys that some rank wanted and the source lacks, and the stored keys that no rank wanted."""

    missing: list[str]
    unused: list[str]


@eager_entry_point
def load(state: Any, source: Any, *, strict: bool = True, verify: bool = True) -> LoadResult:
    """Fill `state` in place from `source`, a path or a mapping of stored tensors. Returns `.missing`, `.unused`.

    Every rank of the job calls it, and reads only its own boxes; no tensor data crosses ranks. All keys,
    shapes, dtypes and file sizes are checked before anything changes, and a fault is raised on every rank.
    `strict=False` allows missing keys; `verify=False` skips the hashes.

    >>> dtx.checkpoint.export({"w": np.arange(4, dtype="float32"), "b": np.ones(1)}, "model.safetensors")
    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> weight = dtx.shard_tensor(np.zeros(4, "float32"), mesh, [dist.Shard(0)])
    >>> dtx.checkpoint.load({"w": weight}, "model.safetensors")
    LoadResult(missing=[], unused=['b'])
    >>> dtx.dtensor_to_local(weight).tolist()
    [0.0, 1.0]
    """
    async_save.wait()
    with _collector_paused():
        return _load(state, source, strict, verify)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A plan's many small objects would set off a sweep of the whole heap, which outlasts a small load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _load(state: Any, source: Any, strict: bool, verify: bool) -> LoadResult:
    plans: list[LoadPlan] = []

    def prepare() -> dict[str, Any]:
        opened = Source(source)
        plans.append(LoadPlan(Entries(state, HANDLERS, undo, opened), opened))
        return _findings(plans[0], strict)

    with contextlib.ExitStack() as undo:
        agreed = coordinator.exchange("load", prepare, _agree)
        undo.pop_all()
    plan = plans[0]

    coordinator.exchange("load", functools.partial(_changing, plan.read, verify))
    coordinator.exchange("load", functools.partial(_changing, plan.finish))
    keys = plan.source.keys
    used = np.unpackbits(np.frombuffer(bytes.fromhex(agreed["used"][_fingerprint(keys)]), np.uint8))
    return LoadResult(
        agreed["missing"], [key for key, flag in zip(keys, used.tolist(), strict=False) if not flag]
    )


def _changing(step: Callable[..., None], *arguments: Any) -> None:
    try:
        step(*arguments)
    except Exception as error:
        cause = str(error) if isinstance(error, DTensorError) else f"{type(error).__name__}: {error}."
        raise CheckpointError(
            f"{cause} The targets are partly filled: load a sound checkpoint before using them."
        ) from error


def _findings(plan: LoadPlan, strict: bool) -> dict[str, Any]:
    keys = plan.source.keys
    return {
        "source": plan.source.label,
        "problems": plan.problems + (plan.explain_missing() if strict else []),
        "missing": plan.missing,
        "saves": plan.source.save_ids,
        # Bits, since thousands of ranks may each use thousands of keys.
        "keys": _fingerprint(keys),
        "used": np.packbits(np.array([key in plan.used for key in keys], bool)).tobytes().hex(),
    }


def _fingerprint(keys: list[str]) -> str:
    return xxhash.xxh3_64_hexdigest("\0".join(keys).encode("utf-8", "surrogatepass"))


def _agree(findings: list[dict[str, Any]]) -> dict[str, Any]:
    problems: dict[str, list[int]] = collections.defaultdict(list)
    saves: dict[str, tuple[str, int]] = {}
    used: dict[str, np.ndarray] = {}
    for rank, found in enumerate(findings):
        for problem in dict.fromkeys(found["problems"]):
            problems[problem].append(rank)
        for path, save_id in found["saves"].items():
            first_id, first_rank = saves.setdefault(path, (save_id, rank))
            if first_id != save_id:
                raise CheckpointError(
                    f"ranks {first_rank} and {rank} see different saves at {path}. Use a folder that all "
                    "machines share, and do not save into it during a load. Nothing was changed."
                )
        bits = np.frombuffer(bytes.fromhex(found["used"]), np.uint8)
        used[found["keys"]] = used.get(found["keys"], bits) | bits
    if problems:
        lines = [
            f"  {problem}" + (f" (on {control.name_ranks(ranks)})" if len(ranks) < len(findings) else "")
            for problem, ranks in problems.items()
        ]
        advice = (
            "\nTo rename, slice or transpose, pass a mapping of views from checkpoint.open. To leave missing "
            "keys as they are, pass strict=False."
        )
        raise CheckpointError(
            f"{findings[0]['source']} cannot be loaded into this state; nothing was changed.\n"
            + "\n".join(lines)
            + (advice if any(problem.startswith(("'", '"')) for problem in problems) else "")
        )
    return {
        "missing": list(dict.fromkeys(key for found in findings for key in found["missing"])),
        "used": {keys: bits.tobytes().hex() for keys, bits in used.items()},
    }
