"""The benchmark's table and chart."""

import statistics

from .jobs import JOBS
from .measuring import MIB

PEERS = {"stock": "stock Paddle", "torch": "PyTorch"}
_UNITS = (("s", 1), ("ms", 1e-3), ("µs", 1e-6))


def duration(seconds):
    unit, size = next((unit, size) for unit, size in _UNITS if seconds >= size or unit == "µs")
    return f"{seconds / size:.3g} {unit}"


def ratios(rounds, over, under):
    """Per round, so that both times of a ratio were taken side by side."""
    return [each[over]["seconds"] / each[under]["seconds"] for each in rounds]


def _with_spread(values):
    digits = 2 if statistics.median(values) < 2 else 1
    return f"{statistics.median(values):.{digits}f}x ({min(values):.{digits}f}-{max(values):.{digits}f})"


def _aim(job, rounds):
    against, factor = job.aim
    if against == "floor":
        goal, is_met = f"{factor}x floor", statistics.median(ratios(rounds, "ours", "floor")) <= factor
    else:
        goal = f"{factor}x {PEERS[against].split()[0]}"
        is_met = statistics.median(ratios(rounds, against, "ours")) >= factor
    return f"{goal}: {'met' if is_met else 'missed'}"


def misses(results):
    return [
        f"{JOBS[name].title}: {statistics.median(ratios(rounds, peer, 'ours')):.2f}x {PEERS[peer]}, not {must:.2f}x"
        for name, rounds in results.items()
        for peer, must in JOBS[name].must.items()
        if statistics.median(ratios(rounds, peer, "ours")) < must
    ]


HEADER = (
    "| Job | Time | Faster than stock | Faster than PyTorch | Over the floor | Aim | "
    "Peak MiB: ours / stock / PyTorch |\n|---|---|---|---|---|---|---|"
)


def row(name, rounds):
    def median(who, figure):
        return statistics.median(each[who][figure] for each in rounds)

    job = JOBS[name]
    cells = [job.title, duration(median("ours", "seconds"))]
    cells += [_with_spread(ratios(rounds, peer, "ours")) if peer in rounds[0] else "-" for peer in PEERS]
    cells.append(f"{_with_spread(ratios(rounds, 'ours', 'floor'))} {job.floor}" if job.floor else "-")
    cells.append(_aim(job, rounds))
    cells.append(
        " / ".join(
            f"{median(who, 'peak') / MIB:.0f}" if who in rounds[0] else "-" for who in ("ours", *PEERS)
        )
    )
    return f"| {' | '.join(cells)} |"


def draw(results, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.42 * len(results) + 1), layout="constrained")
    for (peer, label), shift, colour in zip(PEERS.items(), (-0.2, 0.2), ("#2b6cb0", "#dd8a3c"), strict=True):
        rows = {
            index + shift: statistics.median(ratios(rounds, peer, "ours"))
            for index, rounds in enumerate(results.values())
            if peer in rounds[0]
        }
        bars = axes.barh(list(rows), list(rows.values()), 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), [JOBS[name].title for name in results])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Times faster than the peer (two CPU ranks, one thread each)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110, metadata={"Software": None})
