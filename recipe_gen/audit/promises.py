"""What a package is held to: from the command line, a manifest, or else its own metadata."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.metadata import Metadata
from recipe_gen.audit.declared import DeclaredModules
from recipe_gen.errors import InputError
from recipe_gen.model import archs, toolkits
from recipe_gen.runtime.op_test import expectations as op_test
from recipe_gen.urls import hide_credentials

if TYPE_CHECKING:  # the manifest's model takes as long to load as a package does to read
    from recipe_gen.model.manifest import Manifest, Module
    from recipe_gen.model.variant import Variant

_TARGET = re.compile(r"(?:sm|compute)_\d{2,3}[af]?")


class Promises(NamedTuple):
    gpu_claim: str | None = None  # what says that it holds GPU code
    targets: Sequence[str] = ()  # like sm_90, compute_90 and gfx90a
    modules: DeclaredModules = DeclaredModules()
    missing_libraries: Sequence[str] = ()  # patterns for those that it may need and not get
    is_one_of_several: bool = False  # the GPU code may then be in another output of its recipe
    cuda: str | None = None  # the release that --cuda or its conda variant names
    prefix: Path | None = None  # an environment that it must load in
    old: Package | None = None  # an earlier build, of which it must lose nothing
    allows_own_archs: bool = False  # a file may keep to the archs that its own flags allow
    must_be_examined: bool = False  # it fails if nothing in it can be judged


def dispatched(modules: Sequence[Module]) -> list[str]:
    return [pattern for module in modules for pattern in module.dispatched]


def _label(labels: Sequence[str], cuda: str, about: Metadata | None) -> str | None:
    """The variant that a package is, among those of a recipe."""
    platform, jetson = (
        (f"/{about.platform}", "/jetson" * about.is_for_jetson) if about else ("", "")
    )
    found = (op_test.serving(labels, cuda + ending) for ending in (platform + jetson, jetson))
    return next(filter(None, found), None)


def _own(about: Metadata | None) -> Promises:
    """A conda package keeps its recipe, and one of ours says there what its tests require."""
    if not (about and about.expected):
        return Promises(targets=_TARGET.findall(about.recorded) if about else ())
    from recipe_gen.model.manifest import Module

    try:
        expected = about.expected
        label = _label(list(expected["targets"]), about.cuda or "None", about)
        if label is None:
            raise KeyError(about.cuda)
        targets = expected["targets"][label]
        rows = op_test.modules(expected, label, about.name)
        return Promises(
            targets=_TARGET.findall(about.recorded if targets == op_test.RECORDED else targets),
            modules=DeclaredModules(
                Module.model_validate(
                    {
                        k.replace("_", "-"): v
                        for k, v in row.items()
                        if k not in ("only", "links_torch")
                    }
                )
                for row in rows
            ),
            missing_libraries=list(map(str, expected.get("missing_libraries", []))),
            is_one_of_several=any("output" in row for row in expected["modules"]),
        )
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        reason = hide_credentials(repr(error))[:200]
        raise InputError(f"the package's expected.json is damaged: {reason}") from None


def _candidates(
    manifest: Manifest, about: Metadata | None, cuda: str | None, is_rocm: bool
) -> list[Variant]:
    """The variants that a package may be."""
    from recipe_gen.model import debian_variants, matrix

    if is_rocm:
        return matrix.rocm(manifest, matrix.Flags())
    is_arm = about is not None and about.platform == "linux-aarch64"
    own = "win-64" if about and about.is_for_windows else "linux-aarch64" if is_arm else None
    flags = matrix.Flags(platform=[own] if own else None)
    resolve = debian_variants.resolve if about and about.kind == "debian" else matrix.cpu_and_cuda
    found = [v for v in resolve(manifest, flags) if v.backend != "rocm"]
    if cuda is None:
        found = [variant for variant in found if variant.toolkit] or found
    else:
        toolkit = toolkits.toolkit_named(cuda)
        key = op_test.serving((v.key for v in found), toolkit.version if toolkit else "None")
        found = found if key else resolve(manifest, flags._replace(cuda=[cuda]))
        found = [v for v in found if v.key == key or (key is None and v.backend != "rocm")]
    if about and about.platform:
        here = (about.platform, about.is_for_jetson)
        return [variant for variant in found if (variant.platform, variant.jetson) == here] or found
    return found


def _shared_modules(variants: list[Variant]) -> list[Module]:
    shared = list(variants[0].modules) if variants else []
    for variant in variants[1:]:
        by_name = collections.defaultdict(list)
        for module in variant.modules:
            by_name[module.name].append(module)
        shared = [module for module in shared if module in by_name[module.name]]
    return shared


def _declared(manifest: Manifest, about: Metadata | None, variants: list[Variant]) -> Promises:
    """What holds for every variant that the package may be."""
    recorded = _TARGET.findall(about.recorded) if about else []
    lists = [recorded if variant.follows_torch else variant.targets for variant in variants] or [[]]
    modules = _shared_modules(variants)
    is_output = bool(about and about.kind == "conda" and manifest.outputs)
    builds = (output.build for output in manifest.every_output())
    return Promises(
        targets=[target for target in lists[0] if all(target in other for other in lists)],
        modules=DeclaredModules(
            m for m in modules if not (about and is_output) or m.output == about.name
        ),
        missing_libraries=[entry.value for build in builds for entry in build.missing_libraries],
        is_one_of_several=is_output,
    )


def _asked(text: str) -> list[str]:
    if "gfx" in text.lower():
        return [name.partition(":")[0] for name in archs.parse_amd(text)]
    # A recipe adds PTX unasked, but here only what was said is promised.
    return archs.as_written(text).targets


def gather(
    package: Package, arch: str | None, manifest: Manifest | None, cuda: str | None
) -> Promises:
    about = package.metadata
    claim = about.gpu_claim if about else None
    if cuda:
        claim = f"--cuda {cuda}" if toolkits.toolkit_named(cuda) else None
    elif about and about.cuda:
        cuda = about.cuda
    elif about and about.is_split and not claim:
        cuda = "none"
    promised = _own(about)
    if manifest:
        found = (
            t for binary in package.binaries for fatbin in binary.fatbins for t in fatbin.images
        )
        is_rocm = re.search("gfx|rocm|amdhip", " ".join([arch or claim or "", *found]).lower())
        variants = _candidates(manifest, about, cuda, bool(is_rocm))
        promised = _declared(manifest, about, variants)
        if any(variant.targets for variant in variants):
            claim = claim or "the manifest (for its CPU variant, pass --cuda none)"
    targets, modules = promised.targets, promised.modules
    if promised.is_one_of_several and not any(module.device_code for module in modules):
        claim = None
    if arch is not None:
        targets, claim = _asked(arch), claim or "--arch"
    if claim and about and about.is_split:  # the rest may be in the CPU package
        modules = DeclaredModules(module for module in modules if module.device_code)
    if package.is_library:
        modules = DeclaredModules(module for _, module in modules.pairs(package))
    return promised._replace(
        cuda=cuda if claim else None,
        gpu_claim=claim,
        targets=list(targets) if claim else [],
        modules=modules,
    )
