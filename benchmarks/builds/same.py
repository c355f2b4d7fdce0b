"""What two builds of a library must have in common."""

import collections
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

# nvcc names a file's private symbols after its path. In a mangled name, their length comes first.
_PRIVATE_NAME = re.compile(r"(\d+)(?=_GLOBAL__N__|_INTERNAL_)")
_STATIC_NAME = re.compile(r"(__nv_static_\d+__)[0-9a-f]{8}")  # the path's hash, under -rdc
_WEAK_KINDS = "WVu"  # in nm's output


class Section(NamedTuple):
    arch: str
    name: str
    sha1: str


class Symbols(NamedTuple):
    strong: set[str]  # what the library itself defines
    weak: set[str]  # its copies of inline and template code


def _without_paths(name: str) -> str:
    """A mangled name with @ for each part that depends on the source's path."""
    while match := _PRIVATE_NAME.search(name):
        # The length is over 20 and has 2 or 3 digits. Any before those end the previous name.
        length = match[1][-2:] if match[1][-2:] > "20" else match[1][-3:]
        name = name[: match.end() - len(length)] + "@" + name[match.end() + int(length) :]
    return _STATIC_NAME.sub(r"\1@", name)


def _sections(cubin: Path, prefixes: tuple[str, ...]) -> list[Section]:
    arch, sections = cubin.suffixes[-2], []
    with cubin.open("rb") as file:
        for section in ELFFile(file).iter_sections():
            if section.name.startswith(prefixes):
                sha1 = hashlib.sha1(section.data()).hexdigest()
                sections.append(Section(arch, _without_paths(section.name), sha1))
    return sections


def kernels(library: Path, prefixes: tuple[str, ...] = (".text.",)) -> collections.Counter[Section]:
    """The machine code of each GPU function, or the sections whose names have other prefixes."""
    sections: collections.Counter[Section] = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        command = ["cuobjdump", "-xelf", "all", str(library.resolve())]
        subprocess.run(command, cwd=scratch, capture_output=True, check=False)
        for cubin in Path(scratch).iterdir():
            sections.update(_sections(cubin, prefixes))
    return sections


def symbols(library: Path) -> Symbols:
    """The exported ones."""
    command = ["nm", "-D", "--defined-only", str(library)]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    exported = Symbols(strong=set(), weak=set())
    for line in listing.splitlines():
        _, kind, name = line.split()
        group = exported.weak if kind in _WEAK_KINDS else exported.strong
        group.add(_without_paths(name))
    return exported
