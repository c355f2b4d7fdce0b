"""Fetches a project, and drafts its manifest in the sandbox."""

import dataclasses
import functools
import re
import tempfile
from pathlib import Path

from recipe_gen.discovery import links, pipeline
from recipe_gen.discovery.findings import SURROUNDINGS, Limits
from recipe_gen.discovery.infer import names
from recipe_gen.discovery.sandbox import runner
from recipe_gen.errors import InputError
from recipe_gen.files import output
from recipe_gen.sources import fetch

LIMITS = Limits()


@dataclasses.dataclass(frozen=True)
class Draft:
    text: str
    archives: dict[str, bytes]  # by name, those that have to lie beside the manifest


def draft_of(
    source: str, scratch: Path, folder: Path, subdirectory: str = ".", *, no_sandbox: bool = False
) -> Draft:
    """A manifest that is to lie in `folder`. Afterwards, only delete `scratch`."""
    scratch = scratch.resolve()
    # A project from a repository's subfolder may use ../../build, so it gets parents of its own.
    parent = scratch / SURROUNDINGS / "1/2/3/4"
    parent.mkdir(parents=True)
    with names.listing() as channel_listing:
        fetched = fetch.fetch(source, parent)
        archives = {}
        if fetched.private_archive:  # read before the project's scripts can change it
            archives[fetched.private_archive.name] = fetched.private_archive.read_bytes()
        todos = links.cut_those_leading_out(fetched, scratch / SURROUNDINGS)
        root = (fetched.root / fetched.keys.get("subdirectory", subdirectory)).resolve()
        if not ((root / "setup.py").is_file() or (root / "pyproject.toml").is_file()):
            raise InputError(
                f"{fetched.label} has neither setup.py nor pyproject.toml, so pip cannot build it."
            )
        path = fetched.path.resolve() if fetched.path else None
        job = pipeline.Job(
            fetched=dataclasses.replace(fetched, root=root, path=path),
            scratch=scratch,
            manifest_folder=folder.resolve(),
            channel_listing=channel_listing,
            limits=LIMITS,
            todos=todos,
        )
        text = runner.call(
            functools.partial(pipeline.draft_text, job),
            scratch,
            no_sandbox=no_sandbox,
            pass_fds=[channel_listing],
        )
    return Draft(text, archives)


def write(source: str, path: Path, *, no_sandbox: bool = False) -> list[str]:
    """Gives the lines that are left to settle."""
    with tempfile.TemporaryDirectory(prefix="recipe-gen-") as scratch:
        draft = draft_of(source, Path(scratch).resolve(), path.parent, no_sandbox=no_sandbox)
    archives = {path.with_name(name): content for name, content in draft.archives.items()}
    for archive, content in archives.items():
        if archive.exists() and archive.read_bytes() != content:
            raise InputError(f"{archive} exists, and is not what was downloaded. Move it.")
    output.replace({**archives, path: draft.text.encode()})
    lines = enumerate(draft.text.splitlines()[1:], 2)
    return [
        f"  line {number}: {line}" for number, line in lines if re.search("TODO|^# Note:", line)
    ]
