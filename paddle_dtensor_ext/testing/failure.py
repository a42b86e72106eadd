"""Telling the user what went wrong on the ranks, the first cause first."""

import signal
import textwrap
from collections.abc import Collection

from ..errors import DTensorError
from .files import read_text
from .job import Job, Rank

_LOG_LINES = 30


class RankFailure(DTensorError, AssertionError):
    """A rank raised, died or ran out of time. `rank` is the first cause, or None if no one rank is.

    >>> try:
    ...     dtx.testing.run_ranks(lambda: 1 / dist.get_rank(), ranks=2)
    ... except dtx.testing.RankFailure as failure:
    ...     print(failure.rank)
    0
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def find_failure(job: Job, may_die: Collection[int], exceeded: float | None) -> RankFailure | None:
    """The job's failure, if it has one. `exceeded` is the time limit, if the job ran past it."""
    dead = [rank for rank in job.ranks if rank.died and rank.index not in may_die]
    dead.sort(key=lambda rank: rank.ended_at or 0)  # The launcher answers one death by killing the rest.
    raised = sorted(
        (rank.report.time, rank.index) for rank in job.ranks if rank.report and rank.report.kind == "raised"
    )
    # A rank that raised keeps its connections, so it kills nobody, while a death makes others raise.
    causes = dead + [job.ranks[index] for _, index in raised]
    if causes:
        headline = f"rank {causes[0].index} of {len(job.ranks)} failed."
    elif exceeded is not None:
        headline = f"the ranks did not finish within {exceeded:g} s. Pass a larger timeout if they are slow."
    elif job.launcher and job.launcher.returncode is not None and not _launch_succeeded(job):
        headline = f"the launcher {_describe_exit(job.launcher.returncode)}.\n"
        headline += _tail(read_text(job.launcher_log))
    else:
        return None
    job.collect_stacks()
    ordered = causes + [rank for rank in job.ranks if rank not in causes]
    ranks_by_story: dict[str, list[str]] = {}
    for rank in ordered:
        ranks_by_story.setdefault(_story(rank), []).append(str(rank.index))
    sections = [
        f"{'Ranks' if len(ranks) > 1 else 'Rank'} {', '.join(ranks)} {story}".rstrip()
        for story, ranks in ranks_by_story.items()
    ]
    return RankFailure(
        "\n\n".join([f"run_ranks: {headline}", *sections]), causes[0].index if causes else None
    )


def _launch_succeeded(job: Job) -> bool:
    return bool(job.launcher and job.launcher.returncode == 0 and all(rank.report for rank in job.ranks))


def _story(rank: Rank) -> str:
    if rank.report and rank.report.kind == "raised":
        return f"raised:\n{rank.report.value}"
    if rank.report:
        return f"{rank.report.kind}."
    stacks = _own_frames(read_text(rank.files.stacks))
    if rank.ended:
        return f"{_describe_exit(rank.exit_code)}.\n{stacks}{_tail(read_text(rank.files.stderr))}"
    return f"had not finished:\n{stacks}" if rank.files.pid.exists() else "had not started."


def _own_frames(stacks: str) -> str:
    """Cuts each stack where the rank began: below lies the test session that it was forked from."""
    kept = []
    inherited = False
    for line in stacks.splitlines(keepends=True):
        inherited = line.startswith("  ") and (inherited or " in serve_" in line)
        if not inherited and not line.startswith("Extension modules"):
            kept.append(line)
    return "".join(kept)


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "died"
    if code >= 0:
        return f"exited with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    return f"died of {names.get(-code, f'signal {-code}')}"


def _tail(log: str) -> str:
    lines = log.strip().splitlines()[-_LOG_LINES:]
    return "Its last output:\n" + textwrap.indent("\n".join(lines), "  ") if lines else ""
