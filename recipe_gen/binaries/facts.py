"""Reads a package once, into a record of facts."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from recipe_gen.binaries import containers, elf, gpu, metadata, pe, sources
from recipe_gen.binaries.binary import Binary
from recipe_gen.binaries.metadata import Metadata
from recipe_gen.errors import InputError

_METADATA_LIMIT = 2**24


@dataclass(frozen=True)
class Package:
    title: str
    is_library: bool  # one file, with no package around it
    files: list[str]
    binaries: list[Binary]
    metadata: Metadata | None
    path: Path
    links: dict[str, str]  # where each leads
    loads_libraries: bool  # its Python code opens libraries by itself
    loose: list[gpu.Loose]  # GPU code outside libraries
    unread: list[str]  # files that may hold more

    @property
    def is_for_windows(self) -> bool:
        if self.metadata and self.metadata.machines:
            return self.metadata.is_for_windows
        return bool(self.binaries) and all(binary.linking.is_windows for binary in self.binaries)

    @property
    def holders(self) -> list[Binary | gpu.Loose]:
        """All that may have GPU code."""
        return [*self.binaries, *self.loose]


def _on_disk(origin: Path, start: bytes, data: IO[bytes], scratch: Path) -> Path:
    """`start` has been read from `data` already."""
    if origin.is_dir() or containers.is_library(origin):
        return Path(data.name)
    with scratch.open("wb") as copy:
        copy.write(start)
        shutil.copyfileobj(data, copy)
    return scratch


@contextlib.contextmanager
def _damage_in(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries meet damage with exceptions of many kinds
        raise InputError(f"{name!r} is truncated or damaged: {str(error)[:200]}") from None


def read(path: Path) -> Package:
    files, found, texts = [], [], {}
    links, loads, loose, unread = {}, False, {}, []
    is_library, damage = containers.is_library(path), None
    with containers.members(path) as members, tempfile.TemporaryDirectory() as scratch:
        for name, data in members:
            files.append(name)
            if isinstance(data, str):
                links[name] = data
            elif data and sources.FILES.fullmatch(name):
                loads = loads or sources.loads_libraries(data)
            elif data and metadata.FILES.fullmatch(name):
                if len(content := data.read(_METADATA_LIMIT + 1)) > _METADATA_LIMIT:
                    raise InputError(f"{name[:200]!r} is past the limit of 16 MiB for metadata.")
                texts[name] = content.decode("utf-8-sig", errors="replace")
            elif data and gpu.LOOSE.fullmatch(name):
                file = _on_disk(path, b"", data, Path(scratch, "binary"))
                with _damage_in(name):
                    loose[name] = gpu.in_loose_file(file)
            elif data and name.endswith(".a"):
                unread += [name] * gpu.is_in_archive(data)
            elif data and (start := data.read(len(containers.ELF))) == containers.ELF:
                file = _on_disk(path, start, data, Path(scratch, "binary"))
                with _damage_in(name):
                    found.append(elf.read(name, file))
            elif (
                data
                and start.startswith(containers.PE)
                and (pe.FILES.fullmatch(name) or is_library)
            ):
                file = _on_disk(path, start, data, Path(scratch, "binary"))
                try:
                    with _damage_in(name):
                        found.append(pe.read(name, file))
                except InputError as error:
                    damage = damage or error
    try:
        about = metadata.parse(texts, path.name)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the metadata of {path} is damaged: {error!r:.200}") from None
    if about is None and path.is_file() and not containers.is_library(path):
        raise InputError(f"{path} holds no package metadata, so it is damaged or misnamed.")
    # To a package for Linux, a file for Windows is only data.
    is_for_linux = about and about.machines and not about.is_for_windows
    if damage and not is_for_linux:
        raise damage
    kept = (b for b in found if b and not (b.linking.is_windows and is_for_linux))
    readable = sorted(kept, key=lambda binary: binary.name)
    title = about.title if about else path.resolve().name
    unread += [name for name, code in loose.items() if code is None]
    pooled = gpu.loose({name: code for name, code in loose.items() if code})
    return Package(title, is_library, files, readable, about, path, links, loads, pooled, unread)
