"""Where the members of an uncompressed zip archive lie, found with few reads."""

from __future__ import annotations

import collections
import io
import struct
import zipfile
import zlib

from ....errors import CheckpointError
from ...files import DataFile, FileError, damaged
from ...limits import MAX_HEADER_BYTES, brief
from ...pickles.unpickling import Read
from ...tensors.strided import Storage

ZIP_START = b"PK\x03\x04"
# Of a member's own header: the signature, and the lengths of the name and the padding that follow it.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class ReadAhead:
    """Reads at least `block` bytes at a time and keeps the last few, since each read may be a request."""

    def __init__(self, file: DataFile, block: int) -> None:
        self.file = file
        self.block = block
        self._kept: collections.deque[tuple[int, bytearray]] = collections.deque(maxlen=4)

    def kept(self, offset: int, count: int) -> bytearray | None:
        for start, data in self._kept:
            if start <= offset and offset + count <= start + len(data):
                return data[offset - start : offset - start + count]
        return None

    def read(self, offset: int, count: int) -> bytearray:
        count = max(min(count, self.file.size - offset), 0)
        if (data := self.kept(offset, count)) is None:
            self._kept.append((offset, block := self.file.read(offset, count + self.block)))
            data = block[:count]
        return data


class _Window(io.RawIOBase):
    """A range of a file, as the seekable stream that `zipfile` takes."""

    def __init__(self, reader: ReadAhead, start: int, size: int) -> None:
        self._reader, self._start, self._size = reader, start, size
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(self._size - self._position, 0)
        count = left if size is None or size < 0 else min(size, left)
        if count > MAX_HEADER_BYTES:
            raise CheckpointError(f"its zip directory is over the limit of {MAX_HEADER_BYTES:,} bytes")
        data = bytes(self._reader.read(self._start + self._position, count))
        self._position += count
        return data


class Member(Storage):
    """Its data follows its own header, whose length the archive's directory does not give."""

    def __init__(self, file: DataFile, entry: zipfile.ZipInfo, header: int, limit: int) -> None:
        self.file, self.nbytes = file, entry.file_size
        self.name, self.checksum = entry.filename, entry.CRC
        self._raw_name = entry.orig_filename.encode("utf-8" if entry.flag_bits & _UTF8_NAME else "cp437")
        self.header, self.header_bytes = header, _LOCAL_HEADER.size + len(self._raw_name)
        self._limit = limit
        self._start: int | None = None

    def start(self, read: Read | None = None) -> int:
        if self._start is None:
            header = bytes((read or self.file.read)(self.header, self.header_bytes))
            signature, name_bytes, padding = _LOCAL_HEADER.unpack_from(header)
            start = self.header + self.header_bytes + padding
            if (
                (signature, name_bytes) != (ZIP_START, len(self._raw_name))
                or not header.endswith(self._raw_name)
                or start + self.nbytes > self._limit
            ):
                self.file.check()
                raise damaged(self.file.path, f"{brief(self.name)} is not where the zip directory puts it")
            self._start = start
        return self._start


class Archive:
    """The archive in bytes `start` to `stop` of a file. Use it under `blaming`."""

    def __init__(self, reader: ReadAhead, start: int, stop: int) -> None:
        self._reader, self._start = reader, start
        tail = max(stop - reader.block, start)
        reader.read(tail, stop - tail)
        try:
            with zipfile.ZipFile(_Window(reader, start, stop - start)) as archive:
                entries = archive.infolist()
        except CheckpointError:
            raise
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError, struct.error):
            raise CheckpointError(
                f"the zip archive that ends at byte {stop:,} has no sound directory, as when it is truncated"
            ) from None
        self.entries = {entry.filename: entry for entry in entries}
        offsets = sorted(entry.header_offset for entry in entries)
        self._next = dict(zip(offsets, [*offsets[1:], stop - start], strict=False))
        if not len(entries) == len(self.entries) == len(self._next):
            raise CheckpointError("its zip directory lists a member twice")
        if offsets and not 0 <= offsets[0] <= offsets[-1] < stop - start:
            raise CheckpointError("its zip directory puts a member outside the archive")

    def member(self, name: str) -> Member:
        """This reads nothing."""
        file, entry = self._reader.file, self.entries.get(name)
        if entry is None:
            raise CheckpointError(f"its zip archive lacks {brief(name)}")
        if entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & _ENCRYPTED:
            raise FileError(
                f"{file.path} holds {brief(name)} compressed or encrypted, which torch.save never does, so it "
                "cannot be read in parts. Unpack the archive and pack it again with `zip -0 -r`."
            )
        header, limit = self._start + entry.header_offset, self._start + self._next[entry.header_offset]
        member = Member(file, entry, header, limit)
        if entry.compress_size != member.nbytes or header + member.header_bytes + member.nbytes > limit:
            raise CheckpointError(f"its zip directory gives {brief(name)} a size that does not fit")
        if self._reader.kept(header, member.header_bytes):
            member.start(self._reader.read)
        return member

    def checked_bytes(self, member: Member) -> bytearray:
        data = self._reader.read(member.start(self._reader.read), member.nbytes)
        # PyTorch can be told not to compute checksums, and then writes zero.
        if member.checksum and zlib.crc32(data) != member.checksum:
            raise CheckpointError(f"{brief(member.name)} fails its checksum")
        return data
