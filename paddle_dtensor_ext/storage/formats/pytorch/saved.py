"""What torch.save writes: a zip archive of one pickle, and a member for each storage that it names.

Any strides, byte order and device are read. Sparse, quantized, nested and meta tensors, DTensors and other objects
are skipped. The pickle's checksum is verified, up to 16 MiB, but not the tensors'.
"""

import functools

from ....errors import CheckpointError
from ...contents import UNREAD_TENSOR, Checkpoint
from ...files import DataFile, FileError, blaming
from ...limits import brief
from ...pickles.flattening import KEY_OF_A_BARE_TENSOR, Flattener
from ...pickles.pickled import Instance, PickledArray
from ...pickles.unpickling import Unpickled, unpickle_part
from .archive import ZIP_START, Archive, ReadAhead
from .dialect import TorchDialect
from .legacy import is_legacy, read_legacy

# Enough for the pickle, or the zip directory, of some hundreds of tensors.
_READ_AHEAD_BYTES = 64 << 10
# A longer pickle is mostly NumPy arrays, which stay in the file.
_MAX_CHECKED_PICKLE_BYTES = 16 << 20
_MAX_BYTE_ORDER_BYTES = 16


def is_torch_save(head: bytes | bytearray) -> bool:
    """Any zip archive passes: only its directory tells more."""
    return head.startswith(ZIP_START) or is_legacy(head)


def open_torch_save(file: DataFile) -> Checkpoint:
    with blaming(file.path):
        root, opcodes, _ = read_saved(ReadAhead(file, _READ_AHEAD_BYTES), 0, file.size)
        flat = Flattener(file.path, opcodes)
        if isinstance(root, dict | list | tuple):
            flat.add_items((), root.items() if isinstance(root, dict) else enumerate(root))
        elif isinstance(root, PickledArray) or (
            isinstance(root, Instance) and root.name.startswith(UNREAD_TENSOR)
        ):
            flat.add((KEY_OF_A_BARE_TENSOR,), root)
        else:
            kind = root.name if isinstance(root, Instance) else type(root).__name__
            raise FileError(
                f"{file.path} holds a pickled {brief(kind)}, not tensors by name. Open the weights' file. If "
                "this is a whole model, load it with PyTorch and save its state_dict()."
            )
    return Checkpoint(
        file.path, "torch.save", flat.tensors, flat.values, skipped=flat.skipped, value_paths=flat.paths
    )


def read_saved(reader: ReadAhead, start: int, stop: int) -> Unpickled:
    """The object that torch.save wrote to bytes `start` to `stop`. Call it under `blaming`."""
    if is_legacy(reader.read(start, min(stop - start, 64))):
        return read_legacy(reader, start, stop)
    archive = Archive(reader, start, stop)
    # The members lie in one folder, which is named after the file as it was first called.
    folders = [name.partition("/")[0] for name in archive.entries if name.partition("/")[2] == "data.pkl"]
    if len(folders) != 1:
        raise FileError(
            f"{reader.file.path} is a zip archive, but not of one torch.save: it has {len(folders) or 'no'} "
            "<folder>/data.pkl. Unpack it, and open the checkpoint that it holds."
        )
    (folder,) = folders
    dialect = TorchDialect(reader.file)
    dialect.find = functools.cache(lambda key: archive.member(f"{folder}/data/{key}"))
    pickled = archive.member(f"{folder}/data.pkl")
    if pickled.nbytes <= _MAX_CHECKED_PICKLE_BYTES:
        archive.checked_bytes(pickled)
    first = pickled.start(reader.read)
    content = unpickle_part(dialect, reader.read, first, first + pickled.nbytes)
    if content.stop < first + pickled.nbytes:
        raise CheckpointError(f"it goes on after its pickle ends at byte {content.stop:,}")
    dialect.big_endian = _is_big_endian(archive, f"{folder}/byteorder")
    return content


def _is_big_endian(archive: Archive, name: str) -> bool:
    """Older files do not say, and PyTorch too takes them for little-endian."""
    if name not in archive.entries:
        return False
    member = archive.member(name)
    order = archive.checked_bytes(member) if member.nbytes <= _MAX_BYTE_ORDER_BYTES else None
    if order not in (b"little", b"big"):
        raise CheckpointError("its byteorder is neither little nor big")
    return order == b"big"
