"""Outputs that the package's own build compiles into itself, unless it is told where they are."""

from recipe_gen.model.manifest import Manifest
from recipe_gen.model.requirements import name_of


def pointers(manifest: Manifest) -> list[str]:
    """The variables that tell it."""
    return [output.prefix_variable for output in manifest.outputs if output.prefix_variable]


def bundled(manifest: Manifest, site_packages: str) -> Manifest:
    """The manifest of a build that is not told. Their files are then inside the Python package."""
    inside = {output.name: output for output in manifest.outputs if output.prefix_variable}
    if not inside:
        return manifest
    needs = {}
    for section in ("build", "host", "run", "cuda_libraries"):
        tables = (manifest.requirements, *(output.requirements for output in inside.values()))
        entries = [entry for table in tables for entry in getattr(table, section)]
        needs[section] = [
            entry
            for entry in dict.fromkeys(entries)
            if isinstance(entry, str) or name_of(entry) not in inside
        ]
    modules = []
    for module in manifest.modules:
        is_moved = module.output in inside and module.file
        file = f"{site_packages}/*/{module.file}" if is_moved else module.file
        modules.append(module.model_copy(update={"output": None, "file": file}))
    return manifest.model_copy(
        update={
            "outputs": [output for output in manifest.outputs if output.name not in inside],
            "requirements": manifest.requirements.model_copy(update=needs),
            "modules": modules,
        }
    )
