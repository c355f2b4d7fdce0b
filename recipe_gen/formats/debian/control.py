"""debian/control."""

import re
import textwrap
from collections.abc import Mapping, Sequence

from recipe_gen.files.output import NOTICE
from recipe_gen.formats.debian import names, profiles
from recipe_gen.model.plan import Plan
from recipe_gen.model.toolkits import release
from recipe_gen.model.variant import Variant

_BUILD_TOOLS = (
    "debhelper-compat (= 13)",
    "dh-sequence-python3",
    "pybuild-plugin-pyproject",
    "python3-dev",
)
_ARCHITECTURES = {"linux-64": "amd64", "linux-aarch64": "arm64"}
_GPU_VENDORS = {"cuda": "NVIDIA", "rocm": "AMD"}


def paragraph(fields: Mapping[str, Sequence[str] | None]) -> str:
    """A paragraph of a control file. A list gets a line for each item. Empty fields are left out."""
    lines = []
    for name, value in fields.items():
        if not value:
            continue
        if isinstance(value, str):
            lines.append(f"{name}: {value}")
        else:
            lines.append(f"{name}:")
            lines += [f" {item}," for item in dict.fromkeys(value)]
    return "\n".join(lines) + "\n"


def _literal(text: str) -> str:
    """On one line, and with no ${name} for dpkg to substitute."""
    return " ".join(text.split()).replace("${", "${}{")


def _profile_formula(plan: Plan, variant: Variant) -> str:
    """Like <pkg.tiny.cuda>, or empty if the variant is always built."""
    restrictions = profiles.restrictions(plan, variant)
    return f"<{' '.join(restrictions)}>" if restrictions else ""


def _restricted(relation: str, formula: str) -> str:
    """Each alternative of a relation needs the formula."""
    if not formula:
        return relation
    return " | ".join(f"{alternative} {formula}" for alternative in relation.split(" | "))


def _project_build_depends(plan: Plan, variant: Variant) -> list[str]:
    manifest, needs = plan.manifest, plan.manifest.requirements
    depends = names.relations(manifest, names.values_for(variant, needs.build), prefix="")
    depends += names.relations(manifest, names.values_for(variant, needs.host))
    if needs.links_torch:
        suffix = names.backend_suffix(variant)
        depends += [f"libtorch{suffix}-dev", f"python3-torch{suffix}"]
    return depends


def _gpu_toolchain(variant: Variant) -> list[str]:
    if variant.toolkit:
        major, _ = release(variant.key)
        return [
            f"nvidia-cuda-toolkit-gcc (>= {variant.key})",
            f"nvidia-cuda-toolkit-gcc (<< {major + 1})",
        ]
    if variant.amd_archs:
        return ["hipcc", "libamdhip64-dev"]
    return []


def _build_depends(plan: Plan) -> list[str]:
    """What every variant needs, and then what each needs under its profile."""
    by_variant = {
        label: _project_build_depends(plan, variant) for label, variant in plan.variants.items()
    }
    common, *rest = by_variant.values()
    for relations in rest:
        common = [relation for relation in common if relation in relations]

    depends = [*_BUILD_TOOLS, *common]
    if any("python3-setuptools" in relation for relation in common):
        depends.append("python3-wheel")
    for label, variant in plan.variants.items():
        specific = [relation for relation in by_variant[label] if relation not in common]
        formula = _profile_formula(plan, variant)
        for relation in specific + _gpu_toolchain(variant):
            depends.append(_restricted(relation, formula))
    return depends


def _depends(plan: Plan, variant: Variant) -> list[str]:
    manifest = plan.manifest
    depends = ["${misc:Depends}", "${python3:Depends}", "${shlibs:Depends}"]
    specs = names.values_for(variant, manifest.requirements.run)
    if base := profiles.base_package(plan, variant):
        depends.append(base + " (= ${binary:Version})")
        base_specs = names.values_for(profiles.default_variant(plan), manifest.requirements.run)
        specs = [spec for spec in specs if spec not in base_specs]
    depends += names.relations(manifest, specs)
    if manifest.links_torch:
        depends.append(f"python3-torch{names.backend_suffix(variant)}")
    return depends


def _description(plan: Plan, variant: Variant) -> str:
    package = plan.manifest.package
    synopsis = _literal(package.summary).rstrip(".") or package.name
    paragraphs = [
        _literal(text) for text in re.split(r"\n\s*\n", package.description or "") if text.strip()
    ]
    if vendor := _GPU_VENDORS.get(variant.backend):
        synopsis += f" ({vendor} GPUs)"
        targets = " ".join(variant.targets)
        paragraphs.append(f"This package has code for these {vendor} GPUs: {targets}.")
    else:
        paragraphs.append("This package has the CPU build.")
    wrapped = [
        textwrap.fill(text, 78, break_long_words=False, break_on_hyphens=False)
        for text in paragraphs
    ]
    return synopsis + "\n" + textwrap.indent("\n.\n".join(wrapped), " ")


def _source_paragraph(plan: Plan) -> str:
    manifest = plan.manifest
    fields = {
        "Source": names.source_package(manifest),
        "Section": "contrib/python" if profiles.default_variant(plan).toolkit else "python",
        "Priority": "optional",
        "Maintainer": _literal(names.maintainer(manifest)),
        "Build-Depends": _build_depends(plan),
        "Standards-Version": "4.6.2",
        "Homepage": _literal(manifest.package.homepage or ""),
        "Rules-Requires-Root": "no",
    }
    return paragraph(fields)


def _binary_paragraph(plan: Plan, variant: Variant) -> str:
    fields = {
        "Package": names.binary_package(plan.manifest, variant),
        "Section": "contrib/python" if variant.toolkit else None,
        "Architecture": "any" if variant.backend == "cpu" else _ARCHITECTURES[variant.platform],
        "Build-Profiles": _profile_formula(plan, variant),
        "Depends": _depends(plan, variant),
        "Conflicts": profiles.conflicting_packages(plan, variant),
        "Description": _description(plan, variant),
    }
    return paragraph(fields)


def text(plan: Plan) -> str:
    paragraphs = [_source_paragraph(plan)]
    paragraphs += [_binary_paragraph(plan, variant) for variant in plan.variants.values()]
    return f"# {NOTICE}\n" + "\n".join(paragraphs)
