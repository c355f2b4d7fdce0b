"""The facts in one native file, of Linux or of Windows."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import IO

from recipe_gen.audit.binaries.linking import Linking
from recipe_gen.runtime.gpucode.units import Unit

_CHUNK = 2**22
_ONLY_WORDS = re.sub(rb"\W", b" ", bytes(range(256)))  # a table for bytes.translate


@dataclass(frozen=True)
class Binary:
    name: str  # its path in the package
    fatbins: list[Unit]
    own_archs: list[frozenset[str]]  # of the files that could not be forced to every asked arch
    linking: Linking
    entry_points: list[str]  # the names under which Python can import it
    strings: str  # the identifiers among its constants, one to a line
    symbols: str  # its dynamic symbols, likewise
    avx: Mapping[str, int]  # instructions by feature, if nothing shows a choice at run time

    @property
    def needed(self) -> list[str]:
        return self.linking.needed

    @property
    def is_python_module(self) -> bool:
        return bool(self.entry_points)

    @property
    def file_name(self) -> str:
        return self.name.rpartition("/")[2]


def identifiers(file: IO[bytes], spans: Iterable[range]) -> str:
    found: set[bytes] = set()
    for span in spans:
        file.seek(span.start)
        tail = b""
        for at in span[::_CHUNK]:
            block = tail + file.read(min(_CHUNK, span.stop - at))
            found.update(block.translate(_ONLY_WORDS).split())
            tail = block[-256:]
    return b"\n".join([*found, b""]).decode()


def entry_points(linking: Linking) -> list[str]:
    starts = (symbol for symbol in linking.exports if symbol.startswith("PyInit_"))
    return sorted(symbol.removeprefix("PyInit_") for symbol in starts)
