"""Chooses the torch release to draft for."""

import re
from dataclasses import dataclass, field

from recipe_gen.discovery.results import BuildResult
from recipe_gen.discovery.simulator import Scenario, Simulator
from recipe_gen.discovery.static import metadata
from recipe_gen.model import requirements, toolkits
from recipe_gen.model.toolkits import TorchBuild

_DRY_RUN = Scenario(dry_run=True)


@dataclass(frozen=True)
class TorchChoice:
    build: TorchBuild
    dry_run: BuildResult  # on a machine with a GPU
    todos: list[str] = field(default_factory=list)


def _declared_bounds(project: metadata.Metadata) -> list[str]:
    """Without local versions such as +cu118."""
    lines = [*project.requires, *project.build_requires]
    declared = metadata.parse_requirements(lines, toolkits.DRAFT_PYTHON).valid
    specifiers = [str(item.specifier) for item in declared if item.name == "torch"]
    return [re.sub(r"\+[^,]*", "", specifier) for specifier in specifiers if specifier]


def _satisfies(build: TorchBuild, bounds: list[str]) -> bool:
    return all(requirements.admits(f"pytorch {bound}", build.version) for bound in bounds)


def _may_refuse_version(result: BuildResult) -> bool:
    mentions_version = re.search("(?i)torch|version|assert", result.error or "")
    return "torch" in result.imports and bool(mentions_version)


def choose(simulator: Simulator) -> TorchChoice:
    """One that the requirements admit, and that setup.py accepts. The simulator then keeps it."""
    usual = simulator.torch
    first_run = simulator.run(_DRY_RUN, adapt=True)
    bounds = _declared_bounds(metadata.load(simulator.root, first_run.setup))
    candidates = [build for build in toolkits.torch_builds() if _satisfies(build, bounds)]
    if not candidates:
        todo = f"no torch that conda-forge has is {', '.join(bounds)}."
        return TorchChoice(usual, first_run, [todo])

    for candidate in candidates:
        simulator.torch = candidate
        dry_run = first_run if candidate == usual else simulator.run(_DRY_RUN, adapt=True)
        if not (dry_run.error and _may_refuse_version(first_run)):
            return TorchChoice(candidate, dry_run)
    simulator.torch = candidates[0]
    return TorchChoice(candidates[0], first_run)
