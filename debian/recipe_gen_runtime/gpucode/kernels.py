"""Lists the kernels in a cubin or in PTX, and finds those that do no work."""

from __future__ import annotations

import enum
import re
import struct
import sys
from typing import NamedTuple

_MAX_EMPTY_SIZE = 4096  # bytes of machine code or PTX. A larger kernel does work.
_PTX_HEAD = 4096  # bytes that hold PTX's .version and .target
_CUBIN_MAGIC = b"\x7fELF\x02"


class Emptiness(enum.Enum):
    """What a kernel does in place of work."""

    RETURNS = enum.auto()
    TRAPS = enum.auto()
    # These two may well be what the author meant.
    RETURNS_WITHOUT_PARAMETERS = enum.auto()
    PRINTS = enum.auto()


class Image(NamedTuple):
    """The code for one target."""

    kernels: frozenset[str]
    empty: dict[str, Emptiness]  # those of them that do no work

    @property
    def working(self) -> frozenset[str]:
        return self.kernels.difference(self.empty)


def _emptiness(traps: bool, callees: set[bytes], has_parameters: bool) -> Emptiness | None:
    """For a kernel whose own instructions do no work."""
    if callees - {b"vprintf", b"__assertfail"}:
        return None
    if traps or b"__assertfail" in callees:
        return Emptiness.TRAPS
    if callees:
        return Emptiness.PRINTS
    return Emptiness.RETURNS if has_parameters else Emptiness.RETURNS_WITHOUT_PARAMETERS


# PTX

_PTX_TARGET = re.compile(rb"(?m)^\s*\.target\s.*?\bsm_(\d{2,3}[af]?)\b")
_PTX_ENTRY = re.compile(rb"\.entry\s+([\w$%]+)")
_PTX_DEFINITION = re.compile(rb"([^{;]*)\{(.*?\b(?:ret|exit|trap);\s*)\n\}", re.DOTALL)
_PTX_NOISE = re.compile(rb"//.*|\.loc\s.*|\[.*?\]")
_PTX_INSTRUCTION = re.compile(rb"(?:^|[;{}:])\s*([@a-z][\w.]*)")
_PTX_IDLE = re.compile(rb"(mov|cvta?|add|(ld|st)\.(param|local)|call|bar|ret|exit|trap)\b")
_PTX_CALLEE = re.compile(rb"\bcall\S*\s+(?:\(\w+\),\s*)?([\w$%]+)")


def _ptx_emptiness(definition: bytes) -> Emptiness | None:
    """`definition` starts just after the kernel's name."""
    if b"st.global" in definition:
        return None
    match = _PTX_DEFINITION.match(definition)
    if not match:
        return None
    parameters, body = match[1], _PTX_NOISE.sub(b"", match[2])
    instructions = _PTX_INSTRUCTION.findall(body)
    if not all(map(_PTX_IDLE.match, instructions)):
        return None
    callees = set(_PTX_CALLEE.findall(body))
    return _emptiness(b"trap" in instructions, callees, b".param" in parameters)


def _ptx_image(text: bytes) -> Image:
    kernels = set()
    empty = {}
    for entry in _PTX_ENTRY.finditer(text):
        name = sys.intern(entry[1].decode())
        kernels.add(name)
        end = text.find(b"\n}", entry.end(), entry.end() + 2 * _MAX_EMPTY_SIZE)
        if end > 0 and (emptiness := _ptx_emptiness(text[entry.end() : end + 2])):
            empty[name] = emptiness
    return Image(frozenset(kernels), empty)


# Machine code

