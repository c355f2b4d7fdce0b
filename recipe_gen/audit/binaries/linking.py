"""What the dynamic loader reads in an ELF file: its segments, needed libraries and symbols.

pyelftools is not used here: it takes 30 times as long for the tables of libtorch_cpu.so.
"""

import mmap
import struct
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from recipe_gen.runtime.gpucode.fatbin import ELF64_MAGIC

_MACHINES = {21: "ppc64le", 62: "x86_64", 183: "aarch64", 243: "riscv64"}

# OS ABI, type, machine; where the segment and section tables are, and their lengths
_HEADER = struct.Struct("<7xB8xHH12xQQ8xH2xH2x")
_SEGMENT = struct.Struct("<IIQQ8xQ8xQ")
_SECTION = struct.Struct("<4xI24xQ24x")  # type, size
_DYNAMIC_ENTRY = struct.Struct("<qQ")  # tag, value
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_RELOCATION_WORDS = 6  # its size, in words of 32 bits
_RELOCATION_SYMBOL_WORD = 3
_VERNEED = struct.Struct("<4xIII")  # library's name, first version, next library
_VERNAUX = struct.Struct("<4xHHII")  # flags, index, name, next version
_VERDEF = struct.Struct("<4xH6xII")  # index, where its Verdaux is, next version
_VERDAUX = struct.Struct("<I")  # name

# As in elf.h.
_ET_EXEC = 2
_PT_LOAD = 1
_PT_DYNAMIC = 2
_PT_GNU_STACK = 0x6474E551
_PF_X = 1
_SHT_DYNAMIC = 6
_SHT_DYNSYM = 11
_DT_NULL = 0
_DT_NEEDED = 1
_DT_PLTRELSZ = 2
_DT_HASH = 4
_DT_STRTAB = 5
_DT_SYMTAB = 6
_DT_RELA = 7
_DT_RELASZ = 8
_DT_STRSZ = 10
_DT_SONAME = 14
_DT_RPATH = 15
_DT_JMPREL = 23
_DT_RUNPATH = 29
_DT_RELR = 36
_DT_GNU_HASH = 0x6FFFFEF5
_DT_VERSYM = 0x6FFFFFF0
_DT_FLAGS_1 = 0x6FFFFFFB
_DT_VERDEF = 0x6FFFFFFC
_DT_VERNEED = 0x6FFFFFFE
_DF_1_NOOPEN = 0x40
_DF_1_PIE = 0x8000000
_STB_LOCAL = 0
_STB_WEAK = 2
_VER_FLG_WEAK = 2
_VERSYM_HIDDEN = 0x8000

_TABLES_AFTER_SYMBOLS = (_DT_HASH, _DT_STRTAB, _DT_RELA, _DT_JMPREL, _DT_GNU_HASH, _DT_VERSYM)
_FIRST_VERSION_INDEX = 2  # 0 and 1 stand for no version
_MAX_VERSIONS = 2**15  # an index has 15 bits
_MAX_TEXT = 2**29  # characters in all the names of one file, which may overlap


class Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    size: int  # in the file
    alignment: int


