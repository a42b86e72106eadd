"""Which of the PyTorch files in a folder hold the model."""

import re
from collections.abc import Sequence

from ...files import FileError
from ...paths import Place
from .archive import ZIP_START

_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_WEIGHTS = ("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin")
_SHARD_NAME = re.compile(r"(.+)-[0-9]+-of-0*([2-9]|[1-9][0-9]+)\.bin")
_INDEX = ".index.json"


def is_torch_zip(name: str, head: bytes | bytearray) -> bool:
    """Whether a file is worth trying: other zip archives lie beside checkpoints too."""
    return head.startswith(ZIP_START) and (name.endswith(_SUFFIXES) or b"/data.pkl" in head)


def without_companions(folder: Place, names: Sequence[str]) -> list[str]:
    """`names`, less a trainer's own files and the PyTorch form of what is also there as safetensors."""
    shard = next(filter(None, map(_SHARD_NAME.fullmatch, names)), None)
    if shard and not any(name.endswith((_INDEX, ".safetensors", ".pdparams", *_WEIGHTS)) for name in names):
        raise FileError(
            f"{folder / shard[1]}.bin{_INDEX} is missing, and without it {shard[0]} is only a part of the "
            "tensors. Copy or download the index too."
        )
    kept = [name for name in names if name != "training_args.bin" and not _has_safetensors(name, names)]
    weights = [name for name in kept if name in _WEIGHTS]
    for name in weights:
        if name + _INDEX in kept:
            raise FileError(
                f"{folder} holds several checkpoints ({name}, {name}{_INDEX}). Give the path of one."
            )
    # Beside the weights, the other PyTorch files are the optimizer, the scheduler and the like.
    return [
        name for name in kept if not weights or name in weights or not name.endswith((*_SUFFIXES, ".pkl"))
    ]


def _has_safetensors(name: str, names: Sequence[str]) -> bool:
    stem, _, suffix = name.removesuffix(_INDEX).rpartition(".")
    return suffix == "bin" and (f"{stem}.safetensors" in names or f"{stem}.safetensors{_INDEX}" in names)
