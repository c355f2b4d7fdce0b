"""debian/control, and the names that Debian has for things."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from recipe_gen.errors import InputError
from recipe_gen.files.output import NOTICE
from recipe_gen.model.conditions import NEVER, Entry
from recipe_gen.model.manifest import Manifest
from recipe_gen.model.plan import Plan
from recipe_gen.model.toolkits import release
from recipe_gen.model.variant import Variant

# conda's names, where Debian's is not python3-NAME. An empty one needs no package there.
_NAMES = {
    **dict.fromkeys(("python", "pip", "libgomp", "llvm-openmp", "make"), ""),
    "cmake": "cmake",
    "git": "git",
    "ninja": "ninja-build",
    "pillow": "python3-pil",
    "pkg-config": "pkgconf",
    "py-cpuinfo": "python3-cpuinfo",
    "pytorch": "python3-torch",
    "pyyaml": "python3-yaml",
    "scikit-learn": "python3-sklearn",
}
_TOOLS = (
    "debhelper-compat (= 13)",
    "dh-sequence-python3",
    "pybuild-plugin-pyproject",
    "python3-dev",
)
_ARCHITECTURES = {"linux-64": "amd64", "linux-aarch64": "arm64"}
_GPUS = {"cuda": "NVIDIA", "rocm": "AMD"}


def source_name(manifest: Manifest) -> str:
    return manifest.package.name.replace("_", "-").strip("-")


def package_name(plan: Plan, variant: Variant) -> str:
    suffix = "" if variant.backend == "cpu" else f"-{variant.backend}"
    return f"python3-{source_name(plan.manifest)}{suffix}"


def _first(plan: Plan) -> Variant:
    return next(iter(plan.variants.values()))


def holding(variant: Variant, entries: Iterable[Entry]) -> list[str]:
    """The entries that a variant may need."""
    found = [entry.value for entry in entries if variant.remainder(entry.when) != NEVER]
    for value in found:
        if not isinstance(value, str):
            raise InputError(
                f"a Debian package cannot have `{value.text}`. Only conda expands that."
            )
    return found


def profile(plan: Plan, variant: Variant) -> str | None:
    """The first variant needs none."""
    is_first = variant == _first(plan)
    return None if is_first else f"pkg.{source_name(plan.manifest)}.{variant.backend}"


def restrictions(plan: Plan, variant: Variant) -> list[str]:
    """The profiles that must be on, or with ! off, for a variant to be built.

    Debian's builds of torch conflict, so a project that links it builds one variant at a time.
    """
    if own := profile(plan, variant):
        return [own]
    others = filter(None, (profile(plan, other) for other in plan.variants.values()))
    return [f"!{name}" for name in others] if plan.manifest.links_torch else []


def _only(plan: Plan, variant: Variant) -> str:
    return f"<{' '.join(profiles)}>" if (profiles := restrictions(plan, variant)) else ""


def _torch(variant: Variant, package: str) -> str:
    """`package` is a name with {} for what tells Debian's builds of torch apart."""
    return package.format("" if variant.backend == "cpu" else f"-{variant.backend}")


def base(plan: Plan, variant: Variant) -> str | None:
    """The CPU package, if there is one and this variant adds to it."""
    first = _first(plan)
    adds = first.backend == "cpu" != variant.backend and not plan.manifest.links_torch
    return package_name(plan, first) if adds else None


def maintainer(manifest: Manifest) -> str:
    name = source_name(manifest)
    return manifest.debian.maintainer or f"The {name} packagers <packagers@{name}.example>"


def version(conda: str) -> str:
    """A pre-release sorts before its release, and a development release before that."""
    early = re.sub(r"\.?(?<![a-z])(a|b|rc)(?=\d)", r"~\1", conda.replace(".dev", "~~dev"))
    return early.replace("!", ":").replace("_", ".")


def relations(manifest: Manifest, specs: Iterable[str], prefix: str = "python3-") -> list[str]:
    """Only lower bounds carry over, as a release of Debian has one version of each package."""
    found, names = [], _NAMES | manifest.debian.names
    for spec in specs:
        conda = re.split(r"[ <>=!~]", spec)[0]
        if name := names.get(conda, prefix + conda.lower().replace("_", "-")):
            least = re.search(r">=\s*(\d[\w.]*)", spec)
            bound = f" (>= {version(least[1])})" if least else ""
            # The plain python3-torch is for the CPU only, and the others conflict with it.
            endings = ("", "-cuda", "-rocm") if name == "python3-torch" else ("",)
            found.append(" | ".join(f"{name}{ending}{bound}" for ending in endings))
    return found


