"""What the dynamic loader reads in an ELF file: its segments, its needs and its symbols."""

import mmap
import struct
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_MACHINES = {21: "ppc64le", 62: "x86_64", 183: "aarch64", 243: "riscv64"}

# OS ABI, type, machine; where the segment and section tables are, and their lengths
_HEADER = struct.Struct("<7xB8xHH12xQQ8xH2xH2x")
_SEGMENT = struct.Struct("<IIQQ8xQ8xQ")
_SECTION = struct.Struct("<4xI24xQ24x")  # type, size
_TAG = struct.Struct("<qQ")
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_RELOCATION_WORDS, _RELOCATION_SYMBOL = 6, 3  # in words of 32 bits
_NEEDED_FILE = struct.Struct("<4xIII")  # name, first version, next file
_NEEDED_VERSION = struct.Struct("<4xHHII")  # flags, index, name, next version
_DEFINED_VERSION = struct.Struct("<4xH6xII")  # index, where its name is given, next version
_WORD = struct.Struct("<I")

_ET_EXEC = 2
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _PF_X = 1, 2, 0x6474E551, 1
_SHT_DYNAMIC, _SHT_DYNSYM = 6, 11
_DT_NEEDED, _DT_PLTRELSZ, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_RELA, _DT_RELASZ = (
    1,
    2,
    *range(4, 9),
)
_DT_STRSZ, _DT_SONAME, _DT_RPATH, _DT_JMPREL, _DT_RUNPATH = 10, 14, 15, 23, 29
_DT_RELR = 36
_DT_GNU_HASH, _DT_VERSYM, _DT_FLAGS_1 = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFB
_DT_VERDEF, _DT_VERNEED = 0x6FFFFFFC, 0x6FFFFFFE
_TABLES = (_DT_HASH, _DT_STRTAB, _DT_RELA, _DT_JMPREL, _DT_GNU_HASH, _DT_VERSYM)
_DF_1_NOOPEN, _DF_1_PIE = 0x40, 0x8000000
_STB_LOCAL, _STB_WEAK = 0, 2
_VER_FLG_WEAK, _FIRST_VERSION, _HIDDEN = 2, 2, 0x8000
_MOST_VERSIONS = 2**15  # an index has 15 bits
_MOST_TEXT = 2**29  # characters in all the names of one file, which may overlap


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


