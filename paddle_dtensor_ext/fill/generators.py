"""Paddle's random generators, and their state as plain values."""

from typing import Any

from paddle.base import core

from ..errors import UnsupportedError
from ..runtime import version

_CPU = -1


def plain_state(state: Any) -> tuple[Any, ...]:
    """The engine's text comes as a list of its characters' codes, which is four times as long."""
    parts = state.__getstate__()
    if parts[0] == _CPU and not isinstance(parts[-1], list):
        raise UnsupportedError(
            f"Paddle {version.NAME} does not give out the position of its CPU generator. Use Paddle 3, or leave "
            "the generator out of the state and seed it from the step."
        )
    return tuple(bytes(part) if isinstance(part, list) else part for part in parts)


def state_from(plain: tuple[Any, ...]) -> Any:
    state = core.GeneratorState.__new__(core.GeneratorState)
    state.__setstate__(tuple(list(part) if isinstance(part, bytes) else part for part in plain))
    return state
