"""What two builds of a library must have in common."""

import collections
import hashlib
import re
import subprocess
import tempfile
from pathlib import Path

from elftools.elf.elffile import ELFFile

# nvcc names a file's private symbols after its path.
_PRIVATE = re.compile(r"(\d+)(?=_GLOBAL__N__|_INTERNAL_)")


def _portable(name: str) -> str:
    while match := _PRIVATE.search(name):
        digits = match[1][-2:] if match[1][-2:] > "20" else match[1][-3:]  # the rest is a name's
        name = name[: match.end() - len(digits)] + "@" + name[match.end() + int(digits) :]
    return name


def kernels(
    library: Path, sections: tuple[str, ...] = (".text.",)
) -> collections.Counter[tuple[str, str, str]]:
    """The arch, the name and a hash of the machine code of each GPU function, or other sections."""
    found: collections.Counter[tuple[str, str, str]] = collections.Counter()
    with tempfile.TemporaryDirectory() as scratch:
        command = ["cuobjdump", "-xelf", "all", str(library.resolve())]
        subprocess.run(command, cwd=scratch, capture_output=True, check=False)
        for cubin in Path(scratch).iterdir():
            with cubin.open("rb") as file:
                found.update(
                    (cubin.suffixes[-2], _portable(own.name), hashlib.sha1(own.data()).hexdigest())
                    for own in ELFFile(file).iter_sections()
                    if own.name.startswith(sections)
                )
    return found


def symbols(library: Path) -> tuple[set[str], set[str]]:
    """The exported ones: those that it defines, and its copies of inline and template code."""
    command = ["nm", "-D", "--defined-only", str(library)]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = [(kind, _portable(name)) for _, kind, name in map(str.split, said.splitlines())]
    return {n for kind, n in rows if kind not in "WVu"}, {n for kind, n in rows if kind in "WVu"}
