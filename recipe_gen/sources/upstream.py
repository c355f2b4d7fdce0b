"""Finds a project's releases, and fetches one: from its URL, the package index, git or the disk."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_version
from packaging.version import InvalidVersion, Version

from recipe_gen.errors import InputError
from recipe_gen.model.manifest import Source
from recipe_gen.model.sources import VERSION, following
from recipe_gen.sources import download, git, index
from recipe_gen.sources.download import DownloadError
from recipe_gen.urls import Url

# An archive that GitHub or GitLab makes of a tag, or a file attached to its release.
_FORGE = re.compile(
    r"(?P<repository>.+?)/(?:-/)?(?:archive/(?:refs/tags/)?|releases/download/)"
    r"(?P<tag>[^/]*\{version\}[^/]*?)(?:/.*|\.tar\.\w+|\.tgz|\.zip)"
)
_SDIST = re.compile(r"(?P<name>[\w.-]+)-(?:\{version\}|\d[\w.+!]*)\.(?:tar\.\w+|tgz|zip)")


class Origin(NamedTuple):
    source: Source
    template: Url  # its URL, revision or path, with {version} where it follows that
    home: Path  # the manifest's folder

    @property
    def follows_version(self) -> bool:
        return VERSION in self.template.reveal()

    def at(self, version: str) -> Url:
        return self.template.with_text(self.template.reveal().replace(VERSION, version))


class Release(NamedTuple):
    path: Path  # an archive or a folder
    keys: dict[str, str]  # for its table in the manifest


def origin(source: Source, version: str | None, home: Path) -> Origin:
    """With a version, text that spells it out is taken to follow it."""
    text = source.url.reveal() if source.url else source.rev or source.path or ""
    if version:
        text = following(text, version)
    return Origin(source, download.file_url(text) if source.url else Url(text), home)


def _versions(names: Iterable[str], template: str) -> list[str]:
    pattern = re.escape(template).replace(re.escape(VERSION), r"(\d[\w.+!]*)")
    return [match[1] for name in names if (match := re.fullmatch(pattern, name))]


def _repository(origin: Origin, place: Url) -> Url:
    return place if ":" in str(place) else Url(str(origin.home / str(place)))


def _sdists_on_index(origin: Origin) -> list[index.File]:
    """Its sdists, if the index has this very project: a stranger's may have its name."""
    source = origin.source
    match = _SDIST.fullmatch(download.file_name(source.url)) if source.url else None
    if match is None:
        return []
    sdists = [file for file in index.files(match["name"]) if not file.is_wheel]

    def is_ours(file: index.File) -> bool:
        if file.sha256:
            return file.sha256 == str(source.sha256).lower()
        ours = {str(source.url), str(origin.at(str(file.version)))}
        return not ours.isdisjoint({str(file.url), str(index.lasting_url(file))})

    return sdists if any(map(is_ours, sdists)) else []


def _known_versions(origin: Origin) -> list[str] | None:
    """None if there is no place that lists them."""
    source, template = origin.source, origin.template.reveal()
    if source.git:
        tags = git.tags(_repository(origin, source.git))
        forms = [template] if origin.follows_version else [VERSION, f"v{VERSION}"]
        return [version for form in forms for version in _versions(tags, form)] or None
    if source.path:
        if not origin.follows_version:
            return None
        pattern = str(origin.home / template)
        return _versions(glob.glob(glob.escape(pattern).replace(VERSION, "*")), pattern) or None
    if forge := _FORGE.fullmatch(template):
        repository = origin.template.with_text(forge["repository"])
        return _versions(git.tags(repository), forge["tag"]) or None
    if sdists := _sdists_on_index(origin):
        return [str(file.version) for file in sdists if not file.is_yanked]
    return None


def newest(origin: Origin, current: str) -> str:
    """The newest stable release, or `current` if none is newer."""
    known, parsed = _known_versions(origin), {}
    for text in [current, *(known or [])]:
        try:
            parsed[text] = Version(text)
        except InvalidVersion:
            continue
    if known is None or current not in parsed:
        raise InputError(f"no releases can be listed for {origin.template}. Name one with --to.")
    stable = (
        text for text, version in parsed.items() if text == current or not version.is_prerelease
    )
    return max(stable, key=parsed.__getitem__)


def _from_git(origin: Origin, place: Url, version: str, scratch: Path, is_current: bool) -> Release:
    repository, rev = _repository(origin, place), origin.template.reveal()
    if not (origin.follows_version or is_current):
        tags = git.tags(repository)
        rev = tags.get(f"v{version}") or tags.get(version, "")
        if not rev:
            raise InputError(
                f"{repository} has no tag v{version} or {version}. Change `rev` by hand."
            )
    git.check_out(repository, rev.replace(VERSION, version), scratch)
    return Release(scratch, {"rev": rev})


def _from_index(origin: Origin, version: str, scratch: Path) -> Release | None:
    """For a URL that does not lead to this version: it holds a hash, or the file was renamed."""
    sdists = [
        file
        for file in _sdists_on_index(origin)
        if canonicalize_version(file.version) == canonicalize_version(version)
    ]
    if not sdists:
        return None
    sdist = index.save(min(sdists, key=lambda file: file.is_yanked), scratch)
    if sdist.address is None:
        raise InputError(
            f"the index's URL for {sdist.archive.name} may hold a token, so it was not written. "
            "Change `url`, `sha256` and `version` by hand."
        )
    url = following(sdist.address, version)
    return Release(sdist.archive, {"url": url, "sha256": download.sha256(sdist.archive)})


def _does_not_follow(origin: Origin) -> InputError:
    return InputError(
        f"{origin.template} does not hold the version, or also holds a hash, so the new release's "
        f"cannot be told from it. Change it and `sha256` by hand, or put {VERSION} into it."
    )


def _from_url(origin: Origin, version: str, scratch: Path, is_current: bool) -> Release:
    problem = _does_not_follow(origin)
    if origin.follows_version or is_current:
        try:
            archive = download.save(origin.at(version), scratch)
        except DownloadError as error:
            problem = error
        else:
            # The manifest's own URL goes back into it as the user wrote it.
            keys = {"url": origin.template.reveal(), "sha256": download.sha256(archive)}
            return Release(archive, keys)
    if release := _from_index(origin, version, scratch):
        return release
    raise problem


def get(origin: Origin, version: str, scratch: Path, is_current: bool = False) -> Release:
    """`is_current` says that the source, as it is written, is this version's."""
    source = origin.source
    scratch.mkdir()
    if source.git:
        return _from_git(origin, source.git, version, scratch, is_current)
    if source.url:
        return _from_url(origin, version, scratch, is_current)
    if not source.sha256:
        return Release(origin.home / str(source.path), {})
    if not (origin.follows_version or is_current):
        raise _does_not_follow(origin)
    path = origin.at(version).reveal()
    if not (archive := origin.home / path).is_file():
        raise InputError(f"there is no {archive}. Put the new release's archive there.")
    return Release(archive, {"path": path, "sha256": download.sha256(archive)})
