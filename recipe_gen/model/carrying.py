"""Decides what a recipe carries of recipe_gen.carried, and with what data."""

from collections.abc import Mapping, Sequence
from typing import Any

from recipe_gen.carried.op_test.promises import RECORDED
from recipe_gen.model import environment, modules, requirements, windows
from recipe_gen.model.manifest import Manifest, Module, Output
from recipe_gen.model.plan import Carried
from recipe_gen.model.variant import Variant

_PART_MODULES = {
    "compilers": ("calls", "choice", "compilers", "flags", "gpu_flags", "wrapper"),
    "gpu-probes": ("calls", "gpu.h", "gpu_probes", "hooks"),
    "parallel": ("parallel", "hooks"),
    "fast": (
        *("attempts", "cache", "cgroups", "cost", "declarations", "extensions", "fast", "gcc"),
        *("jobs", "lean", "lookup", "origins", "paths", "plans", "reach", "safe_flags"),
        *("safe_text", "steps", "usage"),
    ),
}
CHECKS = ("checks", "coverage", "fatbin", "kernels", "names", "promises", "units")
UNPACKERS = ("lz4", "zstandard")  # with which the op test reads compressed kernels
# conda has these as programs, with no Python metadata for `pip check` to find.
_PROGRAMS = ("cmake", "ninja")


def programs(output: Output) -> list[str]:
    names = set(map(requirements.name_of, output.requirements.run))
    return [name for name in _PROGRAMS if name in names]


def _has_rocm(variants: Mapping[str, Variant]) -> bool:
    return any(variant.amd_archs for variant in variants.values())


def _row(module: Module) -> dict[str, Any]:
    keys = {"name", "variants", "device_code", "mixed_archs", "load", "file", "output", "archs"}
    row = {key: value for key, value in vars(module).items() if key in keys and value is not None}
    row |= {"dispatched": module.dispatched} if module.dispatched else {}
    row |= {"loads_after": module.loads_after} if module.loads_after else {}
    row |= {"uses_cuda": True} if module.uses_cuda else {}
    return {**row, "functions": module.function_names()}


def _rows(variants: Mapping[str, Variant]) -> list[dict[str, Any]]:
    """Each module once. Where its `variants` does not say which have it, `only` does."""
    found: dict[str, tuple[Module, list[str]]] = {}
    for label, variant in variants.items():
        for module in variant.modules:
            found.setdefault(repr(module), (module, []))[1].append(label)
    rows = []
    for module, labels in found.values():
        usual = [label for label, v in variants.items() if module.variants in ("all", v.backend)]
        rows.append(_row(module) | ({} if labels == usual else {"only": labels}))
    return rows


def op_test(manifest: Manifest, variants: Mapping[str, Variant]) -> Carried:
    outputs = manifest.every_output()
    expected: dict[str, Any] = {
        "links_torch": manifest.requirements.links_torch,
        "targets": {
            label: RECORDED if variant.follows_torch else " ".join(variant.targets)
            for label, variant in variants.items()
        },
        "modules": _rows(variants),
    }
    own_builds = {o.name: o.requirements.links_torch for o in manifest.outputs if o.build.install}
    for row in expected["modules"]:
        if row.get("output") in own_builds:
            row["links_torch"] = own_builds[row["output"]]
    given = [entry for output in outputs for entry in output.build.missing_libraries]
    if missing := windows.with_driver_files(given, [*variants.values()]):
        expected["missing_libraries"] = list(dict.fromkeys(entry.value for entry in missing))
    excused = {label: modules.left_out(manifest, variant) for label, variant in variants.items()}
    if any(excused.values()):
        expected["left_out"] = excused
    needed = {
        "pip_check": any(map(programs, outputs)),
        "pe": windows.is_among([*variants.values()]),
        "bundle": _has_rocm(variants),
        "declare": any(variant.follows_torch for variant in variants.values()),
    }
    files = [
        "__main__",
        *CHECKS,
        *(name for name, is_needed in needed.items() if is_needed),
    ]
    return Carried("op_test", files, "expected.json", expected)


def forcing(manifest: Manifest, variants: Mapping[str, Variant]) -> Carried | None:
    if not (parts := manifest.forcing.parts):
        return None
    keep = environment.keeps_floor(manifest.floors, manifest.modules)
    settings = {
        label: environment.forcing(parts, manifest.switches, variant, keep)
        for label, variant in variants.items()
    }
    used = [
        part
        for part in parts
        if any(part.replace("-", "_") in s["parts"] for s in settings.values())
    ]
    folder = forcing_folder(used, settings, _has_rocm(variants))
    on_windows = windows.is_among([*variants.values()])
    return folder._replace(modules=folder.modules + ["hooks", "windows"] * on_windows)


def forcing_folder(parts: Sequence[str], settings: Mapping[str, Any], has_rocm: bool) -> Carried:
    files = [
        "__main__",
        "launch",
        "watch",
        *(name for part in parts for name in _PART_MODULES[part]),
    ]
    return Carried("forcing", files + ["calls", "rocm"] * has_rocm, "settings.json", settings)
