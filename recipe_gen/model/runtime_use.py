"""Decides what a recipe uses of recipe-gen-runtime, and with what data."""

from collections.abc import Mapping
from typing import Any

from recipe_gen.model import environment, modules, requirements, windows
from recipe_gen.model.manifest import Manifest, Module, Output
from recipe_gen.model.plan import Runtime
from recipe_gen.model.variant import Variant
from recipe_gen.runtime.op_test.expectations import RECORDED

UNPACKERS = ("lz4", "zstandard")  # with which the op test reads compressed kernels
# conda has these as programs, with no Python metadata for `pip check` to find.
_PROGRAMS = ("cmake", "ninja")


def programs(output: Output) -> list[str]:
    names = set(map(requirements.name_of, output.requirements.run))
    return [name for name in _PROGRAMS if name in names]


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


def _expectations(manifest: Manifest, variants: Mapping[str, Variant]) -> dict[str, Any]:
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
    return expected


def _forcing_settings(manifest: Manifest, variants: Mapping[str, Variant]) -> dict[str, Any] | None:
    if not manifest.forcing.parts:
        return None
    keep_floor = environment.keeps_floor(manifest.floors, manifest.modules)
    return {
        label: environment.forcing(manifest.forcing.parts, manifest.switches, variant, keep_floor)
        for label, variant in variants.items()
    }


def resolve(manifest: Manifest, variants: Mapping[str, Variant]) -> Runtime:
    forcing = _forcing_settings(manifest, variants)
    features = {"test", "max_jobs"}
    for settings in (forcing or {}).values():
        features.update(["forcing", *settings["parts"]])
    if any(programs(output) for output in manifest.every_output()):
        features.add("pip_check")
    if any(variant.follows_torch for variant in variants.values()):
        features.add("record_archs")
    if any(variant.is_windows for variant in variants.values()):
        features.add("windows")
    if any(variant.amd_archs for variant in variants.values()):
        features.add("rocm")
    return Runtime(
        is_carried=manifest.build.runtime == "carried",
        features=frozenset(features),
        op_test=_expectations(manifest, variants),
        forcing=forcing,
    )
