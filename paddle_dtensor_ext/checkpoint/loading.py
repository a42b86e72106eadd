"""Fill a state from a checkpoint: plan and check on every rank first, and only then read."""

import collections
import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..comm import control
from ..errors import CheckpointError, DTensorError
from ..runtime.modes import eager_entry_point
from ..storage.key_patterns import Ignored
from ..storage.limits import MAX_LISTED, listed
from ..storage.paths import Options
from ..storage.weight_map import WeightMap
from . import async_save, coordinator
from .reading import same_source
from .reading.load_plan import LoadPlan
from .reading.read_teams import teams_by_rank
from .reading.shared_opening import SharedOpening
from .source import DRAWS, Source
from .state.entries import Entries
from .state.handlers import HANDLERS


class LoadResult(NamedTuple):
    """The keys that some rank wanted and the source lacks, and the stored keys that no rank wanted."""

    missing: list[str]
    unused: list[str]


@eager_entry_point
def load(
    state: Any,
    source: Any,
    *,
    strict: bool = True,
    ignore: str | Iterable[str] = (),
    verify: bool = True,
    mapping: WeightMap | None = None,
    storage_options: Options = None,
) -> LoadResult:
    """Fill `state` in place from `source`: a path, a URL or a dict of stored tensors. Returns `.missing`, `.unused`.

    Every rank of the job calls it, and reads only its own boxes; remote bytes are fetched once. All keys,
    shapes, dtypes and file sizes are checked before anything changes, and a fault is raised on every rank.
    The keys of the top-level dict select; below them, a key that is missing or left over raises, unless `ignore`
    names it (as in "model.head" or "*.lora_A") or `strict` is False. `verify=False` skips the hashes.
    `mapping` is a `WeightMap` from the model's names and shapes to the source's.

    - An ignored key that both sides have is still loaded. If its shape differs, as a new head's does, it counts as
      missing, provided that `ignore` has the key or its own layer; a pattern or a wider name excuses no shape.
    - Buffers that hub models once stored, such as `attn.bias`, `position_ids`, `rotary_emb.inv_freq` and
      `num_batches_tracked`, never count as left over.
    - A stored dict or list fills a place that holds `{}`, `[]` or None. Parameters and DistTensors are never
      created.
    - Moments find their parameter by its key. An optimizer that was saved without its model is loaded without it,
      by the keys in the smallest Layer that holds its parameters, or else by position. A master weight that is not
      stored takes the stored weight.
    - Ranks that open different checkpoints raise. To give each pipeline stage its own file, pass
      `dict(open(path))`.
    - A tensor is read twice if it is cast to a narrower range. A hash covers 512 KiB, so a local load that cuts
      across the stored rows may read a whole tensor on every rank, though each keeps only its box.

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
        return _load(state, source, strict, ignore, verify, mapping, storage_options)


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


def _load(
    state: Any,
    source: Any,
    strict: bool,
    ignore: Any,
    verify: bool,
    mapping: WeightMap | None,
    options: Options,
) -> LoadResult:
    plan: LoadPlan

    opening = SharedOpening(source, options)

    @functools.cache
    def prepare() -> dict[str, Any]:
        nonlocal plan
        ignored, opened = Ignored(ignore), Source(opening.source(), options, mapping)
        plan = LoadPlan(Entries(state, HANDLERS, undo, opened), opened, ignored)
        return {"used": _as_bits(plan), "source": same_source.describe(opened, plan.used)}

    def check() -> dict[str, Any]:
        plan.complete(_from_bits(plan, first["used"]), strict)
        if not plan.problems:
            plan.check_ranges(verify)
        problems = list(dict.fromkeys(plan.problems))
        return {
            "source": plan.source.label,
            "problems": problems[:MAX_LISTED],
            "count": len(problems),
            "missing": [] if problems else plan.missing,
            "used": _as_bits(plan),
            "batches": [] if problems else list(plan.shared.batches),
        }

    with contextlib.ExitStack() as undo:
        first = coordinator.exchange("load", lambda: opening.request() or prepare(), _survey)
        if "openers" in first:
            opening.share(first["openers"])
            first = coordinator.exchange("load", prepare, _survey)
        if first["comparison"]:
            same_source.compare(plan.source, plan.used, **first["comparison"])
        agreed = coordinator.exchange("load", check, _agree)
        undo.pop_all()

    coordinator.exchange("load", functools.partial(_changing, plan.read, verify, agreed["teams"]))
    coordinator.exchange("load", functools.partial(_changing, plan.finish))
    used = _from_bits(plan, agreed["used"]) | {DRAWS}
    return LoadResult(agreed["missing"], [key for key in plan.source.keys if key not in used])


def _changing(step: Callable[..., None], *arguments: Any) -> None:
    try:
        step(*arguments)
    except Exception as error:
        cause = str(error) if isinstance(error, DTensorError) else f"{type(error).__name__}: {error}."
        raise CheckpointError(
            f"{cause} The targets are partly filled: load a sound checkpoint before using them."
        ) from error


def _as_bits(plan: LoadPlan) -> tuple[str, str]:
    """Which list of keys this rank has, and a bit for each that it uses: thousands of ranks may use thousands."""
    keys = plan.source.keys
    bits = np.packbits(np.array([key in plan.used for key in keys], bool))
    return same_source.fingerprint(keys), bits.tobytes().hex()


def _from_bits(plan: LoadPlan, used: dict[str, str]) -> set[str]:
    keys = plan.source.keys
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(used[same_source.fingerprint(keys)]), np.uint8))
    return set(itertools.compress(keys, bits.tolist()))


def _used_by_any(findings: list[dict[str, Any]]) -> dict[str, str]:
    used: dict[str, np.ndarray] = {}
    for keys, digits in (found["used"] for found in findings):
        bits = np.frombuffer(bytes.fromhex(digits), np.uint8)
        used[keys] = used.get(keys, bits) | bits
    return {keys: bits.tobytes().hex() for keys, bits in used.items()}


def _survey(findings: list[dict[str, Any]]) -> control.ByRank:
    if any("url" in found for found in findings):
        teams = teams_by_rank([found.get("url", ()) for found in findings])
        return control.ByRank({"openers": own} for own in teams)
    comparisons = same_source.plan_comparison([found["source"] for found in findings])
    return control.ByRank(({"comparison": own} for own in comparisons), {"used": _used_by_any(findings)})


def _agree(findings: list[dict[str, Any]]) -> control.ByRank:
    problems: dict[str, list[int]] = collections.defaultdict(list)
    for rank, found in enumerate(findings):
        for problem in found["problems"]:
            problems[problem].append(rank)
    if problems:
        lines = [
            problem + (f" (on {control.name_ranks(ranks)})" if len(ranks) < len(findings) else "")
            for problem, ranks in problems.items()
        ]
        advice = (
            "\nTo rename or transpose, pass a WeightMap as mapping=. To let a key be missing, left over or of "
            "another shape, name it in ignore=."
        )
        raise CheckpointError(
            f"{findings[0]['source']} cannot be loaded into this state; nothing was changed."
            + listed(lines, max(len(lines), *(found["count"] for found in findings)))
            + (advice if any(problem.startswith(("'", '"')) for problem in problems) else "")
        )
    common = {
        "missing": list(dict.fromkeys(key for found in findings for key in found["missing"])),
        "used": _used_by_any(findings),
    }
    teams = teams_by_rank([found["batches"] for found in findings])
    return control.ByRank(({"teams": own} for own in teams), common)
