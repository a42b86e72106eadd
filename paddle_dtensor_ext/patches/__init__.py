"""install(): this package's behaviour behind Paddle's own names. Each module implements a row of `hooks`."""

from ..runtime import hooks, native
from . import functions, loading

__all__ = ["install", "uninstall"]


def install() -> None:
    """Put this package's functions behind Paddle's names, in every module that has them. Twice is harmless.

    It copies and communicates nothing. Call it on every rank. Dense tensors behave as before.

    >>> dtx.install()
    >>> mesh = dist.ProcessMesh([0, 1], dim_names=["x"])
    >>> dtx.dtensor_to_local(dist.shard_tensor(paddle.arange(3), mesh, [dist.Shard(-1)])).tolist()
    [0, 1]
    >>> dtx.uninstall()
    """
    native.load()
    hooks.enable_all()


def uninstall() -> None:
    """Give Paddle its own functions back, and remove the names that `install` added. Tensors stay valid.

    >>> stock = dist.shard_tensor
    >>> dtx.install()
    >>> dtx.uninstall()
    >>> dist.shard_tensor is stock
    True
    """
    hooks.turn_off()
