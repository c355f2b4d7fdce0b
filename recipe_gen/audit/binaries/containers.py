"""The files in a package of any kind, one after the other. Nothing is unpacked under its name."""

import bz2
import contextlib
import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from debian import arfile
from recipe_gen import limits
from recipe_gen.errors import InputError

ELF_MAGIC = b"\x7fELF"
PE_MAGIC = b"MZ"
_BLOCK = 2**20
_DAMAGE_ERRORS = (
    EOFError,
    OSError,
    ValueError,
    NotImplementedError,
    RuntimeError,
    tarfile.TarError,
    zipfile.BadZipFile,
    arfile.ArError,
    zlib.error,
    lzma.LZMAError,
)


class Member(NamedTuple):
    """A file has `content`, a link has `link_target`, and a folder has neither."""

    name: str
    content: IO[bytes] | None = None
    link_target: str | None = None


# Each member with its name and size as they are stored, which `limits.checked` judges.
_Listing = Generator[tuple[Member, str, int], None, None]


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


def _tar_member(tar: tarfile.TarFile, info: tarfile.TarInfo, prefix: str) -> Member:
    name = prefix + info.name.removeprefix("./")
    if info.issym():
        return Member(name, link_target=info.linkname)
    if info.islnk():  # a hard link names its file from the archive's root
        target = os.path.relpath(f"/{info.linkname}", os.path.dirname(f"/{info.name}"))
        return Member(name, link_target=target)
    if info.isfile():
        return Member(name, tar.extractfile(info))
    return Member(name)


def _list_tar(name: str, packed: Any, prefix: str = "") -> _Listing:
    decompress = _DECOMPRESSORS.get(Path(name).suffix.lower())
    if not decompress:
        raise ValueError(f"{name[:80]!r} has an unknown compression")
    with (
        decompress(packed) as stream,
        tarfile.open(fileobj=stream, mode="r|", tarinfo=limits.TarMember) as tar,
    ):
        for info in tar:
            yield _tar_member(tar, info, prefix), info.name, info.size
        # tarfile takes a damaged header for the end. Reading on also checks the checksum.
        if stream.read(_BLOCK).strip(b"\0"):
            raise ValueError("a file's header is damaged")


def _list_zip(path: Path) -> _Listing:
    is_conda = path.suffix.lower() == ".conda"
    with zipfile.ZipFile(path) as archive:
        index = ((info, info.filename, info.file_size) for info in archive.infolist())
        for info in list(limits.checked(path, index)):
            with archive.open(info) as content:
                if is_conda and info.filename.endswith(".tar.zst"):
                    yield from _list_tar(info.filename, content)
                else:
                    yield Member(info.filename, content), info.filename, info.file_size
                while content.read(_BLOCK):  # the checksum is checked at the end
                    pass


def _list_deb(path: Path) -> _Listing:
    with path.open("rb") as file:
        for part in arfile.ArFile(fileobj=file):
            if part.name.startswith("control.tar"):
                yield from _list_tar(part.name, part, prefix="DEBIAN/")
            elif part.name.startswith("data.tar"):
                yield from _list_tar(part.name, part)
                return
    raise ValueError("it has no data.tar")


def _list_tarball(path: Path) -> _Listing:
    with path.open("rb") as packed:
        yield from _list_tar(path.name, packed)


def _list_folder(path: Path) -> _Listing:
    for parent, folders, files in os.walk(path):
        folders.sort()
        links_to_folders = [name for name in folders if Path(parent, name).is_symlink()]
        for file_name in sorted(files + links_to_folders):
            file = Path(parent, file_name)
            name = file.relative_to(path).as_posix()
            if file.is_symlink():
                yield Member(name, link_target=os.readlink(file)), name, 0
            elif file.is_file():
                with file.open("rb") as content:
                    yield Member(name, content), name, file.stat().st_size
            else:
                yield Member(name), name, 0


def _list_library(path: Path) -> _Listing:
    with path.open("rb") as content:
        is_native = content.read(len(ELF_MAGIC)).startswith((ELF_MAGIC, PE_MAGIC))
        if not is_native and path.suffix.lower() not in (".ptx", ".fatbin"):
            kinds = ", ".join(_PACKAGE_READERS)
            raise InputError(f"{path} is not a folder, an ELF library, a DLL, or one of {kinds}.")
        content.seek(0)
        yield Member(path.name, content), path.name, path.stat().st_size


_PACKAGE_READERS = {
    ".conda": _list_zip,
    ".tar.bz2": _list_tarball,
    ".whl": _list_zip,
    ".deb": _list_deb,
}


def _list(path: Path) -> _Listing:
    if path.is_dir():
        return _list_folder(path)
    for suffix, reader in _PACKAGE_READERS.items():
        if path.name.lower().endswith(suffix):
            return reader(path)
    return _list_library(path)


def has_package_suffix(name: str) -> bool:
    return name.lower().endswith(tuple(_PACKAGE_READERS))


def is_library(path: Path) -> bool:
    """Whether it is one file with no package around it."""
    return not path.is_dir() and not has_package_suffix(path.name)


@contextlib.contextmanager
def members(path: Path) -> Iterator[Iterator[Member]]:
    """Each must be read before the next is taken, and inside the `with`, which reports damage."""
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"there is no file or folder {path}.")
    try:
        with contextlib.closing(_list(path)) as listing:
            yield limits.checked(path, listing)
    except _DAMAGE_ERRORS as error:
        if isinstance(error, OSError) and error.errno:  # the system's error, not the format's
            raise
        raise InputError(f"{path} is truncated or damaged: {error}. Fetch it again.") from None
