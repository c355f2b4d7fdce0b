"""From a copy of a project to the text of its draft. All of this runs inside the sandbox.

That includes reading the copy, where the project's scripts may have left links to any file.
"""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recipe_gen.discovery.build_systems.trials import GPU, Stage, World
from recipe_gen.discovery.draft import manifest_text
from recipe_gen.discovery.findings import SURROUNDINGS, Findings, Limits, Outcome
from recipe_gen.discovery.infer import doubts, experiments, names, needs
from recipe_gen.discovery.static import guesses, metadata
from recipe_gen.model import requirements, toolkits
from recipe_gen.sources.fetch import Fetched

_IMPORTED_AS = {"cython": "Cython", "scikit_build": "skbuild"}
_NO_STAND_IN = ("setuptools", "packaging", "pip", "cmake", "ninja")
_DRY = World(gpu=GPU, is_dry=True)


@dataclass(frozen=True)
class Job:
    """Its paths are absolute."""

    fetched: Fetched  # whose root holds setup.py or pyproject.toml
    scratch: Path
    manifest_folder: Path
    channel_listing: int  # a descriptor from names.listing()
    limits: Limits
    todos: list[str]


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


def _with_relative_paths(text: str, root: Path, scratch: Path) -> str:
    for depth, folder in enumerate([root, *root.parents]):
        if folder.is_relative_to(scratch / SURROUNDINGS):
            text = text.replace(f"{folder}/", "../" * depth)
    return text.replace(f"{scratch}/", "")


def draft_text(job: Job) -> str:
    root, scratch, label = job.fetched.root, job.scratch, job.fetched.label
    stage = Stage(root, scratch, _settings(root), toolkits.torch_builds()[0], job.limits)
    with stage.open():
        first, todos = _choose_torch(stage)
        found = experiments.investigate(stage, first)
    doubts.refuse_missing_files(root, found, label)
    scripts = found.wanted.scripts + found.wanted.said("scripts")
    if reason := doubts.lack_of_cuda(root, found, label):
        todos.insert(
            0,
            f"check [[modules]], [switches] and the requirements, which are guesses. {reason}",
        )
        _with_guesses(root, found, reason)
        scripts = list(dict.fromkeys(scripts + guesses.cmake_scripts(root)))
    todos = [
        _with_relative_paths(todo, root, scratch) for todo in [*todos, *doubts.of(root, found)]
    ]
    about = metadata.load(root, {**first.setup, **found.wanted.setup})
    project = manifest_text.Project(job.fetched, about, found, stage.torch, [*todos, *job.todos])
    return manifest_text.text(
        project, names.Channel(job.channel_listing), scripts, job.manifest_folder
    )
