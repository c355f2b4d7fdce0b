"""A conda recipe's requirements, each with the condition that it holds under."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from recipe_gen.model import choices, cuda_arch, runtime_package, toolkits, windows
from recipe_gen.model.conditions import (
    CPU,
    CROSS,
    CUDA,
    LINUX,
    NEVER,
    WIN,
    Entry,
    Term,
    all_of,
    negated,
)
from recipe_gen.model.entries import Jinja
from recipe_gen.model.manifest import Manifest, Output, Requirements
from recipe_gen.model.variant import Variant

IS_ABI3 = Term("is_abi3")
SECTIONS = [
    name for name in Requirements.model_fields if name not in ("links_torch", "cuda_libraries")
]
# With a bound, it is no variant key, so a package without Python is still built only once.
ANY_PYTHON = "python >=3.10"
# Torch's own headers include these libraries' headers.
_TORCH_LIBRARIES = ("cuda-cudart", "libcublas", "libcusolver", "libcusparse")
_TORCH_FOR_BUILD = 'pytorch * {{ "cpu" if cuda_compiler_version == "None" else "cuda" }}*'
_CUDA_MAJOR = "{{ pin_compatible('cuda-version', lower_bound='x', upper_bound='x') }}"


def name_of(entry: Entry) -> str | None:
    return re.split(r"[ <>=!~]", entry.value)[0] if isinstance(entry.value, str) else None


def admits(spec: str, version: str) -> bool:
    """Whether a requirement allows a version, or for a MAJOR.MINOR any of its patch releases.

    py-rattler would know, but loading it takes a quarter of the time that a render may.
    """
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    joined = re.sub(r"(?<=[<>=,|]) +| +(?=[,|])", "", spec)
    bounds = re.findall(r"^[\w.-]+ *(\S*)", joined)[0]
    # To conda, 2.5 and =2.5 are any 2.5.x.
    bounds = re.sub(r"(^|[,|])=?(\d[\d.]*?)(?:\.?\*)?(?=$|[,|=])", r"\1==\2.*", bounds)
    alternatives = bounds.split("|")
    patches = [f"{version}.{n}" for n in range(10)] if version.count(".") == 1 else [version]
    try:
        return any(SpecifierSet(a).contains(patch) for a in alternatives for patch in patches)
    except InvalidSpecifier:  # such as *, or a form that is conda's alone: the builder judges it
        return True


def _compilers(variants: Sequence[Variant]) -> list[Entry]:
    """A ceiling on gcc stands in the recipe itself, where it outlasts any pinning."""
    ceilings = choices.grouped(variants, lambda variant: variant.gcc_ceiling)
    pinned = all_of(*(negated(entry.when) for entry in ceilings))
    found = [Entry(Jinja(f"{{{{ compiler('{language}') }}}}"), pinned) for language in ("c", "cxx")]
    for entry in ceilings:
        specs = (f"{name}_{{{{ target_platform }}}} {entry.value}.*" for name in ("gcc", "gxx"))
        found += [Entry(Jinja(spec), entry.when) for spec in specs]
    found += [Entry(Jinja("{{ compiler('cuda') }}"), CUDA), Entry(Jinja("{{ stdlib('c') }}"))]
    if any(variant.jetson for variant in variants):
        on_arm = all_of(LINUX, Term("aarch64"), CUDA)
        found.append(Entry(Jinja("arm-variant * {{ arm_variant_type }}"), on_arm))
    return found


def _of_a_build(
    manifest: Manifest, output: Output, variants: Sequence[Variant]
) -> dict[str, list[Any]]:
    """What every compiled package needs."""
    wanted, build = output.requirements, output.build
    in_image = choices.condition(
        [v for v in variants if v.toolkit and v.toolkit.needs_image], variants
    )
    in_conda = choices.condition(
        [v for v in variants if v.toolkit and not v.toolkit.needs_image], variants
    )
    libraries = [*(_TORCH_LIBRARIES if wanted.links_torch else ()), *wanted.cuda_libraries]
    found: dict[str, list[Any]] = {section: [] for section in SECTIONS}
    found["build"] = _compilers(variants)
    found["build"].append(Entry("sccache", LINUX if "fast" in manifest.forcing.parts else NEVER))
    if manifest.build.runtime == "required":
        found["build"].append(runtime_package.REQUIREMENT)
    if build.python:
        cross_python = Jinja("cross-python_{{ target_platform }}")
        found["build"] += [Entry("python", CROSS), Entry(cross_python, CROSS)]
        found["host"] += ["python", Entry("python-abi3", IS_ABI3 if build.abi3 else NEVER), "pip"]
        found["run"] += ["python"]
    elif manifest.forcing.parts or any(variant.follows_torch for variant in variants):
        needs_launcher = manifest.forcing.parts and windows.is_among(variants)
        found["build"] += [ANY_PYTHON, Entry("pip", WIN if needs_launcher else NEVER)]
    elif any(variant.is_windows and variant.toolkit for variant in variants):
        found["build"].append(Entry(ANY_PYTHON, all_of(WIN, CUDA)))  # it copies NVIDIA's licence
    found["host"] += [
        Entry(Jinja("cuda-version {{ cuda_compiler_version }}"), CUDA),
        Entry(Jinja("cudatoolkit {{ cuda_compiler_version }}"), in_image),
    ]
    for name in libraries:
        exists = all_of(in_conda, windows.where_it_exists(name, variants))
        found["host"].append(Entry(toolkits.library_package(name), exists))
    found["host"] += cuda_arch.host_requirements(manifest, variants)
    found["run"] += [Entry("__cuda", CUDA), Entry("cudatoolkit", in_image)]
    if not any(map(toolkits.is_linked, libraries)):
        # The runtime is static, so any driver and any other library of the same major will do.
        found["ignore_run_exports"].append(Entry("cuda-version", in_conda))
        found["run"].append(Entry(Jinja(_CUDA_MAJOR), in_conda))
    if wanted.links_torch:
        # The bare name takes the pinned version, and its run export keeps that version at run time.
        found["build"] += [Entry("pytorch", CROSS), Entry(Jinja(_TORCH_FOR_BUILD), CROSS)]
        found["host"] += ["pytorch", Entry("pytorch * cuda*", CUDA), Entry("pytorch * cpu*", CPU)]
        found["run"].append(Entry("pytorch * cuda*", CUDA))
    return found


def unique(items: Iterable[Any]) -> list[Entry]:
    entries = (item if isinstance(item, Entry) else Entry(item) for item in items)
    return [entry for entry in dict.fromkeys(entries) if entry.when != NEVER]


def sections(
    manifest: Manifest, output: Output, built_as: Output | None, variants: Sequence[Variant]
) -> dict[str, list[Entry]]:
    """`built_as` is the output whose build makes this one's files; None for a metapackage."""
    found: dict[str, list[Any]] = {section: [] for section in SECTIONS}
    if built_as:
        found = _of_a_build(manifest, built_as, variants)
        for section in ("build", "host", "ignore_run_exports", "ignore_run_exports_from"):
            found[section] += getattr(built_as.requirements, section)
    siblings = {other.name: other for other in manifest.every_output() if other.name != output.name}
    # conda-build does not apply the run exports of one output to another.
    for need in unique([*found["host"], *output.requirements.host]):
        exports = siblings[need.value].requirements.run_exports if need.value in siblings else []
        if Entry(need.value) in output.requirements.run:  # which pins it exactly
            exports = [export for export in exports if f"'{need.value}'" not in str(export.value)]
        found["run"] += [Entry(export.value, all_of(need.when, export.when)) for export in exports]

    def pinned(entry: Entry) -> Entry:
        exact = Jinja(f"{{{{ pin_subpackage('{entry.value}', exact=True) }}}}")
        return Entry(exact, entry.when) if entry.value in siblings else entry

    for section in SECTIONS:
        entries = unique([*found[section], *getattr(output.requirements, section)])
        found[section] = entries if section.startswith("ignore") else list(map(pinned, entries))
    return found
