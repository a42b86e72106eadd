"""Long lists of integers, such as a mesh's ranks, in a few numbers of JSON."""

from array import array
from collections.abc import Sequence

# Each item is an integer, or stands for several as [first, step, count].
Runs = list[int | list[int]]
_SHORTEST = 4


def to_runs(numbers: Sequence[int]) -> Runs:
    runs: Runs = []
    start = 0
    while start < len(numbers):
        stop = min(start + 2, len(numbers))
        step = numbers[stop - 1] - numbers[start]
        while step and stop < len(numbers) and numbers[stop] - numbers[stop - 1] == step:
            stop += 1
        if stop - start < _SHORTEST:
            stop = start + 1
        runs.append([numbers[start], step, stop - start] if stop - start > 1 else numbers[start])
        start = stop
    return runs


def count_of(runs: Runs) -> int:
    return sum(1 if isinstance(run, int) else run[2] for run in runs)


def from_runs(runs: Runs) -> Sequence[int]:
    numbers = array("q")
    for run in runs:
        first, step, count = (run, 1, 1) if isinstance(run, int) else run
        numbers.extend(range(first, first + step * count, step))
    return numbers
