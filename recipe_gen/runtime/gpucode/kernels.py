"""Lists the kernels in a cubin or in PTX, and finds those that do no work."""

from __future__ import annotations

import re
import struct
import sys
from typing import NamedTuple

# What a kernel does in place of work. One with no parameters, or one that prints, may be meant so.
RETURNS, TRAPS, IDLES, PRINTS = "only returns", "only traps", "does nothing", "only prints"
_SMALL = 4096  # bytes of machine code or PTX. A larger kernel does work.


class Image(NamedTuple):
    """The code for one target."""

    kernels: frozenset[str]
    empty: dict[str, str]  # what each does, of those that do no work


def _emptiness(traps: bool, calls: set[bytes], has_parameters: bool) -> str | None:
    if calls - {b"vprintf", b"__assertfail"}:
        return None
    if traps or b"__assertfail" in calls:
        return TRAPS
    return PRINTS if calls else RETURNS if has_parameters else IDLES


_ENTRY = re.compile(rb"\.entry\s+([\w$%]+)")
_BODY = re.compile(rb"([^{;]*)\{(.*?\b(?:ret|exit|trap);\s*)\n\}", re.DOTALL)
_PTX_INSTRUCTION = re.compile(rb"(?:^|[;{}:])\s*([@a-z][\w.]*)")
_PTX_IDLE = re.compile(rb"(mov|cvta?|add|(ld|st)\.(param|local)|call|bar|ret|exit|trap)\b")


def _empty_ptx(text: bytes) -> str | None:
    """From just after a kernel's name."""
    if b"st.global" in text or not (match := _BODY.match(text)):
        return None
    parameters, body = match[1], re.sub(rb"//.*|\.loc\s.*|\[.*?\]", b"", match[2])
    instructions = _PTX_INSTRUCTION.findall(body)
    if not all(map(_PTX_IDLE.match, instructions)):
        return None
    calls = set(re.findall(rb"\bcall\S*\s+(?:\(\w+\),\s*)?([\w$%]+)", body))
    return _emptiness(b"trap" in instructions, calls, b".param" in parameters)


def _ptx(text: bytes) -> Image:
    kernels, empty = set(), {}
    for match in _ENTRY.finditer(text):
        kernels.add(name := sys.intern(match[1].decode()))
        end = text.find(b"\n}", match.end(), match.end() + 2 * _SMALL)
        if end > 0 and (kind := _empty_ptx(text[match.end() : end + 2])):
            empty[name] = kind
    return Image(frozenset(kernels), empty)


_HEADER = struct.Struct("<8xB31xQI8xH")  # ABI version, section table, flags, sections
_SECTION = struct.Struct("<4xI16xQQII16x")  # type, offset, size, link, info
_SYMBOL = struct.Struct("<I2xH8xQ")  # name, section, size
_OTHER = 5  # where a symbol has the byte whose bit 4 marks a kernel
_IS_KERNEL = bytes(byte >> 4 & 1 for byte in range(256))
_SYMBOLS, _INFO, _COMPATIBILITY = 2, 0x70000000, 0x70000086  # types of sections
_SPECIFIC, _EXTERNALS, _PARAMETERS = 0x09, 0x0F, 0x19  # their attributes

# From 7.0 on, an instruction has 16 bytes and its low 9 bits say which it is. Those below 0x140 are
# arithmetic, and those from 0x180 on use memory.
_CALL, _BRANCH, _TRAP = 0x143, 0x147, 0x15C
_STORES = {condition << 12 | 0x186 | form for condition in range(15) for form in (0x200, 0x800)}
_NEVER, _BACKWARD = 0xF, 0x2  # a condition in the top bits; the sign of a jump
_IDLE = {
    *range(0x140),
    *(0x141, 0x145, _CALL, _BRANCH, 0x148, 0x14D, 0x14E, 0x155, 0x156, _TRAP),  # control
    *(0x182, 0x187, 0x192, 0x1AB, 0x1AC, 0x1C2, 0x1C3),  # constants, stack, fences, registers
}
# From 5.0 to 6.2 it has 8 bytes, every fourth is a control word, and the top 12 bits say which.
_OLD_CALLS, _OLD_TRAP = {0xE20, 0xE22}, 0xE3A
_OLD_IDLE = {*_OLD_CALLS, _OLD_TRAP, 0x010, 0x4C9, 0x50B, 0x5C9, 0xE24, 0xE27, 0xE30, 0xEF9}


