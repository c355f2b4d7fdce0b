"""Reads the fatbin format, in which nvcc stores GPU code.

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

LINKED_SECTION = b".nv_fatbin"
RELOCATABLE_SECTION = b"__nv_relfatbin"
MAGIC = b"\x50\xed\x55\xba"
ELF64_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian

# magic; the section table's offset, row size and length; the index of the section of names
_ELF_HEADER = struct.Struct("<6s34xQ10xHHH")
_ELF_SECTION = struct.Struct("<I20xQQ")  # name, offset, size
_ELF_SECTION_NAME = struct.Struct("16s")

_HEADER = struct.Struct("<4s2xHQ")  # magic, header size, size of the entries
# kind, header size, payload size, compressed size, arch, flags
_ENTRY = struct.Struct("<H2xIQI8xI8xQ")
_UNPACKED_SIZE = struct.Struct("<56xQ")
# By an entry's kind: PTX and machine code. No GPU runs the other kinds, such as LTO's.
_TARGET_PREFIXES = {1: "compute", 2: "sm"}
# An entry's flags
_ZLIB = 1 << 12
_LZ4 = 1 << 13
_ZSTD = 1 << 15
_SCRAMBLED = 1 << 16
_ARCH_SPECIFIC = 1 << 20
_FAMILY_SPECIFIC = 1 << 21

_MAX_PADDING = 2**16  # zero bytes that the linker may put between fatbins
_MAX_CODE_SIZE = 2**30  # bytes of one target's code
_SEEK_LOCK = threading.Lock()  # threads share a file, and Windows has no pread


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


def unpack_at(file: BinaryIO, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
    try:
        file.seek(offset)
        return layout.unpack(file.read(layout.size))
    except (struct.error, OverflowError, OSError):
        raise ValueError("the file is truncated or damaged") from None


def sections(file: BinaryIO) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """The name of each section of an ELF or PE file, with its start and end."""
    magic, table, row_size, count, names_index = unpack_at(file, _ELF_HEADER, 0)
    if magic.startswith(b"MZ"):
        # Only a recipe for Windows carries this reader.
        yield from importlib.import_module(".pe", __package__).sections(file)
        return
    if magic != ELF64_MAGIC:
        raise ValueError("not a 64-bit little-endian ELF file")
    _, names_start, _ = unpack_at(file, _ELF_SECTION, table + names_index * row_size)
    for index in range(count):
        name_offset, start, size = unpack_at(file, _ELF_SECTION, table + index * row_size)
        (name,) = unpack_at(file, _ELF_SECTION_NAME, names_start + name_offset)
        yield name.partition(b"\0")[0], (start, start + size)


def _arch_suffix(flags: int) -> str:
    if flags & _ARCH_SPECIFIC:
        return "a"
    if flags & _FAMILY_SPECIFIC:
        return "f"
    return ""


def _entries(file: BinaryIO, offset: int, end: int) -> Iterator[Entry]:
    while offset < end:
        kind, header_size, size, packed_size, arch, flags = unpack_at(file, _ENTRY, offset)
        start = offset + header_size
        if header_size < _ENTRY.size or start + size > end or not 10 <= arch < 1000:
            raise ValueError(f"damaged fatbin entry at byte {offset}")
        if kind in _TARGET_PREFIXES:
            target = f"{_TARGET_PREFIXES[kind]}_{arch}{_arch_suffix(flags)}"
            if flags & (_LZ4 | _ZSTD):
                (unpacked_size,) = unpack_at(file, _UNPACKED_SIZE, offset)
                yield Entry(target, start, min(packed_size, size), flags, unpacked_size)
            else:
                yield Entry(target, start, size, flags, size)
        offset = start + size


def scan(file: BinaryIO, offset: int, end: int) -> Iterator[list[Entry]]:
    """The entries of each fatbin in a stretch of a file. Raises ValueError if it is damaged."""
    limit = min(end, os.fstat(file.fileno()).st_size)
    padding = 0
    while offset < end:
        magic, header_size, size = unpack_at(file, _HEADER, offset)
        if not any(magic) and padding < _MAX_PADDING:
            offset += len(magic)
            padding += len(magic)
            continue
        start = offset + header_size
        if magic != MAGIC or header_size < _HEADER.size or start + size > limit:
            raise ValueError(f"damaged fatbin at byte {offset}")
        yield list(_entries(file, start, start + size))
        offset = start + size
        padding = 0


def read_code(file: BinaryIO, entry: Entry) -> bytes | None:
    """The cubin or PTX, or None if it is packed in a way that only the driver can read."""
    if entry.flags & (_ZLIB | _SCRAMBLED) or entry.unpacked_size > _MAX_CODE_SIZE:
        return None
    with _SEEK_LOCK:
        file.seek(entry.start)
        data = file.read(entry.size)
    try:
        if entry.flags & _LZ4:
            data = importlib.import_module("lz4.block").decompress(data, entry.unpacked_size)
        elif entry.flags & _ZSTD:
            decompressor = importlib.import_module("zstandard").ZstdDecompressor()
            data = decompressor.stream_reader(data).read(entry.unpacked_size)
    except ImportError:
        raise MissingDecompressorError("lz4" if entry.flags & _LZ4 else "zstandard") from None
    except Exception as error:  # each decompressor has exceptions of its own
        raise ValueError(f"damaged {entry.target} at byte {entry.start}: {error}") from None
    return data


def fatbins(path: Path) -> list[set[str]]:
    """The targets of each fatbin. Relocatable ones count only until they are linked."""
    with path.open("rb") as file:
        spans = dict(sections(file))
        start, end = spans.get(LINKED_SECTION) or spans.get(RELOCATABLE_SECTION, (0, 0))
        return [{entry.target for entry in entries} for entries in scan(file, start, end)]
