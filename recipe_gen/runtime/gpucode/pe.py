"""The sections of a Windows library, and the DLLs that it cannot load without."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from .fatbin import LINKED_SECTION, RELOCATABLE_SECTION, unpack_at

_DOS_HEADER = struct.Struct("<60xI")  # where the PE header is
# signature, number of sections, size of the optional header, its magic, the import table's address
_HEADER = struct.Struct("<4s2xH12xH2xH118xI")
_FIXED_HEADER_SIZE = 24
_MAGIC_64_BITS = 0x20B
_SECTION = struct.Struct("<8sIIII16x")  # name; size and address in memory, and then in the file
_IMPORT = struct.Struct("<12xI4x")  # the address of a DLL's name
_MAX_PATH = 260
# PE cuts a section's name to eight bytes. These are the names in ELF.
_ELF_NAMES = {
    b".rdata": b".rodata",
    b".hip_fat": b".hip_fatbin",
    LINKED_SECTION[:8]: LINKED_SECTION,
    RELOCATABLE_SECTION[:8]: RELOCATABLE_SECTION,
}


class _Section(NamedTuple):
    name: bytes
    address: int
    offset: int
    size: int


def _read_headers(file: BinaryIO) -> tuple[list[_Section], int]:
    """The sections, and the address of the import table, which is 0 if there is none."""
    (start,) = unpack_at(file, _DOS_HEADER, 0)
    signature, count, optional_size, magic, import_table = unpack_at(file, _HEADER, start)
    if signature != b"PE\0\0" or magic != _MAGIC_64_BITS:
        raise ValueError("not a 64-bit Windows library")
    first_row = start + _FIXED_HEADER_SIZE + optional_size
    table = []
    for index in range(count):
        row = unpack_at(file, _SECTION, first_row + index * _SECTION.size)
        name, memory_size, address, file_size, offset = row
        table.append(_Section(name.rstrip(b"\0"), address, offset, min(memory_size, file_size)))
    return table, import_table


def _file_offset(table: list[_Section], address: int) -> int:
    for section in table:
        if section.address <= address < section.address + section.size:
            return section.offset + address - section.address
    raise ValueError("an address lies outside every section")


def sections(file: BinaryIO) -> Iterator[tuple[bytes, tuple[int, int]]]:
    table, _ = _read_headers(file)
    for name, _, offset, size in table:
        yield _ELF_NAMES.get(name, name), (offset, offset + size)


def needed_dlls(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        table, import_table = _read_headers(file)
        if not import_table:
            return
        for offset in itertools.count(_file_offset(table, import_table), _IMPORT.size):
            (name_address,) = unpack_at(file, _IMPORT, offset)
            if not name_address:
                return
            file.seek(_file_offset(table, name_address))
            yield file.read(_MAX_PATH).partition(b"\0")[0].decode(errors="replace")
