"""conda-forge's cuda-arch package (CEP 46), which lets a solver refuse a GPU that is too old."""

from collections.abc import Sequence

from recipe_gen.model import toolkits, variant_conditions
from recipe_gen.model.conditions import Entry
from recipe_gen.model.entries import Jinja, placeholder
from recipe_gen.model.manifest import Manifest
from recipe_gen.model.variant import Variant

KEY = "cuda_arch_version"


def _version(variant: Variant) -> str | None:
    return toolkits.cuda_arch_version(variant.toolkit) if variant.toolkit else None


def key_value(manifest: Manifest, variants: Sequence[Variant]) -> str | None:
    """The GPU that conda-forge's CI pretends to have: the oldest that every variant installs on.

    It is one value, because a recipe cannot zip a key with the pinning's CUDA releases, and
    conda-smithy would start a job for every pair.
    """
    if not manifest.matrix.cuda_arch:
        return None
    versions = [version for variant in variants if (version := _version(variant))]
    return max(versions, key=toolkits.release, default=None)


def host_requirements(manifest: Manifest, variants: Sequence[Variant]) -> list[Entry]:
    version_in_key = key_value(manifest, variants)
    if version_in_key is None:
        return []
    requirements = []
    for version, when in variant_conditions.by_value(variants, _version).items():
        if version == version_in_key:
            requirements.append(Entry(Jinja(f"cuda-arch {placeholder(KEY)}"), when))
        else:
            requirements.append(Entry(f"cuda-arch {version}.*", when))
    return requirements
