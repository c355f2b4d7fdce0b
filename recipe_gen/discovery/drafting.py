"""Fetches a project, and drafts its manifest in the sandbox."""

import dataclasses
import functools
import tempfile
from pathlib import Path

from recipe_gen.discovery import links, pipeline, workspace
from recipe_gen.discovery.infer import names
from recipe_gen.discovery.sandbox import runner
from recipe_gen.errors import InputError
from recipe_gen.files import output
from recipe_gen.sources import fetch

LIMITS = workspace.Limits()


@dataclasses.dataclass(frozen=True)
class Draft:
    text: str
    archives: dict[str, bytes]  # by name, those that have to lie beside the manifest


def _project_root(source: fetch.Fetched, subdirectory: str) -> Path:
    root = (source.root / source.keys.get("subdirectory", subdirectory)).resolve()
    if not ((root / "setup.py").is_file() or (root / "pyproject.toml").is_file()):
        raise InputError(
            f"{source.label} has neither setup.py nor pyproject.toml, so pip cannot build it."
        )
    return root


def draft_of(
    source: str, scratch: Path, folder: Path, subdirectory: str = ".", *, no_sandbox: bool = False
) -> Draft:
    """Drafts a manifest that will lie in `folder`. Afterwards, `scratch` is safe only to delete."""
    scratch = scratch.resolve()
    # A project from a repository's subfolder may use ../../build, so it gets parents of its own.
    parent = scratch / workspace.SOURCE / "1/2/3/4"
    parent.mkdir(parents=True)
    with names.download_index() as index_pipe:
        fetched = fetch.fetch(source, parent)
        archives = {}
        if fetched.private_archive:  # read before the project's scripts can change it
            archives[fetched.private_archive.name] = fetched.private_archive.read_bytes()
        todos = links.cut_outside_links(fetched, scratch / workspace.SOURCE)
        root = _project_root(fetched, subdirectory)
        path = fetched.path.resolve() if fetched.path else None
        job = pipeline.Job(
            source=dataclasses.replace(fetched, root=root, path=path),
            scratch=scratch,
            manifest_folder=folder.resolve(),
            index_pipe=index_pipe,
            limits=LIMITS,
            todos=todos,
        )
        text = runner.call(
            functools.partial(pipeline.draft_text, job),
            scratch,
            no_sandbox=no_sandbox,
            pass_fds=[index_pipe],
        )
    return Draft(text, archives)


def _lines_to_settle(text: str) -> list[str]:
    _, *body = text.splitlines()  # the first line only says what a TODO is
    return [
        f"  line {number}: {line}"
        for number, line in enumerate(body, 2)
        if "TODO" in line or line.startswith("# Note:")
    ]


def write(source: str, path: Path, *, no_sandbox: bool = False) -> list[str]:
    """Writes the draft to `path`. Returns its TODOs and notes, with their line numbers."""
    with tempfile.TemporaryDirectory(prefix="recipe-gen-") as scratch:
        draft = draft_of(source, Path(scratch), path.parent, no_sandbox=no_sandbox)
    archives = {path.with_name(name): content for name, content in draft.archives.items()}
    for archive, content in archives.items():
        if archive.exists() and archive.read_bytes() != content:
            raise InputError(f"{archive} exists, and is not what was downloaded. Move it.")
    output.replace({**archives, path: draft.text.encode()})
    return _lines_to_settle(draft.text)
