# but for compressed code, which takes lz4 or zstandard.
"""Finds the GPU code in a library, without loading it.

nvcc puts one fatbin for each .cu file into the section .nv_fatbin. A fatbin is a header and then
entries, one for each target. Relocatable code goes into __nv_relfatbin, and what the device linker
makes of it into .nv_fatbin.
"""

from __future__ import annotations

import importlib
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

WHOLE, RELOCATABLE = b".nv_fatbin", b"__nv_relfatbin"
MAGIC = b"\x50\xed\x55\xba"
_FATBIN = struct.Struct("<4s2xHQ")  # magic, header size, size of the entries
# kind, header size, payload size, compressed size, arch, flags
_ENTRY = struct.Struct("<H2xIQI8xI8xQ")
_UNPACKED_SIZE = struct.Struct("<56xQ")
_ELF = struct.Struct("<6s34xQ10xHHH")  # magic; the section table's place, stride, length, names
_SECTION = struct.Struct("<I20xQQ")  # name, offset, size
_NAME = struct.Struct("16s")
_KINDS = {1: "compute", 2: "sm"}  # PTX and machine code. No GPU runs the others, such as LTO's.
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}
_ZLIB, _LZ4, _ZSTD, _SCRAMBLED = 1 << 12, 1 << 13, 1 << 15, 1 << 16
MAX_IMAGE = 2**30  # bytes of one target's code
_READING = threading.Lock()  # threads share a file, and Windows has no pread


class MissingDecompressorError(Exception):
    def __init__(self, package: str) -> None:
        super().__init__(
            f"compressed GPU code cannot be checked without the Python package {package}. "
            "Install it."
        )


class Entry(NamedTuple):
    target: str  # sm_90 for machine code, compute_90 for PTX
    start: int
    size: int
    flags: int
    unpacked_size: int


def read(file: BinaryIO, layout: struct.Struct, at: int) -> tuple[Any, ...]:
    try:
        file.seek(at)
        return layout.unpack(file.read(layout.size))
    except (struct.error, OverflowError, OSError):
        raise ValueError("the file is truncated or damaged") from None


def sections(file: BinaryIO) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """Each section's name, with where it starts and ends."""
    magic, table, stride, count, names_index = read(file, _ELF, 0)
    if magic.startswith(b"MZ"):  # only a recipe for Windows carries this reader
        yield from importlib.import_module(".pe", __package__).sections(file)
        return
    if magic != b"\x7fELF\x02\x01":
        raise ValueError("not a 64-bit little-endian ELF file")
    names = read(file, _SECTION, table + names_index * stride)[1]
    for index in range(count):
        name, start, size = read(file, _SECTION, table + index * stride)
        yield read(file, _NAME, names + name)[0].partition(b"\0")[0], (start, start + size)


def _entries(file: BinaryIO, at: int, end: int) -> Iterator[Entry]:
    while at < end:
        kind, header, payload, packed, arch, flags = read(file, _ENTRY, at)
        if header < _ENTRY.size or at + header + payload > end or not 10 <= arch < 1000:
            raise ValueError(f"damaged fatbin entry at byte {at}")
        if kind in _KINDS:
            suffix = next((letter for bit, letter in _SUFFIXES.items() if flags & bit), "")
            is_packed = flags & (_LZ4 | _ZSTD)
            size = min(packed, payload) if is_packed else payload
            unpacked = read(file, _UNPACKED_SIZE, at)[0] if is_packed else size
            yield Entry(f"{_KINDS[kind]}_{arch}{suffix}", at + header, size, flags, unpacked)
        at += header + payload


def between(file: BinaryIO, at: int, end: int) -> Iterator[list[Entry]]:
    """The fatbins in a stretch of a file. Raises ValueError if it is damaged."""
    length, padding = os.fstat(file.fileno()).st_size, 0
    while at < end:
        magic, header, size = read(file, _FATBIN, at)
        if not any(magic) and padding < 2**16:  # the linker's
            at, padding = at + len(magic), padding + len(magic)
            continue
        if magic != MAGIC or header < _FATBIN.size or at + header + size > min(end, length):
            raise ValueError(f"damaged fatbin at byte {at}")
        yield list(_entries(file, at + header, at + header + size))
        at, padding = at + header + size, 0


def content(file: BinaryIO, entry: Entry) -> bytes | None:
    """The cubin or PTX, or None if it is packed in a way that only the driver can read."""
    if entry.flags & (_ZLIB | _SCRAMBLED) or entry.unpacked_size > MAX_IMAGE:
        return None
    with _READING:
        file.seek(entry.start)
        data, size = file.read(entry.size), entry.unpacked_size
    try:
        if entry.flags & _LZ4:
            data = importlib.import_module("lz4.block").decompress(data, size)
        elif entry.flags & _ZSTD:
            unpacker = importlib.import_module("zstandard").ZstdDecompressor()
            data = unpacker.stream_reader(data).read(size)
    except ImportError:
        raise MissingDecompressorError("lz4" if entry.flags & _LZ4 else "zstandard") from None
    except Exception as error:  # each library has its own
        raise ValueError(f"damaged {entry.target} at byte {entry.start}: {error}") from None
    return data


def fatbins(path: Path) -> list[set[str]]:
    """The targets of each fatbin. Relocatable ones count only until they are linked."""
    with path.open("rb") as file:
        named = dict(sections(file))
        span = named.get(WHOLE) or named.get(RELOCATABLE, (0, 0))
        return [{entry.target for entry in entries} for entries in between(file, *span)]
