"""The facts in one Windows library or program."""

import re
from pathlib import Path
from typing import Any

from recipe_gen.audit.binaries import gpu
from recipe_gen.audit.binaries.binary import Binary, entry_points, identifiers
from recipe_gen.audit.binaries.linking import Linking, Symbol

FILES = re.compile(r"(?is).*\.(dll|pyd|exe)")
_MACHINES = {0x8664: "win-x86_64", 0xAA64: "win-aarch64"}
_IS_DLL = 0x2000
_MOST_SYMBOLS = 2**16  # that a DLL can export


def _text(name: bytes | None) -> str:
    return (name or b"").decode(errors="replace")


def _linking(image: Any, machine: str) -> Linking:
    """A DLL that is loaded on first use is no need. Windows ignores the case of their names."""
    libraries = getattr(image, "DIRECTORY_ENTRY_IMPORT", [])
    exported = getattr(getattr(image, "DIRECTORY_ENTRY_EXPORT", None), "symbols", [])
    return Linking(
        machine=machine,
        os_abi=0,
        loads=[],
        stack_is_executable=False,
        is_windows=True,
        is_program=not image.FILE_HEADER.Characteristics & _IS_DLL,
        needed=list(dict.fromkeys(_text(library.dll).lower() for library in libraries)),
        imports=sorted(Symbol(_text(own.name)) for each in libraries for own in each.imports),
        exports={_text(symbol.name) for symbol in exported},
    )


def read(name: str, path: Path) -> Binary | None:
    """None for a file that is not for 64-bit Windows. Damage raises any kind of exception."""
    import pefile

    pefile.MAX_IMPORT_SYMBOLS = 4 * _MOST_SYMBOLS  # past its own limit, it drops them in silence
    with pefile.PE(str(path), fast_load=True, max_symbol_exports=_MOST_SYMBOLS) as image:
        if not (machine := _MACHINES.get(image.FILE_HEADER.Machine)):
            return None
        spans = [
            (own.Name, range(own.PointerToRawData, own.PointerToRawData + own.SizeOfRawData))
            for own in image.sections
        ]
        ends = (span.stop for _, span in spans)
        if len(spans) < image.FILE_HEADER.NumberOfSections or max(ends) > path.stat().st_size:
            raise ValueError("a section ends past the end of the file")
        tables = ("IMAGE_DIRECTORY_ENTRY_IMPORT", "IMAGE_DIRECTORY_ENTRY_EXPORT")
        image.parse_data_directories([pefile.DIRECTORY_ENTRY[table] for table in tables])
        linked = _linking(image, machine)
    with path.open("rb") as file:
        constants = [span for own, span in spans if own.startswith((b".rdata", b".data"))]
        strings = identifiers(file, constants)
    return Binary(
        name=name,
        fatbins=gpu.in_library(path),
        own_archs=[],
        linking=linked,
        entry_points=entry_points(linked),
        strings=strings,
        symbols="".join(f"{symbol}\n" for symbol in linked.exports),
        avx={},
    )
