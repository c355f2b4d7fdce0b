# but for code that was built with --offload-compress, which takes zstandard.
"""Lists the code for AMD GPUs in a library, without loading it.

hipcc puts one bundle for each source file into the section .hip_fatbin, at a multiple of 4096.
"""

from __future__ import annotations

import importlib
import io
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .fatbin import MissingDecompressorError, read, sections

_HEADER = struct.Struct("<24sQ")  # magic, number of entries
_ENTRY = struct.Struct(
    "<QQQ"
)  # the code's offset and size, and the length of the name that follows
_PACKED = struct.Struct("<4sHH")  # magic, version, method; then, by version, the size of it all
_PACKED_SIZE = {2: struct.Struct("<8xI12x"), 3: struct.Struct("<8xQ16x")}
_MOST = 2**18  # bytes that hold the start of any bundle, compressed or not


def _entries(start: bytes) -> Iterator[tuple[str, int]]:
    """Each entry's name, and where its code ends."""
    file, at = io.BytesIO(start), _HEADER.size
    magic, count = read(file, _HEADER, 0)
    if magic != b"__CLANG_OFFLOAD_BUNDLE__" or not count:
        raise ValueError("damaged bundle of AMD code")
    for _ in range(count):
        offset, size, length = read(file, _ENTRY, at)
        at += _ENTRY.size + length
        yield start[at - length : at].decode(errors="replace"), offset + size


def _unpacked(data: bytes, method: int) -> bytes:
    try:
        if method == 0:
            return zlib.decompressobj().decompress(data, _MOST)
        return bytes(importlib.import_module("zstandard").open(io.BytesIO(data)).read(2**14))
    except ImportError:
        raise MissingDecompressorError("zstandard") from None
    except Exception as error:
        raise ValueError(f"cannot unpack a bundle of AMD code: {error}") from None


def _bundle(file: BinaryIO, at: int) -> tuple[set[str], int]:
    """Its archs, and its size."""
    magic, version, method = read(file, _PACKED, at)
    file.seek(at)
    start, size = file.read(_MOST), 0
    if magic == b"CCOB" and version in _PACKED_SIZE:
        (size,) = read(file, _PACKED_SIZE[version], at)
        start = _unpacked(start[_PACKED_SIZE[version].size : size], method)
    entries = dict(_entries(start))
    names = (re.search(r"-(gfx[\w-]+?)(:|$)", name, re.ASCII) for name in entries)
    return {name[1] for name in names if name}, size or max(_HEADER.size, *entries.values())


def bundles(path: Path) -> list[set[str]]:
    """For each bundle, its archs, such as gfx90a. Raises ValueError if the file is damaged."""
    found = []
    with path.open("rb") as file:
        at, end = dict(sections(file)).get(b".hip_fatbin", (0, 0))
        while at + _HEADER.size <= end:
            archs, size = _bundle(file, at)
            if at + size > end:
                raise ValueError(f"damaged bundle of AMD code at byte {at}")
            found.append(archs)
            at += -(-size // 4096) * 4096
            if at + _HEADER.size <= end and not any(read(file, _PACKED, at)[0]):
                at += 4096  # a closing zero byte has spilled over
    return found