def paragraph(fields: Mapping[str, Sequence[str] | None]) -> str:
    lines = []
    for name, value in fields.items():
        if isinstance(value, list) and value:
            lines += [f"{name}:", *(f" {item}," for item in dict.fromkeys(value))]
        elif value:
            lines.append(f"{name}: {value}")
    return "\n".join(lines) + "\n"


def _literal(text: str) -> str:
    """On one line, and with no ${name} for dpkg to substitute."""
    return " ".join(text.split()).replace("${", "${}{")


def _build_depends(plan: Plan) -> list[str]:
    manifest, wanted = plan.manifest, plan.manifest.requirements
    own = {
        key: [
            *relations(manifest, holding(variant, wanted.build), ""),
            *relations(manifest, holding(variant, wanted.host)),
            *[_torch(variant, name) for name in ("libtorch{}-dev", "python3-torch{}")]
            * wanted.links_torch,
        ]
        for key, variant in plan.variants.items()
    }
    common = [need for need in own[_first(plan).key] if all(need in each for each in own.values())]
    needs = [*_TOOLS, *common]
    needs += ["python3-wheel"] * ("python3-setuptools" in " ".join(needs))
    for key, variant in plan.variants.items():
        only = f" {_only(plan, variant)}".rstrip()
        needs += [need.replace(" |", f"{only} |") + only for need in own[key] if need not in common]
        if variant.toolkit:
            bounds = (f">= {variant.key}", f"<< {release(variant.key)[0] + 1}")
            needs += [f"nvidia-cuda-toolkit-gcc ({bound}){only}" for bound in bounds]
        elif variant.amd_archs:
            needs += [f"hipcc{only}", f"libamdhip64-dev{only}"]
    return needs


def _description(plan: Plan, variant: Variant) -> str:
    package = plan.manifest.package
    summary, holds = (
        _literal(package.summary).rstrip(".") or package.name,
        "This package has the CPU build.",
    )
    paragraphs = [_literal(p) for p in re.split(r"\n\s*\n", package.description or "") if p.strip()]
    if vendor := _GPUS.get(variant.backend):
        summary += f" ({vendor} GPUs)"
        holds = f"This package has code for these {vendor} GPUs: {' '.join(variant.targets)}."
    wrapped = (
        textwrap.fill(p, 78, break_long_words=False, break_on_hyphens=False)
        for p in (*paragraphs, holds)
    )
    return summary + "\n" + textwrap.indent("\n.\n".join(wrapped), " ")


def _binary(plan: Plan, variant: Variant) -> str:
    manifest, added_to = plan.manifest, base(plan, variant)
    depends = ["${misc:Depends}", "${python3:Depends}", "${shlibs:Depends}"]
    needs, first = holding(variant, manifest.requirements.run), _first(plan)
    if added_to:
        depends.append(f"{added_to} (= ${{binary:Version}})")
        needs = [need for need in needs if need not in holding(first, manifest.requirements.run)]
    depends += relations(manifest, needs)
    depends += [_torch(variant, "python3-torch{}")] * manifest.links_torch
    others = [other for other in plan.variants.values() if other != variant]
    rivals = [
        v for v in others if manifest.links_torch or "cpu" not in (v.backend, variant.backend)
    ]
    fields = {
        "Package": package_name(plan, variant),
        "Section": "contrib/python" if variant.toolkit else None,
        "Architecture": "any" if variant.backend == "cpu" else _ARCHITECTURES[variant.platform],
        "Build-Profiles": _only(plan, variant),
        "Depends": depends,
        "Conflicts": [package_name(plan, rival) for rival in rivals],
        "Description": _description(plan, variant),
    }
    return paragraph(fields)


def text(plan: Plan) -> str:
    manifest = plan.manifest
    source = {
        "Source": source_name(manifest),
        "Section": "contrib/python" if _first(plan).toolkit else "python",
        "Priority": "optional",
        "Maintainer": _literal(maintainer(manifest)),
        "Build-Depends": _build_depends(plan),
        "Standards-Version": "4.6.2",
        "Homepage": manifest.package.homepage and _literal(manifest.package.homepage),
        "Rules-Requires-Root": "no",
    }
    binaries = (_binary(plan, variant) for variant in plan.variants.values())
    return f"# {NOTICE}\n" + "\n".join([paragraph(source), *binaries])
