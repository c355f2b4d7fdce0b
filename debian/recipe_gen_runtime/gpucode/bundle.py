"""Lists the code for AMD GPUs in a library, without loading it.

hipcc puts one bundle for each source file into the section .hip_fatbin, at a multiple of 4096.
"""

from __future__ import annotations

import importlib
import io
import re
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

from .fatbin import MissingDecompressorError, sections, unpack_at

_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_HEADER = struct.Struct("<24sQ")  # magic, number of entries
_ENTRY = struct.Struct("<QQQ")  # the code's offset and size, the length of the name that follows
_ARCH_IN_NAME = re.compile(r"-(gfx[\w-]+?)(:|$)", re.ASCII)
_ALIGNMENT = 4096
_MAX_HEAD = 2**18  # bytes that hold the entries of any bundle, compressed or not

_COMPRESSED_MAGIC = b"CCOB"
_COMPRESSED_START = struct.Struct("<4sHH")  # magic, version, method
# By version: the whole header, of which only the bundle's size is read.
_COMPRESSED_HEADERS = {2: struct.Struct("<8xI12x"), 3: struct.Struct("<8xQ16x")}
_ZLIB_METHOD = 0


def _entry_ends(head: bytes) -> dict[str, int]:
    """Where the code of each entry ends, by the entry's name."""
    file = io.BytesIO(head)
    magic, count = unpack_at(file, _HEADER, 0)
    if magic != _MAGIC or not count:
        raise ValueError("damaged bundle of AMD code")
    ends = {}
    offset = _HEADER.size
    for _ in range(count):
        code_start, code_size, name_length = unpack_at(file, _ENTRY, offset)
        name_start = offset + _ENTRY.size
        offset = name_start + name_length
        ends[head[name_start:offset].decode(errors="replace")] = code_start + code_size
    return ends


def _decompress_head(data: bytes, method: int) -> bytes:
    try:
        if method == _ZLIB_METHOD:
            return zlib.decompressobj().decompress(data, _MAX_HEAD)
        return bytes(importlib.import_module("zstandard").open(io.BytesIO(data)).read(2**14))
    except ImportError:
        raise MissingDecompressorError("zstandard") from None
    except Exception as error:
        raise ValueError(f"cannot unpack a bundle of AMD code: {error}") from None


def _read_bundle(file: BinaryIO, offset: int) -> tuple[set[str], int]:
    """Its archs, and its size in the file."""
    magic, version, method = unpack_at(file, _COMPRESSED_START, offset)
    file.seek(offset)
    head = file.read(_MAX_HEAD)
    compressed_size = 0
    if magic == _COMPRESSED_MAGIC and version in _COMPRESSED_HEADERS:
        header = _COMPRESSED_HEADERS[version]
        (compressed_size,) = unpack_at(file, header, offset)
        head = _decompress_head(head[header.size : compressed_size], method)
    ends = _entry_ends(head)
    archs = {match[1] for match in map(_ARCH_IN_NAME.search, ends) if match}
    return archs, compressed_size or max(_HEADER.size, *ends.values())


def bundles(path: Path) -> list[set[str]]:
    """For each bundle, its archs, such as gfx90a. Raises ValueError if the file is damaged."""
    arch_sets = []
    with path.open("rb") as file:
        offset, end = dict(sections(file)).get(b".hip_fatbin", (0, 0))
        while offset + _HEADER.size <= end:
            archs, size = _read_bundle(file, offset)
            if offset + size > end:
                raise ValueError(f"damaged bundle of AMD code at byte {offset}")
            arch_sets.append(archs)
            offset += (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
            if offset + _HEADER.size <= end:
                next_magic, _, _ = unpack_at(file, _COMPRESSED_START, offset)
                if not any(next_magic):  # a closing zero byte has spilled into the next block
                    offset += _ALIGNMENT
    return arch_sets
