"""Exit codes, and sizes and names as people read and type them."""

import argparse
import contextlib
import json
import re
from typing import Any

from ..storage import StoredTensor

SUCCESS, FINDING, FAULT = 0, 1, 2


def printable(text: str) -> str:
    """Keys come from files, and must not move the cursor or break a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{nbytes} B"


def type_text(tensor: StoredTensor) -> str:
    return f"{tensor.dtype.name}{list(tensor.shape)}"


def byte_count(text: str) -> int:
    if match := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([KMGT])(I?))?B?", text.strip().upper()):
        power = "KMGT".index(match[2]) + 1 if match[2] else 0
        if count := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return count
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")


def tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of zero or more")
    return float(text)


def json_object(text: str) -> dict[str, Any]:
    """Its error leaves the text out, which may hold a secret."""
    with contextlib.suppress(ValueError):
        if isinstance(options := json.loads(text), dict):
            return options
    raise argparse.ArgumentTypeError('expected a JSON object, such as {"anon": true}')
