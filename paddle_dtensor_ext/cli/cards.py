"""The machine's GPUs, and whether a Paddle wheel fits them. It asks nvidia-smi, so that it needs no working Paddle."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from typing import NamedTuple

INSTALL = "install paddlepaddle-gpu 3.3.1 for your card and driver, as Paddle's installation guide describes"


class Card(NamedTuple):
    name: str
    capability: int  # as 86 for 8.6
    driver_cuda: int | None  # the newest major version of CUDA that its driver runs

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.capability / 10:.1f})"


def visible() -> list[Card]:
    listing = _ask("--query-gpu=index,uuid,name,compute_cap", "--format=csv,noheader")
    rows = re.findall(r"(?m)^(\d+), (\S+), (.+), (\d+)\.(\d)$", listing)
    driver = re.search(r"CUDA Version: (\d+)", _ask()) if rows else None
    return [
        Card(name, int(major + minor), int(driver[1]) if driver else None)
        for index, uuid, name, major, minor in rows
        if _is_chosen(index, uuid)
    ]


def misfits(cards: Sequence[Card], cuda: str, architectures: Sequence[int]) -> Iterator[str]:
    """What a wheel for that version of CUDA lacks here, each with its remedy. A CPU wheel lacks nothing."""
    for card in dict.fromkeys(cards) if cuda else ():
        # Compiled code runs on later cards of its own major version only.
        fits = any(
            built // 10 == card.capability // 10 and built <= card.capability for built in architectures
        )
        if architectures and not fits:
            listed = ", ".join(f"{built / 10:.1f}" for built in architectures)
            yield f"a Paddle that runs on {card}: this wheel has code for {listed}. Uninstall it, and {INSTALL}."
        if card.driver_cuda is not None and card.driver_cuda < int(cuda.partition(".")[0]):
            yield (
                f"a driver for CUDA {cuda}, which this wheel needs: that of {card.name} runs CUDA {card.driver_cuda}. "
                f"Update the driver, or {INSTALL}."
            )


def _is_chosen(index: str, uuid: str) -> bool:
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or "MIG-" in chosen:
        return True
    return any(
        word == index or (word.startswith("GPU-") and uuid.startswith(word)) for word in chosen.split(",")
    )


def _ask(*options: str) -> str:
    try:
        return subprocess.run(
            ["nvidia-smi", *options], capture_output=True, text=True, errors="replace", timeout=60
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
