"""Puts a scratch copy of a project on disk: from a folder, an archive, a URL or a package index."""

import os
import re
import shutil
import tarfile
import urllib.parse
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from recipe_gen import limits
from recipe_gen.commands.init import git, index
from recipe_gen.errors import InputError
from recipe_gen.urls import hide_credentials

_NOT_SOURCE = (".git", ".tox", ".venv", "__pycache__", "node_modules")
_URL = re.compile(r"(?:[\w.-]+\s+@\s*)?((?:[a-zA-Z+]+://|git@)\S+)")
_ARCHIVE = re.compile(r"(?i)\.(tar(\.\w+)?|tgz|tbz2?|txz|zip)$|/tarball/|/tar\.gz/")


@dataclass(frozen=True)
class Fetched:
    root: Path  # the scratch copy
    path: Path | None = None
    keys: dict[str, str] = field(default_factory=dict)  # the rest of the manifest's [source]
    version: str | None = None  # that its tag or its URL names
    notices: list[str] = field(default_factory=list)
    label: str = ""  # what to call the source in messages: as it was given, less any credentials


def _untar(tar: tarfile.TarFile, members: Iterable[tarfile.TarInfo], scratch: Path) -> None:
    """Links come last. Until then no path can lead outside, which saves resolving each one."""
    others = []
    for member in members:
        if member.isfile() and (data := tar.extractfile(member)):
            path = scratch / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                shutil.copyfileobj(data, file)
        elif not member.isdir():
            others.append(member)
    tar.extractall(scratch, others, filter="data")


def _unpack(archive: Path, scratch: Path) -> Path:
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                listed = ((info, info.filename, info.file_size) for info in zipped.infolist())
                zipped.extractall(scratch, list(limits.checked(archive, listed)))
        else:
            with tarfile.open(archive, tarinfo=limits.TarMember) as tar:
                _untar(tar, limits.checked(archive, ((m, m.name, m.size) for m in tar)), scratch)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, KeyError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise InputError(f"{archive} is not a sound sdist (.tar.gz or .zip): {reason}.") from None
    scratch.mkdir(exist_ok=True)
    entries = list(scratch.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else scratch


def _copy(folder: Path, scratch: Path) -> Path:
    def entries() -> Iterator[tuple[None, str, int]]:
        for parent, folders, files in os.walk(folder):
            folders[:] = [name for name in folders if name not in _NOT_SOURCE]
            yield from ((None, name, Path(parent, name).lstat().st_size) for name in files)

    list(limits.checked(folder, entries()))
    ignored = shutil.ignore_patterns(*_NOT_SOURCE)
    return Path(shutil.copytree(folder, scratch, symlinks=True, ignore=ignored))


def _from_git(url: str, copy: Path) -> Fetched:
    """As pip reads it, with @REV at the end. Without that, the newest stable tag."""
    repository, rev = re.findall(r"((?:\w+://[^/]*|git@[^:/]*).*?)(?:@([^@]+))?/?$", url)[0]
    tag = rev or git.newest_tag(repository)
    copy.mkdir()
    commit = git.check_out(repository, tag or "HEAD", copy)
    shutil.rmtree(copy / ".git")
    is_tag = tag and (not rev or rev in git.tags(repository))  # a branch moves
    public = index.without_credentials(repository) if url.startswith("http") else repository
    keys = {"git": public, "rev": str(tag) if is_tag else commit}
    version = git.version_in(keys["rev"]) if is_tag else None
    notices = [] if tag else [f"{public} has no tag of a stable release, so this is its HEAD."]
    return Fetched(copy, None, keys, str(version) if version else None, notices)


def _from_url(text: str, scratch: Path) -> Fetched:
    url, fragment = urllib.parse.urldefrag(text)
    path, copy = urllib.parse.urlsplit(url).path, scratch / "project"
    if path.lower().endswith(".whl"):
        raise InputError(
            f"{Path(path).name} is a wheel. Give an sdist, a source archive or a git URL."
        )
    if url.startswith(("git+", "git@")) or not _ARCHIVE.search(path):
        fetched = _from_git(url.removeprefix("git+"), copy)
    else:
        (scratch / "download").mkdir()
        archive = index.download(url, scratch / "download")
        keys = {"url": index.without_credentials(url), "sha256": index.sha256(archive)}
        version = re.search(r"\d+(\.\d+)+", archive.name)
        fetched = Fetched(_unpack(archive, copy), None, keys, version[0] if version else None)
    for subdirectory in urllib.parse.parse_qs(fragment).get("subdirectory", []):
        if not (fetched.root / subdirectory).resolve().is_relative_to(fetched.root):
            raise InputError(f"the subdirectory {subdirectory} is outside the project.")
        fetched.keys["subdirectory"] = subdirectory
    return fetched


def _fetch(source: str, scratch: Path) -> Fetched:
    path, copy = Path(source), scratch / "project"
    if url := _URL.fullmatch(source.strip()):
        return _from_url(url[1], scratch)
    if path.is_dir():
        return Fetched(_copy(path, copy), path)
    if path.is_file():
        return Fetched(_unpack(path, copy), path, {"sha256": index.sha256(path)})
    try:
        requirement = Requirement(source)
    except InvalidRequirement:
        requirement = None
    if requirement is None or requirement.url or source.endswith((".gz", ".zip", ".whl")):
        raise InputError(f"{source} is not a folder, an sdist, a URL or NAME[==VERSION].")
    archive, address, notices = index.release(requirement, scratch)
    keys = {"url": address, "sha256": index.sha256(archive)}
    return Fetched(_unpack(archive, copy), None, keys, notices=notices)


def fetch(source: str, scratch: Path) -> Fetched:
    return replace(_fetch(source, scratch), label=hide_credentials(source))
