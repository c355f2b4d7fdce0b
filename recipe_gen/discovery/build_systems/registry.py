"""The build systems that `init` can run."""

from collections.abc import Mapping
from typing import Any

from recipe_gen.discovery.build_systems import cmake, meson
from recipe_gen.discovery.build_systems.toolchain import BuildSystem
from recipe_gen.discovery.results import BuildResult, unique

BUILD_SYSTEMS = {system.name: system for system in (cmake.BUILD_SYSTEM, meson.BUILD_SYSTEM)}


def used_by(result: BuildResult) -> list[BuildSystem]:
    return [BUILD_SYSTEMS[name] for name in unique(call.build_system for call in result.calls)]


def backend_settings(backend: str, pyproject: Mapping[str, Any]) -> dict[str, Any]:
    """The table under [tool] that configures a build system's Python build backend."""
    for system in BUILD_SYSTEMS.values():
        if system.backend == backend:
            return dict(pyproject.get("tool", {}).get(system.backend_table, {}))
    return {}