# From 7.0 on, an instruction has 16 bytes and its low 9 bits say which it is. Those below 0x140 are
# arithmetic, and those from 0x180 on use memory. Bits 12 to 15 are its predicate.
_OPCODE_MASK = 0x1FF
_CALL, _BRANCH, _TRAP = 0x143, 0x147, 0x15C
_NEVER = 0xF  # the predicate that is always false
_BACKWARD = 0x2  # the sign of a jump
_STORES = {predicate << 12 | 0x186 | form for predicate in range(_NEVER) for form in (0x200, 0x800)}
_IDLE = {
    *range(0x140),
    *(0x141, 0x145, _CALL, _BRANCH, 0x148, 0x14D, 0x14E, 0x155, 0x156, _TRAP),  # control
    *(0x182, 0x187, 0x192, 0x1AB, 0x1AC, 0x1C2, 0x1C3),  # constants, stack, fences, registers
}
# From 5.0 to 6.2 it has 8 bytes, every fourth is a control word, and the top 12 bits say which.
_OLD_CALLS = {0xE20, 0xE22}
_OLD_TRAP = 0xE3A
_OLD_IDLE = {*_OLD_CALLS, _OLD_TRAP, 0x010, 0x4C9, 0x50B, 0x5C9, 0xE24, 0xE27, 0xE30, 0xEF9}


class _IdleCode(NamedTuple):
    """Machine code that does nothing, or only these."""

    traps: bool
    calls: bool


def _idle_before_volta(code: bytes) -> _IdleCode | None:
    words = memoryview(code).cast("H")
    opcodes: set[int] = set()
    for slot in (1, 2, 3):  # slot 0 of each group of four is the control word
        opcodes.update(top_word >> 4 for top_word in words[slot * 4 + 3 :: 16])
    if not opcodes <= _OLD_IDLE:
        return None
    return _IdleCode(traps=_OLD_TRAP in opcodes, calls=bool(opcodes & _OLD_CALLS))


def _idle_since_volta(code: bytes) -> _IdleCode | None:
    if not _STORES.isdisjoint(memoryview(code).cast("H")[::8]):
        return None  # nearly all kernels end here, which is quicker than the loop
    opcodes = set()
    loops = 0
    for low_word, jump in struct.iter_unpack("<H8xB5x", code):
        opcode = low_word & _OPCODE_MASK
        if low_word >> 12 != _NEVER:
            opcodes.add(opcode)
        if opcode == _BRANCH and jump & _BACKWARD:
            loops += 1
        # Every kernel ends in a jump to itself. Another loop is work: some are there to wait.
        if loops > 1 or not opcodes <= _IDLE:
            return None
    return _IdleCode(traps=_TRAP in opcodes, calls=_CALL in opcodes)


def _idle_code(code: bytes, arch: int) -> _IdleCode | None:
    """None if the code does work, or is too old to be decoded."""
    if arch >= 70:
        return _idle_since_volta(code)
    if arch >= 50:
        return _idle_before_volta(code)
    return None


# Cubins

_HEADER = struct.Struct("<8xB31xQI8xH")  # ABI version, section table, flags, number of sections
_SECTION = struct.Struct("<4xI16xQQII16x")
_SYMBOL = struct.Struct("<I2xH8xQ")  # name, section, size
_ST_OTHER = 5  # where a symbol has the byte whose bit 4 marks a kernel
_KERNEL_BIT = bytes(byte >> 4 & 1 for byte in range(256))  # a table for bytes.translate
_SYMTAB, _NV_INFO, _NV_COMPAT = 2, 0x70000000, 0x70000086  # types of sections
_ARCH_SPECIFIC, _EXTERNALS, _PARAMETERS = 0x09, 0x0F, 0x19  # attributes in the last two
_SIZED_FORMAT = 4  # an attribute of another format has its value in place of a size


class _Section(NamedTuple):
    type: int
    offset: int
    size: int
    link: int
    info: int


def _attributes(section: bytes) -> dict[int, bytes]:
    values = {}
    offset = 0
    while offset < len(section):
        value_format, attribute, size = struct.unpack_from("<BBH", section, offset)
        offset += 4
        if value_format == _SIZED_FORMAT and size:
            values[attribute] = section[offset : offset + size]
            offset += size
        else:
            values[attribute] = section[offset - 2 : offset]
    return values


