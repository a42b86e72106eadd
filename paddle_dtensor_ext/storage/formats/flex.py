"""PaddleFormers' flex_checkpoint: a `.distcp` folder each for the model, the moments and the master weights.

It opens with the keys of a unified checkpoint, so that a load finds an optimizer's state in both alike.

A weight that `model_state` lacks, as after a zero-cost save, is its master weight. The optimizer's two folders must
be there both or neither.
"""

from collections.abc import Callable, Sequence

from ..contents import Checkpoint, merged
from ..files import FileError
from ..paths import Place
from . import distcp
from .hub import open_data_file

_MODEL, _OPTIMIZER, _MASTERS = "model_state", "optimizer_state", "master_weight"
_MASTER_PREFIX = "master_weights."
_SCHEDULER = "scheduler.pdparams"
# How each folder's keys are renamed: "fc.weight.moment1_0" and "fc.weight.w_0" belong to "fc.weight".
_RENAMES: dict[str, Callable[[str], str]] = {
    _MODEL: str,
    _OPTIMIZER: lambda key: "/".join(key.rsplit(".", 1)),
    _MASTERS: lambda key: _MASTER_PREFIX + key.removesuffix(".w_0"),
}


def open_flex(
    folder: Place, names: Sequence[str], names_in: Callable[[Place], list[str]]
) -> Checkpoint | None:
    """None if the folder is not of this format. `names_in` lists a folder."""
    if _MODEL not in names or not _holds_distcp(folder / _MODEL, names_in):
        return None
    parts = []
    for name in _RENAMES if _OPTIMIZER in names or _MASTERS in names else [_MODEL]:
        metadata = distcp.newest_metadata(folder / name, names_in(folder / name)) if name in names else None
        if metadata is None:
            # The trainer writes all three, even without master weights; the parameters must not stand in for them.
            raise FileError(
                f"{folder / name} is missing or empty, so the optimizer's state is incomplete. Copy it too, or "
                f"open {folder / _MODEL} for the weights alone."
            )
        parts.append(("", _renamed(distcp.open_distcp(metadata), _RENAMES[name])))
    if _SCHEDULER in names:
        parts.append(("LR_Scheduler.", open_data_file(folder / _SCHEDULER)))
    checkpoint = merged(str(folder), parts)
    # A zero-cost save leaves out each parameter that has a master weight, and the trainer rounds that instead.
    masters = {key.removeprefix(_MASTER_PREFIX): each for key, each in checkpoint.items()}
    checkpoint.replace({key: master for key, master in masters.items() if key not in checkpoint})
    checkpoint.format = "flex_checkpoint"
    return checkpoint


def _holds_distcp(path: Place, names_in: Callable[[Place], list[str]]) -> bool:
    try:
        names = names_in(path)
    except FileError:  # It may be a file of that name.
        return False
    return distcp.newest_metadata(path, names) is not None


def _renamed(part: Checkpoint, rename: Callable[[str], str]) -> Checkpoint:
    """Without Paddle's internal names, which no key here needs and which cost a look into every data file."""
    tensors = {rename(key): tensor for key, tensor in part.items()}
    if len(tensors) < len(part):
        raise FileError(f"{part.path} has keys that a flex_checkpoint does not. Open its folder alone.")
    return Checkpoint(part.path, part.format, tensors)
