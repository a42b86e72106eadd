"""A progress bar for long work."""

import contextlib
import sys
from collections.abc import Callable, Iterator

DELAY_SECONDS = 1.0


@contextlib.contextmanager
def progress(label: str, total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each count of bytes done. Shows only on a terminal, after a delay."""
    if not total_bytes or sys.stderr is None or not sys.stderr.isatty():
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(
        desc=label,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        delay=DELAY_SECONDS,
        leave=False,
    ) as bar:
        yield bar.update
