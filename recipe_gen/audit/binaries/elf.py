"""The facts in one ELF file."""

import importlib.util
import mmap
import re
from pathlib import Path
from typing import Any

from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile

from recipe_gen.audit.binaries import gpu, linking
from recipe_gen.audit.binaries.binary import Binary, entry_points, identifiers

READS_AVX = importlib.util.find_spec("iced_x86") is not None  # conda-forge has no such package
# Ways to ask another library what the processor has.
_DISPATCHERS = re.compile(
    r"__cpu_model|__cpu_indicator_init|_x86_get_cpu_feature|get_cpu_capability|cpuinfo_isa"
)


def _span(elf: Any, section: Any) -> range:
    start, size = section["sh_offset"], section["sh_size"]
    if start + size > elf.stream_len:
        raise ValueError(f"section {section.name[:40]} ends past the end of the file")
    return range(start, start + size)


def read(name: str, path: Path) -> Binary | None:
    """None for an ELF file that no 64-bit host runs. Damage raises any kind of exception."""
    with path.open("rb") as file:
        elf: Any = ELFFile(file)
        if (
            elf.elfclass != 64
            or not elf.little_endian
            or elf["e_machine"] in ("EM_CUDA", "EM_AMDGPU")
        ):
            return None
        sections = [s for s in elf.iter_sections() if s["sh_type"] != "SHT_NOBITS"]
        if not (linked := linking.read(path)):
            return None
        strings = identifiers(
            file, [_span(elf, s) for s in sections if s.name.startswith(".rodata")]
        )
        symbols = identifiers(file, [_span(elf, s) for s in sections if s.name == ".dynstr"])
        avx = {}
        if READS_AVX and elf["e_machine"] == "EM_X86_64" and not _DISPATCHERS.search(symbols):
            from recipe_gen.audit.binaries.avx import undispatched

            code = [_span(elf, s) for s in sections if s["sh_flags"] & SH_FLAGS.SHF_EXECINSTR]
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                avx = undispatched(data, code, "cudaErrorNoKernelImageForDevice\n" in strings)
        return Binary(
            name=name,
            fatbins=gpu.in_library(path),
            own_archs=gpu.own_archs(path),
            linking=linked,
            entry_points=entry_points(linked),
            strings=strings,
            symbols=symbols,
            avx=avx,
        )
