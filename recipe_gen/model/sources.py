"""Where the source comes from, and how that follows the version."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from recipe_gen.errors import InputError
from recipe_gen.model import manifest, plan
from recipe_gen.model.conditions import Entry
from recipe_gen.model.entries import Jinja
from recipe_gen.model.manifest import Manifest

VERSION = "{version}"
_SAFE = re.compile(r"[\w:/.~%+=?&@#,-]*", re.ASCII)  # in YAML, Jinja and selectors alike
# A folder that is named for one upload, by a hash or a UUID. No other release is in it.
_HASHED_FOLDER = re.compile(r"(?i)/(?:[0-9a-f]{12,}|[0-9a-f]{8}(?:-[0-9a-f]{4,12}){4})/")


def following(text: str, version: str) -> str:
    """A URL or a tag, with {version} wherever its path spells out the version."""
    host, path = re.findall(r"(?s)^(\w+://[^/]*)?(.*)", text)[0]
    start = r"(?:(?<![A-Za-z\d.%])|(?<=[^A-Za-z\d][vb])|(?<=^[vb]))"  # as in -1.0, /v1.0 and b100
    alone = rf"{start}{re.escape(version)}(?!\.?\d|[A-Za-z])"
    if VERSION in text or not _SAFE.fullmatch(text) or _HASHED_FOLDER.search(path):
        return text
    return str(host + re.sub(alone, VERSION, path))


def templates(project: Manifest) -> list[str | None]:
    """Each source's URL or revision. Only the first is taken to follow the version unasked."""
    first, *rest = (
        source.published(source.url) if source.url else source.rev for source in project.sources
    )
    return [first and following(first, project.package.version), *rest]


def credential_notices(project: Manifest) -> Iterator[str]:
    for source in project.sources:
        url = source.url or source.git
        if url and url.has_credentials and not source.url_is_public:
            yield (
                f"The recipe has {url}, without what may be credentials. The builders read a login "
                "from ~/.netrc. If the whole URL may be published, set `url-is-public = true`."
            )


def follows_version(project: Manifest) -> bool:
    return VERSION in (templates(project)[0] or "")


def _spelt(template: str, quote: str = "") -> str | Jinja:
    if VERSION not in template:
        return template
    if not _SAFE.fullmatch(template.replace(VERSION, "")):
        raise InputError(
            f"{template[:200]!r} has {VERSION} among characters that no URL or tag has. "
            "Write those as %XX."
        )
    return Jinja(quote + template.replace(VERSION, "{{ version }}") + quote)


def resolve(project: Manifest, home: Path, recipe: Path, is_feedstock: bool) -> list[plan.Source]:
    """`home` is the manifest's folder."""

    def relative(path: str) -> str:
        return os.path.relpath((home / path).resolve(), recipe.resolve())

    def patch(entry: Entry) -> Entry:
        if not (home / entry.value).is_file():
            raise InputError(
                f"there is no patch {home / entry.value}. Paths start at the manifest."
            )
        if is_feedstock and relative(entry.value).startswith("../"):
            raise InputError(
                f"the patch {entry.value} is outside {recipe}, where conda-forge's builds would "
                "not find it. Move it there."
            )
        return Entry(relative(entry.value), entry.when)

    def resolved(source: manifest.Source, template: str | None) -> plan.Source:
        return plan.Source(
            url=_spelt(template) if template and source.url else None,
            path=source.path and relative(source.path),
            sha256=source.sha256 and source.sha256.lower(),
            git=source.published(source.git) if source.git else None,
            rev=_spelt(template, '"') if template and source.git else None,
            folder=source.folder,
            file_name=source.file_name,
            patches=list(map(patch, source.patches)),
            when=source.condition,
        )

    return list(map(resolved, project.sources, templates(project)))
