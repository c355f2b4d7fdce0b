"""The `init` command."""

import argparse
import dataclasses
import re
import tempfile
from pathlib import Path
from typing import Any

from recipe_gen import output
from recipe_gen.commands.init import (
    doubts,
    draft,
    experiments,
    fetch,
    guesses,
    metadata,
    names,
    needs,
)
from recipe_gen.commands.init.findings import Findings, Outcome
from recipe_gen.commands.init.trials import GPU, Stage, World
from recipe_gen.errors import InputError
from recipe_gen.model import manifest, requirements, toolkits

_IMPORTED_AS = {"cython": "Cython", "scikit_build": "skbuild"}
_NO_STAND_IN = ("setuptools", "packaging", "pip", "cmake", "ninja")
_DRY = World(gpu=GPU, is_dry=True)


def _settings(root: Path) -> dict[str, Any]:
    """What a rehearsal has to know before it starts."""
    pyproject, about = metadata.pyproject_of(root), metadata.load(root, {})
    required, _ = needs.parsed(about.build_requires, toolkits.DRAFT_PYTHON)
    modules = (requirement.name.lower().replace("-", "_") for requirement in required)
    tables = pyproject.get("tool", {})
    return {
        "backend": pyproject.get("build-system", {}).get("build-backend"),
        "tool": {key: tables[key] for key in ("scikit-build", "meson-python") if key in tables},
        "name": about.name or "",
        "version": re.findall(r"^\d+(?:\.\d+)*|$", about.version or "")[0] or "0.0.0",
        "stand_ins": [_IMPORTED_AS.get(name, name) for name in modules if name not in _NO_STAND_IN],
    }


def _choose_torch(stage: Stage) -> tuple[Outcome, list[str]]:
    """One that the requirements admit, and that setup.py accepts. Gives a dry run with it."""
    first = stage.run(_DRY, learns=True)
    about = metadata.load(stage.root, first.setup)
    required, _ = needs.parsed([*about.requires, *about.build_requires], toolkits.DRAFT_PYTHON)
    bounds = [re.sub(r"\+[^,]*", "", str(r.specifier)) for r in required if r.name == "torch"]
    builds = [
        build
        for build in toolkits.torch_builds()
        if all(requirements.admits(f"pytorch {bound}", build.version) for bound in bounds if bound)
    ]
    may_refuse = "torch" in first.imports and re.search(
        "(?i)torch|version|assert", first.error or ""
    )
    for stage.torch in builds if may_refuse else builds[:1]:
        outcome = first if stage.torch.version == toolkits.DRAFT_TORCH else stage.run(_DRY, True)
        if not (outcome.error and may_refuse):
            return outcome, []
    stage.torch = (builds or toolkits.torch_builds())[0]
    return first, [] if builds else [f"no torch that conda-forge has is {', '.join(bounds)}."]


def _with_guesses(root: Path, found: Findings, reason: str) -> None:
    found.wanted = dataclasses.replace(found.wanted, error=reason)
    found.extensions, found.cpu_only = guesses.extensions(root, found.extensions), []


def draft_of(
    source: str, scratch: Path, folder: Path, subdirectory: str = ".", *, no_sandbox: bool = False
) -> str:
    """The text of a manifest that is to lie in `folder`."""
    with names.channel() as channel:
        fetched = fetch.fetch(source, scratch)
        root = (fetched.root / fetched.keys.get("subdirectory", subdirectory)).resolve()
        if not ((root / "setup.py").is_file() or (root / "pyproject.toml").is_file()):
            raise InputError(
                f"{source} has neither setup.py nor pyproject.toml, so pip cannot build it."
            )
        with Stage(root, scratch, _settings(root), toolkits.torch_builds()[0]).open() as stage:
            first, todos = _choose_torch(stage)
            found = experiments.investigate(stage, first)
        doubts.refuse_missing_files(root, found, source)
        scripts = found.wanted.scripts + found.wanted.said("scripts")
        if reason := doubts.lack_of_cuda(root, found, source):
            todos.insert(
                0,
                f"check [[modules]], [switches] and the requirements, which are guesses. {reason}",
            )
            _with_guesses(root, found, reason)
            scripts = list(dict.fromkeys(scripts + guesses.cmake_scripts(root)))
        places = f"({re.escape(str(root))}|{re.escape(str(scratch))})/"
        todos = [re.sub(places, "", todo) for todo in [*todos, *doubts.of(root, found)]]
        about = metadata.load(root, {**first.setup, **found.wanted.setup})
        project = draft.Project(
            dataclasses.replace(fetched, root=root), about, found, stage.torch, todos
        )
        return draft.text(project, channel, scripts, folder)


def write(source: str, path: Path, *, no_sandbox: bool = False) -> list[str]:
    """Gives the lines that are left to settle."""
    with tempfile.TemporaryDirectory(prefix="recipe-gen-") as scratch:
        text = draft_of(source, Path(scratch).resolve(), path.parent, no_sandbox=no_sandbox)
    output.replace({path: text.encode()})
    lines = enumerate(text.splitlines()[1:], 2)
    return [
        f"  line {number}: {line}" for number, line in lines if re.search("TODO|^# Note:", line)
    ]


def run(args: argparse.Namespace) -> int:
    path = args.output / manifest.FILE_NAME
    if path.exists() and not args.force:
        raise InputError(f"{path} exists. Choose another folder with -o, or pass --force.")
    todos = write(args.source, path)
    print(f"Wrote {path}. To settle before rendering:", *todos, sep="\n")
    return 0
