"""What torch.save wrote before 1.6: five pickles in a row, and then each storage behind its length."""

from ....errors import CheckpointError
from ...files import DataFile, damaged
from ...limits import brief
from ...pickles.unpickling import Unpickled, is_pickle, unpickle_part
from ...tensors.strided import Storage
from .archive import ReadAhead
from .dialect import TorchDialect

# The first pickle is this number, and the second the version.
_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_VERSION = 1001
_LENGTH_BYTES = 8


def is_legacy(head: bytes | bytearray) -> bool:
    return is_pickle(head) and _MAGIC in head[:24]


class _Record(Storage):
    def __init__(self, file: DataFile, offset: int, nbytes: int, count: int) -> None:
        self.file, self.nbytes = file, nbytes
        self._offset, self._count = offset, count
        self._is_checked = False

    def start(self) -> int:
        if not self._is_checked:
            if int.from_bytes(self.file.read(self._offset, _LENGTH_BYTES), "little") != self._count:
                self.file.check()
                raise damaged(self.file.path, f"the storage at byte {self._offset:,} has the wrong length")
            self._is_checked = True
        return self._offset + _LENGTH_BYTES


def read_legacy(reader: ReadAhead, start: int, stop: int) -> Unpickled:
    """Its numbers are little-endian, whatever machine wrote them."""
    dialect, pickles = TorchDialect(reader.file), []
    for _ in range(5):
        pickles.append(unpickle_part(dialect, reader.read, start, stop))
        start = pickles[-1].stop
    _, version, _, content, order = pickles
    if version.root != _VERSION:
        raise CheckpointError(f"it gives the version {brief(version.root)} of torch.save's old format")
    keys = order.root
    if not (
        isinstance(keys, list)
        and all(isinstance(key, str) for key in keys)
        and sorted(keys) == sorted(dialect.sizes)
    ):
        raise CheckpointError("it does not list the storages that its tensors use")
    records: dict[str, Storage] = {}
    for key in keys:
        nbytes = dialect.sizes[key]
        records[key] = _Record(reader.file, start, nbytes, nbytes // dialect.elements[key].itemsize)
        start += _LENGTH_BYTES + nbytes
    if start != stop:
        fault = "is truncated" if stop < start else "goes on after its last storage"
        raise CheckpointError(f"it {fault}, with {stop:,} bytes instead of {start:,}")
    dialect.find = records.__getitem__
    return content
