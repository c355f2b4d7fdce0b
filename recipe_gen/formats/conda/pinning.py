"""conda_build_config.yaml: a local stand-in for conda-forge's pinning."""

from typing import Any

from recipe_gen.files.output import NOTICE
from recipe_gen.formats.conda import yaml_text
from recipe_gen.formats.conda.yaml_text import When
from recipe_gen.formats.selectors import META
from recipe_gen.model import conditions, toolkits
from recipe_gen.model.plan import Plan
from recipe_gen.model.toolkits import release
from recipe_gen.model.variant import Variant

_ON_LINUX = {"c_compiler": "gcc", "cxx_compiler": "gxx", "c_stdlib": "sysroot"}
_ON_MACOS = {
    "c_compiler": "clang",
    "cxx_compiler": "clangxx",
    "c_stdlib": "macosx_deployment_target",
}
_ON_WINDOWS = {"c_compiler": toolkits.msvc(), "cxx_compiler": toolkits.msvc(), "c_stdlib": "vs"}
_TOOLS = {"linux": _ON_LINUX, "osx": _ON_MACOS, "win": _ON_WINDOWS}
_UNIX_KEYS = (
    *("c_compiler_version", "cxx_compiler_version", "c_stdlib_version"),
    *("cdt_name", "docker_image"),
)


def image(variant: Variant) -> str:
    return f"quay.io/condaforge/{variant.pinning.images.get(variant.platform, 'none')}"


def _python(version: str) -> str:
    """With the build string that excludes PyPy and free-threaded builds."""
    return f"{version}.* *_" + (
        "cpython" if release(version) < (3, 13) else f"cp{version.replace('.', '')}"
    )


def _row(plan: Plan, variant: Variant) -> dict[str, str]:
    """A variant's value of each key that goes with the CUDA version."""
    pinning, variants = variant.pinning, plan.variants.values()
    is_macos = variant.platform.startswith("osx")
    compiler, stdlib = toolkits.macos() if is_macos else (pinning.gcc, pinning.glibc)
    row = {
        "cuda_compiler": pinning.compiler,
        "cuda_compiler_version": variant.key,
        "c_compiler_version": compiler,
        "cxx_compiler_version": compiler,
        "c_stdlib_version": stdlib,
    }
    if variant.is_windows:  # MSVC's version is in its package's name
        row = {key: value for key, value in row.items() if key not in _UNIX_KEYS}
    elif any(v.toolkit and v.toolkit.needs_image for v in variants):
        row |= {"cdt_name": pinning.cdt, "docker_image": image(variant)}
    if plan.has_jetson:
        row["arm_variant_type"] = "tegra" if variant.jetson else "sbsa"
    if variant.torch:
        row |= {"pytorch": variant.torch.version, "libtorch": variant.torch.version}
    return row


def _selector(plan: Plan, platforms: list[str]) -> str:
    if platforms == plan.platforms:
        return ""
    system = platforms[0].partition("-")[0]
    is_whole_system = platforms == [name for name in plan.platforms if name.startswith(system)]
    return system if is_whole_system else META(conditions.any_of(*map(conditions.on, platforms)))


def _zipped(plan: Plan) -> dict[str, list[When]]:
    rows: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for variant in plan.variants.values():
        rows.setdefault(tuple(_row(plan, variant).items()), []).append(variant.platform)
    columns: dict[str, list[When]] = {}
    for row, platforms in rows.items():
        selector = _selector(plan, platforms)
        for key, value in row:
            # Without a selector, conda-smithy's linter takes a glibc for a macOS version.
            system = platforms[0].partition("-")[0] if key == "c_stdlib_version" else ""
            columns.setdefault(key, []).append(When(value, selector or system))
    return columns


def text(plan: Plan) -> str:
    zipped, systems = _zipped(plan), {name.partition("-")[0] for name in plan.platforms}
    tools = [(name, row) for name, row in _TOOLS.items() if name in systems]
    where = {key: "unix" * (plan.has_windows and key in _UNIX_KEYS) for key in zipped}
    config: dict[str, Any] = {
        # With several, the builder is told which one, or else takes the machine's.
        "target_platform": None if plan.platforms[1:] else plan.platforms,
        "python": list(map(_python, plan.pythons)),
        **{
            key: [When(row[key], name if tools[1:] else "") for name, row in tools]
            for key in _ON_LINUX
        },
        **{key: When(values, where[key]) for key, values in zipped.items()},
    }
    groups: list[list[Any]] = [[When(key, where[key]) for key in zipped]]
    if any(output.abi3 for output in plan.outputs):
        oldest = [version == plan.pythons[0] for version in plan.pythons]
        config |= {"is_abi3": [True], "python_min": [plan.pythons[0]], "is_python_min": oldest}
        groups.append(["python", "is_python_min"])
    purpose = "For local builds. In a feedstock, conda-forge's own pinning takes its place."
    return f"# {NOTICE}\n# {purpose}\n{yaml_text.dump({**config, 'zip_keys': groups}, between='')}"