def _cut(data: mmap.mmap, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise ValueError("a table ends past the end of the file")
    return data[start : start + size]


def _rows(data: mmap.mmap, layout: struct.Struct, start: int, count: int) -> list[Any]:
    return list(layout.iter_unpack(_cut(data, start, count * layout.size)))


class _Tables:
    """The tables that the dynamic segment points to."""

    def __init__(self, data: mmap.mmap, loads: list[Segment], dynamic: Segment) -> None:
        self.data, self.loads = data, loads
        self.entries = []
        for tag, value in _rows(data, _TAG, dynamic.offset, dynamic.size // _TAG.size):
            if not tag:
                break
            self.entries.append((tag, value))
        self.tags = dict(self.entries)
        self.text = self.table(_DT_STRTAB, self.tags.get(_DT_STRSZ, 0)).decode("latin-1")
        self.text_left = _MOST_TEXT

    def start(self, tag: int) -> int:
        for load in self.loads:
            if 0 <= (within := self.tags[tag] - load.address) < load.size:
                return int(load.offset + within)
        raise ValueError("a dynamic table lies outside every segment")

    def table(self, tag: int, size: int) -> bytes:
        return _cut(self.data, self.start(tag), size) if tag in self.tags and size else b""

    def string(self, at: int) -> str:
        end = self.text.find("\0", at)
        self.text_left -= end - at
        if end < 0 or self.text_left < 0:
            raise ValueError("a name runs past the end of the string table")
        return self.text[at:end]

    def file_names(self, wanted: int) -> list[str]:
        names = (self.string(value) for tag, value in self.entries if tag == wanted)
        return [name.encode("latin-1").decode(errors="replace") for name in names]

    def folders(self, tag: int) -> list[str]:
        return [folder for text in self.file_names(tag) for folder in text.split(":") if folder]

    def chain(self, layout: struct.Struct, at: int) -> Iterator[tuple[int, Any]]:
        """Each record with its place. A record's last field is the distance to the next."""
        for _ in range(_MOST_VERSIONS):
            *fields, step = layout.unpack_from(self.data, at)
            yield at, fields
            if not step:
                return
            at += step
        raise ValueError("a list of symbol versions has no end")

    def needed_versions(self) -> Iterator[tuple[int, str, str, bool]]:
        """Each version's index, name and library, and whether it is required."""
        if _DT_VERNEED not in self.tags:
            return
        seen = set()
        for at, (file, first) in self.chain(_NEEDED_FILE, self.start(_DT_VERNEED)):
            for place, (flags, index, name) in self.chain(_NEEDED_VERSION, at + first):
                if place in seen:
                    raise ValueError("two lists of symbol versions overlap")
                seen.add(place)
                yield index, self.string(name), self.string(file), not flags & _VER_FLG_WEAK

    def defined_versions(self) -> dict[int, str]:
        if _DT_VERDEF not in self.tags:
            return {}
        return {
            index: self.string(_WORD.unpack_from(self.data, at + name)[0])
            for at, (index, name) in self.chain(_DEFINED_VERSION, self.start(_DT_VERDEF))
        }

    def relocated(self) -> set[int]:
        """The symbols that the loader looks up. A linker may leave others in the table."""
        indexes: set[int] = set()
        for tag, size in ((_DT_RELA, _DT_RELASZ), (_DT_JMPREL, _DT_PLTRELSZ)):
            words = memoryview(self.table(tag, self.tags.get(size, 0))).cast("I")
            indexes.update(words[_RELOCATION_SYMBOL::_RELOCATION_WORDS])
        return indexes

    def symbols(self, size: int | None) -> list[tuple[Any, int]]:
        """Each symbol with its version's index. With no size, they end at the next table."""
        if size is None:
            start = self.tags.get(_DT_SYMTAB, 0)
            later = (self.tags[tag] for tag in _TABLES if self.tags.get(tag, 0) > start)
            size = min(later, default=start) - start
        count = size // _SYMBOL.size
        rows = _SYMBOL.iter_unpack(self.table(_DT_SYMTAB, count * _SYMBOL.size))
        versions = memoryview(self.table(_DT_VERSYM, count * 2) or bytes(count * 2)).cast("H")
        return list(zip(rows, versions, strict=False))


def _with_symbols(linking: Linking, tables: _Tables, size: int | None) -> Linking:
    defined = tables.defined_versions()
    versions = {index: name for index, name in defined.items() if index >= _FIRST_VERSION}
    needed: dict[str, list[str]] = {}
    for index, name, library, is_required in tables.needed_versions():
        versions[index] = name
        if is_required:
            needed.setdefault(library, []).append(name)
    relocated = tables.relocated()
    imports, exports = [], set()
    export_versions: dict[str, list[str]] = {}
    for place, ((at, info, section), marked) in enumerate(tables.symbols(size)):
        binding, index = info >> 4, marked & ~_HIDDEN
        if binding == _STB_LOCAL:
            continue
        name = tables.string(at)
        if section:
            if not marked & _HIDDEN or index <= _FIRST_VERSION:
                exports.add(name)
            if index in versions:
                export_versions.setdefault(name, []).append(versions[index])
        elif binding != _STB_WEAK and place in relocated:
            imports.append(Symbol(name, versions.get(index, "")))
    return replace(
        linking,
        needed_versions=needed,
        defined_versions=set(defined.values()),
        imports=sorted(imports),
        exports=exports,
        export_versions=export_versions,
    )


def _parse(data: mmap.mmap) -> Linking:
    os_abi, kind, machine, segments_at, sections_at, segment_count, section_count = (
        _HEADER.unpack_from(data)
    )
    segments = [Segment(*row) for row in _rows(data, _SEGMENT, segments_at, segment_count)]
    last = {segment.kind: segment for segment in segments}
    section_sizes = dict(_rows(data, _SECTION, sections_at, section_count))
    stack, dynamic = last.get(_PT_GNU_STACK), last.get(_PT_DYNAMIC)
    linking = Linking(
        machine=_MACHINES.get(machine, f"machine {machine}"),
        os_abi=os_abi,
        loads=[segment for segment in segments if segment.kind == _PT_LOAD],
        stack_is_executable=bool(stack.flags & _PF_X) if stack else None,
        is_program=kind == _ET_EXEC,
    )
    is_debugging_data = section_sizes and _SHT_DYNAMIC not in section_sizes
    if not (dynamic and dynamic.size) or is_debugging_data:
        return linking
    if any(load.size and load.offset + load.size > len(data) for load in linking.loads):
        raise ValueError("a segment ends past the end of the file")
    tables = _Tables(data, linking.loads, dynamic)
    flags = tables.tags.get(_DT_FLAGS_1, 0)
    linking = replace(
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
    return _with_symbols(linking, tables, section_sizes.get(_SHT_DYNSYM))


def read(path: Path) -> Linking | None:
    """None for what is no ELF file of a 64-bit host. Raises ValueError if it is damaged."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            return None
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _parse(data)
            except (struct.error, OverflowError, TypeError):
                raise ValueError("a table is cut short") from None
