"""The files in a package of any kind, one after the other. Nothing is unpacked under its name."""

import bz2
import contextlib
import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from debian import arfile
from recipe_gen import limits
from recipe_gen.errors import InputError

ELF, PE = b"\x7fELF", b"MZ"
# A name and its content: a link's is where it leads, and a folder has none.
Member = tuple[str, IO[bytes] | str | None]
_Listing = Iterator[tuple[Member, str, int]]


@contextlib.contextmanager
def _open_zstd(packed: Any) -> Iterator[IO[bytes]]:
    try:
        import zstandard
    except ImportError:
        raise InputError(
            "this package is packed with zstd. Install the Python package zstandard."
        ) from None
    try:
        with zstandard.open(packed) as stream:
            yield stream
    except zstandard.ZstdError as error:
        raise ValueError(error) from None


_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".bz2": bz2.open,
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".tar": contextlib.nullcontext,
}
_DAMAGE = (
    *(EOFError, OSError, ValueError, NotImplementedError, RuntimeError),
    *(tarfile.TarError, zipfile.BadZipFile, arfile.ArError),
    *(zlib.error, lzma.LZMAError),
)


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes] | str | None:
    if member.issym():
        return member.linkname
    if member.islnk():  # a hard link names its file from the archive's root
        return os.path.relpath(f"/{member.linkname}", os.path.dirname(f"/{member.name}"))
    return tar.extractfile(member) if member.isfile() else None


def _tar(name: str, packed: Any, prefix: str = "") -> _Listing:
    if not (decompress := _DECOMPRESSORS.get(Path(name).suffix.lower())):
        raise ValueError(f"{name[:80]!r} has an unknown compression")
    with (
        decompress(packed) as stream,
        tarfile.open(fileobj=stream, mode="r|", tarinfo=limits.TarMember) as tar,
    ):
        for member in tar:
            name = prefix + member.name.removeprefix("./")
            yield (name, _content(tar, member)), member.name, member.size
        # tarfile takes a damaged header for the end. Reading on also checks the checksum.
        if stream.read(2**20).strip(b"\0"):
            raise ValueError("a file's header is damaged")


def _zip(path: Path) -> _Listing:
    with zipfile.ZipFile(path) as archive:
        listed = ((info, info.filename, info.file_size) for info in archive.infolist())
        for info in list(limits.checked(path, listed)):
            with archive.open(info) as data:
                if path.suffix.lower() == ".conda" and info.filename.endswith(".tar.zst"):
                    yield from _tar(info.filename, data)
                else:
                    yield (info.filename, data), info.filename, info.file_size
                while data.read(2**20):  # the checksum is checked at the end
                    pass


def _deb(path: Path) -> _Listing:
    with path.open("rb") as file:
        for data in arfile.ArFile(fileobj=file):
            if data.name.startswith(("control.tar", "data.tar")):
                prefix = "DEBIAN/" if data.name.startswith("control") else ""
                yield from _tar(data.name, data, prefix)
                if data.name.startswith("data"):
                    return
    raise ValueError("it has no data.tar")


def _tarball(path: Path) -> _Listing:
    with path.open("rb") as packed:
        yield from _tar(path.name, packed)


def _folder(path: Path) -> _Listing:
    for parent, folders, names in os.walk(path):
        folders.sort()
        names += [name for name in folders if Path(parent, name).is_symlink()]
        for file in (Path(parent, name) for name in sorted(names)):
            name = file.relative_to(path).as_posix()
            if file.is_symlink() or not file.is_file():
                yield (name, os.readlink(file) if file.is_symlink() else None), name, 0
                continue
            with file.open("rb") as data:
                yield (name, data), name, file.stat().st_size


def _library(path: Path) -> _Listing:
    with path.open("rb") as data:
        is_named = path.suffix.lower() in (".ptx", ".fatbin")
        if not (data.read(len(ELF)).startswith((ELF, PE)) or is_named):
            kinds = ", ".join(_READERS)
            raise InputError(f"{path} is not a folder, an ELF library, a DLL, or one of {kinds}.")
        data.seek(0)
        yield (path.name, data), path.name, path.stat().st_size


_READERS = {".conda": _zip, ".tar.bz2": _tarball, ".whl": _zip, ".deb": _deb}


def _reader(path: Path) -> Callable[[Path], _Listing]:
    by_name = (reader for end, reader in _READERS.items() if path.name.lower().endswith(end))
    return _folder if path.is_dir() else next(by_name, _library)


def has_package_suffix(name: str) -> bool:
    return name.lower().endswith(tuple(_READERS))


def is_library(path: Path) -> bool:
    return _reader(path) is _library


@contextlib.contextmanager
def members(path: Path) -> Iterator[Iterator[Member]]:
    """Each must be read before the next is taken, and inside the `with`, which reports damage."""
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"there is no file or folder {path}.")
    try:
        with contextlib.closing(_reader(path)(path)) as listing:  # type: ignore[type-var]
            yield limits.checked(path, listing)
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{path} is truncated or damaged: {error}. Fetch it again.") from None