def _idle_code(code: bytes, arch: int) -> tuple[bool, bool] | None:
    """Whether it traps and whether it calls, if it does nothing else."""
    if arch < 50:
        return None
    if arch < 70:
        used = {
            word >> 4 for at in (3, 2, 1) for word in memoryview(code).cast("H")[at * 4 + 3 :: 16]
        }
        return (_OLD_TRAP in used, bool(used & _OLD_CALLS)) if used <= _OLD_IDLE else None
    if not _STORES.isdisjoint(memoryview(code).cast("H")[::8]):
        return None  # nearly all end here, which is quicker
    used, loops = set(), 0
    for opcode, jump in struct.iter_unpack("<H8xB5x", code):
        if opcode >> 12 != _NEVER:
            used.add(opcode & 0x1FF)
        loops += opcode & 0x1FF == _BRANCH and bool(jump & _BACKWARD)
        # Every kernel ends in a jump to itself. Another loop is work: some are there to wait.
        if loops > 1 or not used <= _IDLE:
            return None
    return _TRAP in used, _CALL in used


def _attributes(section: bytes) -> dict[int, bytes]:
    found, at = {}, 0
    while at < len(section):
        form, attribute, value = struct.unpack_from("<BBH", section, at)
        size = value if form == 4 else 0  # the other forms have their value in place of a size
        found[attribute] = section[at + 4 : at + 4 + size] if size else section[at + 2 : at + 4]
        at += 4 + size
    return found


class _Cubin:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.abi, table, self.flags, count = _HEADER.unpack_from(data)
        count = count or _SECTION.unpack_from(data, table)[2]  # if there are over 65,000
        self.sections = list(_SECTION.iter_unpack(data[table : table + count * _SECTION.size]))
        self.arch = int(self.flags >> 8 * (self.abi >= 8) & 0xFF)

    def content(self, index: int) -> bytes:
        _, start, size, _, _ = self.sections[index]
        return self.data[start : start + size]

    def of_type(self, wanted: int) -> list[int]:
        return [index for index, section in enumerate(self.sections) if section[0] == wanted]

    def target(self) -> str:
        notes = [_attributes(self.content(index)) for index in self.of_type(_COMPATIBILITY)]
        is_flagged = self.flags & (0x8 if self.abi >= 8 else 0x800)  # before CUDA 13
        is_specific = is_flagged or any(any(note.get(_SPECIFIC, b"")) for note in notes)
        return f"sm_{self.arch}{'a' if is_specific else ''}"

    def image(self) -> Image:
        kernels, empty = set(), {}
        for table in self.of_type(_SYMBOLS)[:1]:
            symbols, names = self.content(table), self.content(self.sections[table][3])
            marks = symbols[_OTHER :: _SYMBOL.size].translate(_IS_KERNEL)
            infos = {self.sections[index][4]: index for index in self.of_type(_INFO)}

            def name_of(index: int, symbols: bytes = symbols, names: bytes = names) -> bytes:
                start = _SYMBOL.unpack_from(symbols, index * _SYMBOL.size)[0]
                return names[start : names.index(0, start)]

            for mark in re.finditer(b"\1", marks):
                _, section, size = _SYMBOL.unpack_from(symbols, mark.start() * _SYMBOL.size)
                if not section:
                    continue  # it is only launched here
                kernels.add(name := sys.intern(name_of(mark.start()).decode(errors="replace")))
                is_small = size <= _SMALL and section in infos
                if is_small and (idle := _idle_code(self.content(section), self.arch)):
                    traps, does_call = idle
                    about = _attributes(self.content(infos[section]))
                    calls = set(map(name_of, memoryview(about.get(_EXTERNALS, b"")).cast("I")))
                    calls = (calls or {b"a function of its own"}) if does_call else set()
                    if kind := _emptiness(traps, calls, _PARAMETERS in about):
                        empty[name] = kind
        return Image(frozenset(kernels), empty)


def image(code: bytes, is_ptx: bool) -> Image | None:
    """None if it is in no form that is known here."""
    if is_ptx:
        return _ptx(code) if b".version" in code[:_SMALL] else None
    try:
        return _Cubin(code).image() if code.startswith(b"\x7fELF\x02") else None
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        return None


def target_of(code: bytes) -> str | None:
    """Of a cubin or PTX that is in no fatbin."""
    if code.startswith(b"\x7fELF\x02"):
        try:
            return _Cubin(code).target()
        except (struct.error, OverflowError):
            return None
    named = re.search(rb"(?m)^\s*\.target\s.*?\bsm_(\d{2,3}[af]?)\b", code[:_SMALL])
    return f"compute_{named[1].decode()}" if named else None
