"""The sections of a Windows library, and the DLLs that it cannot load without."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from .fatbin import RELOCATABLE, WHOLE, read

_START = struct.Struct("<60xI")  # where the header is
# signature, number of sections, size of the optional header, its magic; the import table's address
_HEADER = struct.Struct("<4s2xH12xH2xH118xI")
_FIXED_PART, _64_BITS = 24, 0x20B
_SECTION = struct.Struct("<8sIIII16x")  # name; size and address in memory, and then in the file
_IMPORT = struct.Struct("<12xI4x")  # the address of a DLL's name
# A name here has eight bytes. These are what ELF calls them.
_NAMES = {b".rdata": b".rodata", **{n[:8]: n for n in (WHOLE, RELOCATABLE, b".hip_fatbin")}}


def _tables(file: BinaryIO) -> tuple[list[tuple[bytes, int, int, int]], int]:
    (at,) = read(file, _START, 0)
    signature, count, optional, magic, imports = read(file, _HEADER, at)
    if (signature, magic) != (b"PE\0\0", _64_BITS):
        raise ValueError("not a 64-bit Windows library")
    first = at + _FIXED_PART + optional
    rows = (read(file, _SECTION, first + index * _SECTION.size) for index in range(count))
    return [(row[0].rstrip(b"\0"), row[2], row[4], min(row[1], row[3])) for row in rows], imports


def sections(file: BinaryIO) -> Iterator[tuple[bytes, tuple[int, int]]]:
    for name, _, start, size in _tables(file)[0]:
        yield _NAMES.get(name, name), (start, start + size)


def needed(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        rows, imports = _tables(file)

        def place(address: int) -> int:
            return next(start + address - a for _, a, start, n in rows if a <= address < a + n)

        for at in itertools.count(place(imports), _IMPORT.size) if imports else ():
            if not (name := read(file, _IMPORT, at)[0]):
                return
            file.seek(place(name))
            yield file.read(260).partition(b"\0")[0].decode(errors="replace")
