"""conda_build_config.yaml: a local stand-in for conda-forge's pinning."""

from recipe_gen.files.output import NOTICE
from recipe_gen.formats.conda import yaml_text
from recipe_gen.formats.conda.yaml_text import Section, When
from recipe_gen.formats.selectors import META
from recipe_gen.model import conditions, toolkits
from recipe_gen.model.conditions import system_of
from recipe_gen.model.plan import Plan
from recipe_gen.model.toolkits import release
from recipe_gen.model.variant import Variant

# MSVC's version is in its package's name, so Windows has no use for these.
_UNIX_ONLY_KEYS = (
    "c_compiler_version",
    "cxx_compiler_version",
    "c_stdlib_version",
    "cdt_name",
    "docker_image",
)


def image(variant: Variant) -> str:
    """The Docker image in which conda-forge builds a variant."""
    return f"quay.io/condaforge/{variant.pinning.images.get(variant.platform, 'none')}"


def _python_pin(version: str) -> str:
    """With the build string that excludes PyPy and free-threaded builds."""
    if release(version) < (3, 13):
        return f"{version}.* *_cpython"
    return f"{version}.* *_cp{version.replace('.', '')}"


def _compiler_names(plan: Plan) -> Section:
    names = {
        "c_compiler": {"linux": "gcc", "osx": "clang", "win": toolkits.msvc()},
        "cxx_compiler": {"linux": "gxx", "osx": "clangxx", "win": toolkits.msvc()},
        "c_stdlib": {"linux": "sysroot", "osx": "macosx_deployment_target", "win": "vs"},
    }
    systems = sorted({system_of(platform) for platform in plan.platforms})
    section: Section = {}
    for key, by_system in names.items():
        if len(systems) == 1:
            section[key] = [by_system[systems[0]]]
        else:
            section[key] = [When(by_system[system], system) for system in systems]
    return section


def _variant_values(plan: Plan, variant: Variant) -> dict[str, str]:
    """A variant's value of each key that is zipped with the CUDA version."""
    pinning = variant.pinning
    compiler_version, stdlib_version = pinning.gcc, pinning.glibc
    if system_of(variant.platform) == "osx":
        compiler_version, stdlib_version = toolkits.macos()
    values = {
        "cuda_compiler": pinning.compiler,
        "cuda_compiler_version": variant.key,
        "c_compiler_version": compiler_version,
        "cxx_compiler_version": compiler_version,
        "c_stdlib_version": stdlib_version,
    }
    if any(other.needs_image for other in plan.variants.values()):
        values["cdt_name"] = pinning.cdt
        values["docker_image"] = image(variant)
    if plan.has_jetson:
        values["arm_variant_type"] = "tegra" if variant.jetson else "sbsa"
    if variant.torch:
        values["pytorch"] = variant.torch.version
        values["libtorch"] = variant.torch.version
    if variant.is_windows:
        return {key: value for key, value in values.items() if key not in _UNIX_ONLY_KEYS}
    return values


def _platform_selector(plan: Plan, platforms: list[str]) -> str:
    """The shortest selector for some of the plan's platforms."""
    if platforms == plan.platforms:
        return ""
    system = system_of(platforms[0])
    if platforms == [platform for platform in plan.platforms if system_of(platform) == system]:
        return system
    return META.spell(conditions.any_of(*map(conditions.on, platforms)))


def _zipped_values(plan: Plan) -> dict[str, list[When]]:
    """The zipped keys' lists. Variants that differ only in their platform share one position."""
    platforms_by_values: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for variant in plan.variants.values():
        values = tuple(_variant_values(plan, variant).items())
        platforms_by_values.setdefault(values, []).append(variant.platform)

    lists: dict[str, list[When]] = {}
    for values, platforms in platforms_by_values.items():
        for key, value in values:
            selector = _platform_selector(plan, platforms)
            if key == "c_stdlib_version" and not selector:
                # Without one, conda-smithy's linter takes a glibc for a macOS version.
                selector = system_of(platforms[0])
            lists.setdefault(key, []).append(When(value, selector))
    return lists


def text(plan: Plan) -> str:
    config: Section = {}
    if len(plan.platforms) == 1:
        # With several, the builder is told which one, or else takes the machine's.
        config["target_platform"] = plan.platforms
    config["python"] = [_python_pin(version) for version in plan.pythons]
    config |= _compiler_names(plan)

    zipped_with_cuda = []
    for key, values in _zipped_values(plan).items():
        selector = "unix" if plan.has_windows and key in _UNIX_ONLY_KEYS else ""
        config[key] = When(values, selector)
        zipped_with_cuda.append(When(key, selector))
    zip_keys = [zipped_with_cuda]

    if any(output.abi3 for output in plan.outputs):
        oldest = plan.pythons[0]
        config["is_abi3"] = [True]
        config["python_min"] = [oldest]
        config["is_python_min"] = [version == oldest for version in plan.pythons]
        zip_keys.append([When("python"), When("is_python_min")])
    config["zip_keys"] = zip_keys

    purpose = "For local builds. In a feedstock, conda-forge's own pinning takes its place."
    return f"# {NOTICE}\n# {purpose}\n{yaml_text.dump(config, between='')}"
