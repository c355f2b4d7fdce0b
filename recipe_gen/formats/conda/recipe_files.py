"""The files of a conda feedstock, in either recipe format."""

import shlex
from collections.abc import Collection, Iterator
from pathlib import Path

from recipe_gen.errors import InputError
from recipe_gen.files.output import Layout, is_generated
from recipe_gen.formats import build_script, runtime_files
from recipe_gen.formats.conda import batch_script, forge_config, meta, pinning, v1, variant_keys
from recipe_gen.formats.format import Format, Reader
from recipe_gen.model import matrix, windows
from recipe_gen.model.plan import Plan
from recipe_gen.model.variant import Variant

RECIPES = {"meta": "recipe/meta.yaml", "v1": "recipe/recipe.yaml"}
LOCAL_PINNING = "conda_build_config.yaml"


def _scripts(plan: Plan, tool: str) -> dict[str, str]:
    files = {}
    for script in plan.scripts:
        if plan.only(is_windows=False).variants:
            files[f"{script.name}.sh"] = build_script.text(plan, script)
        if plan.has_windows:
            is_default = tool == "conda-build" and script.name == "build"
            files |= batch_script.files(
                plan, script, "bld.bat" if is_default else f"{script.name}.bat"
            )
    return {f"recipe/{name}": text for name, text in files.items()}


def _refuse_leftovers(plan: Plan, tool: str, read: Reader, ours: Collection[str]) -> None:
    """Files of a hand-written recipe that the tools would pick up beside ours."""
    other = RECIPES["v1" if tool == "conda-build" else "meta"]
    scripts = ["recipe/build.sh", *["recipe/bld.bat", "recipe/build.bat"] * plan.has_windows]
    for name in [other] * plan.is_feedstock + [name for name in scripts if name not in ours]:
        if (text := read(name)) is not None and not is_generated(text):
            raise InputError(f"{name} is left from another recipe, and would be used. Remove it.")


def _common(plan: Plan, tool: str, read: Reader) -> dict[str, str]:
    scripts = _scripts(plan, tool)
    _refuse_leftovers(plan, tool, read, scripts)
    files = {
        **scripts,
        **{f"recipe/{name}": text for name, text in runtime_files.files(plan.runtime).items()},
        **variant_keys.files(plan, read(variant_keys.FILE_NAME)),
        forge_config.FILE_NAME: forge_config.text(plan, tool, read(forge_config.FILE_NAME)),
    }
    # conda-smithy would lay it over conda-forge's own pinning.
    return files if plan.is_feedstock else {**files, LOCAL_PINNING: pinning.text(plan)}


def _image_advice(plan: Plan, variant: Variant, folder: Path) -> Iterator[str]:
    # The container has to see both the recipe and the source that it points to.
    here, source = folder.resolve(), (folder / "recipe" / (plan.sources[0].path or "..")).resolve()
    mounts = [word for path in dict.fromkeys([source, here]) for word in ("-v", f"{path}:{path}")]
    command = ["docker", "run", "--rm", *mounts, "-w", str(here)]
    command += ["-e", f"CONDA_OVERRIDE_CUDA={variant.key}", pinning.image(variant)]
    yield (
        f"\nCUDA {variant.key} needs a toolkit outside conda: conda-forge's nvcc for it is a shim "
        f"over $CUDA_HOME/bin/nvcc,\nand takes gcc {variant.pinning.gcc}. The package needs "
        "cudatoolkit at run time. To build in conda-forge's image:"
    )
    if len(plan.variants) > 1:
        yield f"  (first render with --cuda {variant.key} alone)"
    yield f"  {shlex.join(command)} conda build recipe/ --output-folder dist/conda"


def _summary(plan: Plan, folder: Path) -> Iterator[str]:
    variants = plan.variants.values()
    for platform in plan.platforms:
        yield f"Rendered {folder / 'recipe'} for {platform}, Python {', '.join(plan.pythons)}:"
        for variant in (variant for variant in variants if variant.platform == platform):
            archs = "as torch's own" if variant.follows_torch else variant.archs or ""
            yield f"  {variant.name:8} {archs}{' (Jetson)' * variant.jetson}".rstrip()
    for part in plan.manifest.forcing.parts if plan.has_windows else ():
        if part in windows.LEFT_OUT_PARTS:
            yield f"`{part}` needs Linux, so win-64 builds the same package without it."
    if plan.is_feedstock:
        yield "Run `conda smithy rerender` next."
    if plan.has_jetson:
        yield (
            "For the Jetson job, a feedstock needs conda-forge's arm_variant_type.yaml in "
            ".ci_support/migrations/."
        )
    for variant in variants:
        if variant.toolkit and variant.toolkit.needs_image:
            yield from _image_advice(plan, variant, folder)


def _for_conda_build(plan: Plan, read: Reader) -> dict[str, str]:
    return {RECIPES["meta"]: meta.text(plan), **_common(plan, "conda-build", read)}


def _for_rattler_build(plan: Plan, read: Reader) -> dict[str, str]:
    return {RECIPES["v1"]: v1.text(plan), **_common(plan, "rattler-build", read)}


_LAYOUT = Layout(
    top="recipe",
    record="recipe/last-render.json",
    backup="recipe-gen-backup",
    shared=(forge_config.FILE_NAME, variant_keys.FILE_NAME),
    occasional=(
        *RECIPES.values(),
        "recipe/build.sh",
        "recipe/build.bat",
        "recipe/bld.bat",
        LOCAL_PINNING,
    ),
    released_folders=("recipe/op_test", "recipe/forcing"),
)
# conda-forge has no ROCm torch to build a ROCm variant for.
META = Format(_LAYOUT, matrix.cpu_and_cuda, _for_conda_build, _summary, RECIPES["meta"])
V1 = Format(_LAYOUT, matrix.cpu_and_cuda, _for_rattler_build, _summary, RECIPES["v1"])
