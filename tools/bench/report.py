"""The benchmark's table and chart."""

import statistics

from .jobs import JOBS
from .measuring import MIB

PEERS = {"stock": "stock Paddle", "torch": "PyTorch"}
_UNITS = (("s", 1), ("ms", 1e-3), ("µs", 1e-6))


def duration(seconds):
    unit, size = next((unit, size) for unit, size in _UNITS if seconds >= size or unit == "µs")
    return f"{seconds / size:.3g} {unit}"


def ratios(rounds, against):
    """How many times faster ours is than a peer, or slower than the floor. Per round, so taken side by side."""
    if against == "floor":
        return [
            each["ours"].get("over_floor") or each["ours"]["seconds"] / each["floor"]["seconds"]
            for each in rounds
        ]
    peer, figure = ("torch", "over_floor") if against == "torch over floor" else (against, "seconds")
    return [each[peer][figure] / each["ours"][figure] for each in rounds]


def _with_spread(values):
    digits = 2 if statistics.median(values) < 2 else 1
    return f"{statistics.median(values):.{digits}f}x ({min(values):.{digits}f}-{max(values):.{digits}f})"


def misses(results, kind):
    """A line for each goal of this kind, "must" or "aim", that is not met."""
    lines = []
    for name, rounds in results.items():
        for against, goal in getattr(JOBS[name], kind).items():
            found = statistics.median(ratios(rounds, against))
            if found > goal if against == "floor" else found < goal:
                lines.append(f"{JOBS[name].title}: {found:.2f}x {PEERS.get(against, against)}, not {goal}x")
    return lines


HEADER = (
    "| Job | Time | Faster than stock | Faster than PyTorch | Over the floor | "
    "Peak MiB: ours / stock / PyTorch |\n|---|---|---|---|---|---|"
)


def row(name, rounds):
    def median(who, figure):
        return statistics.median(each[who][figure] for each in rounds)

    job = JOBS[name]
    cells = [job.title, duration(median("ours", "seconds"))]
    cells += [_with_spread(ratios(rounds, peer)) if peer in rounds[0] else "-" for peer in PEERS]
    if "over_floor" in rounds[0]["ours"]:
        cells.append(f"{_with_spread(ratios(rounds, 'floor'))}; PyTorch {median('torch', 'over_floor'):.2f}x")
    else:
        cells.append(f"{_with_spread(ratios(rounds, 'floor'))} {job.floor}" if job.floor else "-")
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
            index + shift: statistics.median(ratios(rounds, peer))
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
