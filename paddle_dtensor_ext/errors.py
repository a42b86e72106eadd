"""Every error that the package raises."""

import contextlib
from collections.abc import Iterator


class DTensorError(Exception):
    """Base of every error that the package raises. The message gives the function, the cause and the remedy.

    >>> try:
    ...     dtx.reshard(paddle.ones([2]), dist.ProcessMesh([0]), [dist.Replicate()])
    ... except dtx.DTensorError as error:
    ...     print(error)
    reshard: expected a DistTensor, but got a dense tensor of shape [2]. Make one with ...
    """


class ArgumentError(DTensorError, ValueError):
    """An argument has a value that the function cannot take."""


class ArgumentTypeError(ArgumentError, TypeError, AssertionError):
    """An argument has the wrong type. Stock Paddle raises any of the three bases for this."""


class LayoutError(ArgumentError, AssertionError):
    """Shapes, dtypes, meshes or placements do not fit together. Stock Paddle raises either base."""


class UnsupportedError(DTensorError, NotImplementedError):
    """The request is sound, but the installed Paddle or this package cannot carry it out exactly."""


class GradientError(DTensorError, RuntimeError):
    """A gradient cannot be computed exactly."""


class CommunicationError(DTensorError, RuntimeError):
    """Another rank is absent, dead, late or in a different call.

    >>> rows = dtx.shard_tensor(np.arange(4), dist.ProcessMesh([0, 1]), [dist.Shard(0)])
    >>> try:
    ...     dtx.full_tensor(rows)
    ... except dtx.CommunicationError as error:
    ...     print(error)
    full_tensor: this needs data from rank 1, but the job has only 1 process. ...
    """


class SetupError(DTensorError, RuntimeError):
    """Paddle, a compiler or the native module is missing or unfit."""


class CheckpointError(DTensorError, ValueError):
    """A checkpoint is missing, damaged, cannot be written, or does not fit its targets.

    >>> try:
    ...     dtx.checkpoint.open("nowhere")
    ... except dtx.CheckpointError as error:
    ...     print(error)
    nowhere is missing. ...
    """


def name_in(error: DTensorError, function: str) -> None:
    """Start the message with the innermost public function that the error passed through."""
    if not vars(error).get("named") and error.args:
        vars(error)["named"] = True
        if not str(error).startswith(function):
            error.args = (f"{function}: {error}",)


@contextlib.contextmanager
def about(subject: str, preposition: str = "in") -> Iterator[None]:
    """Say which of several tensors an error is about, if there is a `subject`."""
    try:
        yield
    except DTensorError as error:
        raise (type(error)(f"{preposition} {subject}, {error}") if subject else error) from None


@contextlib.contextmanager
def needing_paddle(name: str) -> Iterator[None]:
    """Around the import of what the public `name` needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        raise SetupError(
            f"{name} needs PaddlePaddle, which is not installed. Install paddlepaddle for CPUs or "
            "for GPUs paddlepaddle-gpu, as Paddle's installation guide describes."
        ) from error


def kind_of(value: object) -> str:
    """The type's name with its article, as in "an int"."""
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"