class _SymbolTable(NamedTuple):
    rows: bytes
    names: bytes

    def row(self, index: int) -> tuple[int, int, int]:
        return _SYMBOL.unpack_from(self.rows, index * _SYMBOL.size)

    def name(self, index: int) -> bytes:
        start, _, _ = self.row(index)
        return self.names[start : self.names.index(0, start)]

    def kernel_indexes(self) -> list[int]:
        is_kernel = self.rows[_ST_OTHER :: _SYMBOL.size].translate(_KERNEL_BIT)
        return [match.start() for match in re.finditer(b"\1", is_kernel)]


class _Cubin:
    def __init__(self, data: bytes) -> None:
        self.data = data
        abi_version, table, flags, count = _HEADER.unpack_from(data)
        if not count:  # there are over 65,000, and the first section's size says how many
            count = _Section(*_SECTION.unpack_from(data, table)).size
        rows = _SECTION.iter_unpack(data[table : table + count * _SECTION.size])
        self.sections = list(map(_Section._make, rows))
        # Before CUDA 13, a flag marks code like sm_90a.
        if abi_version >= 8:
            self.arch, self.has_specific_flag = flags >> 8 & 0xFF, bool(flags & 0x8)
        else:
            self.arch, self.has_specific_flag = flags & 0xFF, bool(flags & 0x800)

    def _content(self, section: _Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def _sections_of(self, section_type: int) -> list[_Section]:
        return [section for section in self.sections if section.type == section_type]

    def target(self) -> str:
        is_specific = self.has_specific_flag
        for section in self._sections_of(_NV_COMPAT):
            if any(_attributes(self._content(section)).get(_ARCH_SPECIFIC, b"")):
                is_specific = True
        return f"sm_{self.arch}a" if is_specific else f"sm_{self.arch}"

    def _emptiness(self, code: _Section, info: _Section, symbols: _SymbolTable) -> Emptiness | None:
        idle = _idle_code(self._content(code), self.arch)
        if idle is None:
            return None
        attributes = _attributes(self._content(info))
        externals = set(map(symbols.name, memoryview(attributes.get(_EXTERNALS, b"")).cast("I")))
        if idle.calls and not externals:
            return None  # it calls a function in the cubin, which may do the work
        callees = externals if idle.calls else set()
        return _emptiness(idle.traps, callees, _PARAMETERS in attributes)

    def image(self) -> Image:
        tables = self._sections_of(_SYMTAB)
        if not tables:
            return Image(frozenset(), {})
        names = self.sections[tables[0].link]
        symbols = _SymbolTable(self._content(tables[0]), self._content(names))
        info_by_code = {section.info: section for section in self._sections_of(_NV_INFO)}
        kernels = set()
        empty = {}
        for index in symbols.kernel_indexes():
            _, code_index, size = symbols.row(index)
            if not code_index:
                continue  # it is launched here, and defined elsewhere
            name = sys.intern(symbols.name(index).decode(errors="replace"))
            kernels.add(name)
            if size <= _MAX_EMPTY_SIZE and code_index in info_by_code:
                code, info = self.sections[code_index], info_by_code[code_index]
                if emptiness := self._emptiness(code, info, symbols):
                    empty[name] = emptiness
        return Image(frozenset(kernels), empty)


def image(code: bytes, is_ptx: bool) -> Image | None:
    """None if the code is in no form that is known here."""
    if is_ptx:
        return _ptx_image(code) if b".version" in code[:_PTX_HEAD] else None
    if not code.startswith(_CUBIN_MAGIC):
        return None
    try:
        return _Cubin(code).image()
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        return None


def target_of(code: bytes) -> str | None:
    """The target of a cubin or PTX that is in no fatbin."""
    if code.startswith(_CUBIN_MAGIC):
        try:
            return _Cubin(code).target()
        except (struct.error, OverflowError):
            return None
    match = _PTX_TARGET.search(code[:_PTX_HEAD])
    return f"compute_{match[1].decode()}" if match else None
