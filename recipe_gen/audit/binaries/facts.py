"""Reads a package once, into a record of facts."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from recipe_gen.audit.binaries import containers, elf, file_lists, gpu, metadata, pe, sources
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.file_lists import FileList
from recipe_gen.audit.binaries.metadata import Metadata
from recipe_gen.errors import InputError
from recipe_gen.runtime.gpucode.fatbin import MissingDecompressorError
from recipe_gen.runtime.gpucode.units import Unit
from recipe_gen.urls import hide_credentials

_METADATA_MIB = 16
_FILE_LIST_MIB = 128  # enough for the most files that a package may have
_MACH_O = (b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe")
_UNIVERSAL_MACH_O = b"\xca\xfe\xba\xbe"  # Java's classes start so too
_ARCHIVE = re.compile(r"(?i)(?!info/).*\.(whl|conda|deb|egg|zip|tar|tgz|tar\.(gz|bz2|xz|zst))")


class NoMetadataError(InputError):
    """An archive is named like a package and is none."""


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
    loose: list[gpu.Loose]  # GPU code outside shared libraries and programs
    unread: list[str]  # files that may hold more
    file_lists: list[FileList]
    unsupported: list[str]  # native files for macOS, or for a 32-bit or big-endian processor

    @property
    def archives(self) -> list[str]:
        """Those among its files. They were not opened."""
        return list(filter(_ARCHIVE.fullmatch, self.files))

    @property
    def is_for_windows(self) -> bool:
        if self.metadata and self.metadata.machines:
            return self.metadata.is_for_windows
        return bool(self.binaries) and all(binary.linking.is_windows for binary in self.binaries)

    @property
    def holders(self) -> list[Binary | gpu.Loose]:
        """All that may have GPU code."""
        return [*self.binaries, *self.loose]


@contextlib.contextmanager
def damage_in(name: str) -> Iterator[None]:
    """Turns a failure to read a native file into an error message."""
    try:
        yield
    except MissingDecompressorError as error:
        raise InputError(f"{name!r}: {error}") from None
    except Exception as error:  # the libraries meet damage with exceptions of many kinds
        raise InputError(f"{name!r} is truncated or damaged: {str(error)[:200]}") from None


def _text(name: str, data: IO[bytes], limit_mib: int) -> str:
    content = data.read(limit_mib * 2**20 + 1)
    if len(content) > limit_mib * 2**20:
        raise InputError(f"{name[:200]!r} is past the limit of {limit_mib} MiB for metadata.")
    return content.decode("utf-8-sig", errors="replace")


class _Contents:
    """Collects what each file of a package shows."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.is_library = containers.is_library(path)
        self._is_unpacked = self.is_library or path.is_dir()
        self._scratch = scratch
        self.files: list[str] = []
        self.links: dict[str, str] = {}
        self.loads_libraries = False
        self.metadata_texts: dict[str, str] = {}
        self.list_texts: dict[str, str] = {}
        self.binaries: list[Binary] = []
        self.unsupported: list[str] = []
        self.gpu_files: dict[str, list[Unit] | None] = {}
        self.static_libraries: list[gpu.Loose] = []
        self.damaged_dll: InputError | None = None  # harmless in a package for Linux

    def add(self, name: str, data: IO[bytes] | str | None) -> None:
        self.files.append(name)
        if data is None:
            return
        if isinstance(data, str):
            self.links[name] = data
        elif sources.FILES.fullmatch(name):
            self.loads_libraries = self.loads_libraries or sources.loads_libraries(data)
        elif metadata.FILES.fullmatch(name):
            self.metadata_texts[name] = _text(name, data, _METADATA_MIB)
        elif file_lists.FILES.fullmatch(name):
            self.list_texts[name] = _text(name, data, _FILE_LIST_MIB)
        elif gpu.LOOSE.fullmatch(name):
            file = self._on_disk(b"", data)
            with damage_in(name):
                self.gpu_files[name] = gpu.in_loose_file(file)
        elif name.endswith(".a"):
            file = self._on_disk(b"", data)
            with damage_in(name):
                if code := gpu.in_static_library(file):
                    self.static_libraries.append(gpu.Loose(name, code))
        else:
            self._add_if_native(name, data)

    def _add_if_native(self, name: str, data: IO[bytes]) -> None:
        start = data.read(len(containers.ELF))
        if start == containers.ELF:
            file = self._on_disk(start, data)
            with damage_in(name):
                self._add_binary(name, elf.read(name, file))
        elif start.startswith(containers.PE) and (pe.FILES.fullmatch(name) or self.is_library):
            file = self._on_disk(start, data)
            try:
                with damage_in(name):
                    self._add_binary(name, pe.read(name, file))
            except InputError as error:
                self.damaged_dll = self.damaged_dll or error
        elif start in _MACH_O or (start == _UNIVERSAL_MACH_O and not name.endswith(".class")):
            self.unsupported.append(name)

    def _add_binary(self, name: str, binary: Binary | None) -> None:
        if binary:
            self.binaries.append(binary)
        else:
            self.unsupported.append(name)

    def _on_disk(self, start: bytes, data: IO[bytes]) -> Path:
        """`start` has been read from `data` already."""
        if self._is_unpacked:
            return Path(data.name)
        with self._scratch.open("wb") as copy:
            copy.write(start)
            shutil.copyfileobj(data, copy)
        return self._scratch


def read(path: Path) -> Package:
    with containers.members(path) as members, tempfile.TemporaryDirectory() as scratch:
        contents = _Contents(path, Path(scratch, "binary"))
        for name, data in members:
            contents.add(name, data)
    try:
        about = metadata.parse(contents.metadata_texts, path.name)
        lists = file_lists.parse(contents.list_texts)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        reason = hide_credentials(repr(error))[:200]
        raise InputError(f"the metadata of {path} is damaged: {reason}") from None
    if about is None and path.is_file() and not contents.is_library:
        raise NoMetadataError(f"{path} holds no package metadata, so it is damaged or misnamed.")
    binaries, unsupported = contents.binaries, contents.unsupported
    if about and about.machines and not about.is_for_windows:
        # To a package for Linux, a file for Windows is only data.
        binaries = [binary for binary in binaries if not binary.linking.is_windows]
    elif contents.damaged_dll:
        raise contents.damaged_dll
    if about and (about.is_pure or not about.is_for_windows):  # such as pip's script launchers
        unsupported = [name for name in unsupported if not pe.FILES.fullmatch(name)]
    readable_gpu_files = {name: code for name, code in contents.gpu_files.items() if code}
    return Package(
        title=about.title if about else path.resolve().name,
        is_library=contents.is_library,
        files=contents.files,
        binaries=sorted(binaries, key=lambda binary: binary.name),
        metadata=about,
        path=path,
        links=contents.links,
        loads_libraries=contents.loads_libraries,
        loose=gpu.loose(readable_gpu_files) + contents.static_libraries,
        unread=[name for name, code in contents.gpu_files.items() if code is None],
        file_lists=lists,
        unsupported=unsupported,
    )