class Symbol(NamedTuple):
    name: str
    version: str = ""

    def __str__(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name


@dataclass(frozen=True, eq=False)
class Linking:
    machine: str
    os_abi: int
    loads: list[Segment]
    stack_is_executable: bool | None  # None if it does not say
    is_windows: bool = False  # the rules of glibc's loader, and `is_dynamic`, do not apply
    is_dynamic: bool = False  # not an object file, a static program or debugging data
    is_program: bool = False
    refuses_dlopen: bool = False
    has_packed_relocations: bool = False
    soname: str = ""
    needed: list[str] = field(default_factory=list)
    rpath: list[str] = field(default_factory=list)
    runpath: list[str] = field(default_factory=list)
    needed_versions: Mapping[str, list[str]] = field(default_factory=dict)  # by library
    defined_versions: Set[str] = frozenset()
    imports: list[Symbol] = field(default_factory=list)  # those that it cannot load without
    exports: Set[str] = frozenset()  # the names that serve an import with no version
    export_versions: Mapping[str, list[str]] = field(default_factory=dict)

    def defines(self, symbol: Symbol) -> bool:
        if symbol.version and symbol.name in self.export_versions:
            return symbol.version in self.export_versions[symbol.name]
        return symbol.name in self.exports


class _NeededVersion(NamedTuple):
    number: int  # the index by which symbols refer to it
    name: str
    library: str
    is_weak: bool


def _slice(data: mmap.mmap, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise ValueError("a table ends past the end of the file")
    return data[start : start + size]


def _rows(data: mmap.mmap, layout: struct.Struct, start: int, count: int) -> list[Any]:
    return list(layout.iter_unpack(_slice(data, start, count * layout.size)))


class _DynamicTables:
    """The tables that the dynamic segment points to."""

    def __init__(self, data: mmap.mmap, loads: list[Segment], dynamic: Segment) -> None:
        self._data = data
        self._loads = loads
        self._entries = []
        count = dynamic.size // _DYNAMIC_ENTRY.size
        for tag, value in _rows(data, _DYNAMIC_ENTRY, dynamic.offset, count):
            if tag == _DT_NULL:
                break
            self._entries.append((tag, value))
        self.tags = dict(self._entries)
        self._strings = self._table(_DT_STRTAB, self.tags.get(_DT_STRSZ, 0)).decode("latin-1")
        self._text_budget = _MAX_TEXT

    def _file_offset(self, tag: int) -> int:
        address = self.tags[tag]
        for load in self._loads:
            if load.address <= address < load.address + load.size:
                return int(load.offset + address - load.address)
        raise ValueError("a dynamic table lies outside every segment")

    def _table(self, tag: int, size: int) -> bytes:
        if tag not in self.tags or not size:
            return b""
        return _slice(self._data, self._file_offset(tag), size)

    def string(self, start: int) -> str:
        end = self._strings.find("\0", start)
        self._text_budget -= end - start
        if end < 0 or self._text_budget < 0:
            raise ValueError("a name runs past the end of the string table")
        return self._strings[start:end]

    def file_names(self, wanted_tag: int) -> list[str]:
        names = (self.string(value) for tag, value in self._entries if tag == wanted_tag)
        return [name.encode("latin-1").decode(errors="replace") for name in names]

    def folders(self, tag: int) -> list[str]:
        search_path = ":".join(self.file_names(tag))
        return [folder for folder in search_path.split(":") if folder]

    def _linked_list(self, layout: struct.Struct, offset: int) -> Iterator[tuple[int, Any]]:
        """Each record's offset and fields. Its last field is the distance to the next record."""
        for _ in range(_MAX_VERSIONS):
            *fields, step = layout.unpack_from(self._data, offset)
            yield offset, fields
            if not step:
                return
            offset += step
        raise ValueError("a list of symbol versions has no end")

    def needed_versions(self) -> Iterator[_NeededVersion]:
        if _DT_VERNEED not in self.tags:
            return
        seen = set()
        for start, (library, first) in self._linked_list(_VERNEED, self._file_offset(_DT_VERNEED)):
            for offset, (flags, index, name) in self._linked_list(_VERNAUX, start + first):
                if offset in seen:
                    raise ValueError("two lists of symbol versions overlap")
                seen.add(offset)
                is_weak = bool(flags & _VER_FLG_WEAK)
                yield _NeededVersion(index, self.string(name), self.string(library), is_weak)

    def defined_versions(self) -> dict[int, str]:
        if _DT_VERDEF not in self.tags:
            return {}
        versions = {}
        for offset, (index, aux) in self._linked_list(_VERDEF, self._file_offset(_DT_VERDEF)):
            (name,) = _VERDAUX.unpack_from(self._data, offset + aux)
            versions[index] = self.string(name)
        return versions

    def relocated_symbols(self) -> set[int]:
        """The indexes of those that the loader looks up. A linker may leave others in the table."""
        indexes: set[int] = set()
        for tag, size_tag in ((_DT_RELA, _DT_RELASZ), (_DT_JMPREL, _DT_PLTRELSZ)):
            words = memoryview(self._table(tag, self.tags.get(size_tag, 0))).cast("I")
            indexes.update(words[_RELOCATION_SYMBOL_WORD::_RELOCATION_WORDS])
        return indexes

    def symbols(self, size: int | None) -> list[tuple[tuple[int, int, int], int]]:
        """Each symbol's row with its version's entry. With no size, they end at the next table."""
        if size is None:
            start = self.tags.get(_DT_SYMTAB, 0)
            addresses = (self.tags.get(tag, 0) for tag in _TABLES_AFTER_SYMBOLS)
            size = min((address for address in addresses if address > start), default=start) - start
        count = size // _SYMBOL.size
        rows = _SYMBOL.iter_unpack(self._table(_DT_SYMTAB, count * _SYMBOL.size))
        versions = memoryview(self._table(_DT_VERSYM, count * 2) or bytes(count * 2)).cast("H")
        return list(zip(rows, versions, strict=False))


def _with_symbols(linking: Linking, tables: _DynamicTables, table_size: int | None) -> Linking:
    defined_versions = tables.defined_versions()
    version_names = {i: name for i, name in defined_versions.items() if i >= _FIRST_VERSION_INDEX}
    needed_versions: dict[str, list[str]] = {}
    for version in tables.needed_versions():
        version_names[version.number] = version.name
        if not version.is_weak:
            needed_versions.setdefault(version.library, []).append(version.name)

    relocated = tables.relocated_symbols()
    imports = []
    exports = set()
    export_versions: dict[str, list[str]] = {}
    for index, ((name_offset, info, section), versym) in enumerate(tables.symbols(table_size)):
        binding = info >> 4
        if binding == _STB_LOCAL:
            continue
        name = tables.string(name_offset)
        version_index = versym & ~_VERSYM_HIDDEN
        if section:  # it is defined here
            # An import with no version binds to the default version, or else to the oldest.
            if not versym & _VERSYM_HIDDEN or version_index <= _FIRST_VERSION_INDEX:
                exports.add(name)
            if version_index in version_names:
                export_versions.setdefault(name, []).append(version_names[version_index])
        elif binding != _STB_WEAK and index in relocated:
            imports.append(Symbol(name, version_names.get(version_index, "")))
    return replace(
        linking,
        needed_versions=needed_versions,
        defined_versions=set(defined_versions.values()),
        imports=sorted(imports),
        exports=exports,
        export_versions=export_versions,
    )


def _with_dynamic_entries(linking: Linking, tables: _DynamicTables) -> Linking:
    flags = tables.tags.get(_DT_FLAGS_1, 0)
    return replace(
        linking,
        is_dynamic=True,
        is_program=linking.is_program or bool(flags & _DF_1_PIE),
        refuses_dlopen=bool(flags & _DF_1_NOOPEN),
        has_packed_relocations=_DT_RELR in tables.tags,
        soname="".join(tables.file_names(_DT_SONAME)),
        needed=tables.file_names(_DT_NEEDED),
        rpath=tables.folders(_DT_RPATH),
        runpath=tables.folders(_DT_RUNPATH),
    )


def _parse(data: mmap.mmap) -> Linking:
    header = _HEADER.unpack_from(data)
    os_abi, file_type, machine, segment_table, section_table, segment_count, section_count = header
    segments = [Segment(*row) for row in _rows(data, _SEGMENT, segment_table, segment_count)]
    section_sizes = dict(_rows(data, _SECTION, section_table, section_count))  # by type
    last_segments = {segment.kind: segment for segment in segments}
    stack = last_segments.get(_PT_GNU_STACK)
    linking = Linking(
        machine=_MACHINES.get(machine, f"machine {machine}"),
        os_abi=os_abi,
        loads=[segment for segment in segments if segment.kind == _PT_LOAD],
        stack_is_executable=bool(stack.flags & _PF_X) if stack else None,
        is_program=file_type == _ET_EXEC,
    )
    dynamic = last_segments.get(_PT_DYNAMIC)
    is_debugging_data = bool(section_sizes) and _SHT_DYNAMIC not in section_sizes
    if not dynamic or not dynamic.size or is_debugging_data:
        return linking
    if any(load.size and load.offset + load.size > len(data) for load in linking.loads):
        raise ValueError("a segment ends past the end of the file")
    tables = _DynamicTables(data, linking.loads, dynamic)
    linking = _with_dynamic_entries(linking, tables)
    return _with_symbols(linking, tables, section_sizes.get(_SHT_DYNSYM))


def read(path: Path) -> Linking | None:
    """None for what is no ELF file of a 64-bit host. Raises ValueError if it is damaged."""
    with path.open("rb") as file:
        if file.read(len(ELF64_MAGIC)) != ELF64_MAGIC:
            return None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(data)
            except (struct.error, OverflowError, TypeError):
                raise ValueError("a table is cut short") from None
