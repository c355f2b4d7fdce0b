"""Conditions that pick out some of a recipe's variants, and which a solver should prefer."""

from collections.abc import Callable, Hashable, Sequence

from recipe_gen.model import conditions, toolkits
from recipe_gen.model.conditions import (
    CPU,
    CUDA,
    JETSON,
    NEVER,
    Condition,
    Entry,
    Term,
    all_of,
    any_of,
    negated,
)
from recipe_gen.model.variant import Variant

CUDA_OFFSET, RANK_OFFSET = 200, 100  # added to the build number


def _releases(variant: Variant, among: Sequence[Variant]) -> Condition:
    if not variant.toolkit:
        return CPU
    (major, _), (end_major, end_minor) = variant.span
    neighbours = [other for other in among if other.toolkit and other.platform == variant.platform]
    same_major = {other.span[0] for other in neighbours if other.span[0][0] == major}
    return all_of(
        Term("cuda", "==", str(major)),
        *[Term("cuda", ">=", variant.key)] * (variant.span[0] != min(same_major)),
        *[Term("cuda", "<", f"{end_major}.{end_minor}")] * (variant.span[0] != max(same_major)),
    )


def condition(chosen: Sequence[Variant], among: Sequence[Variant]) -> Condition:
    """One that holds for the chosen variants and for no other, in as few words as come easily."""
    if chosen and list(chosen) == [variant for variant in among if variant.toolkit]:
        return CUDA
    parts = []
    for variant in chosen:
        releases = _releases(variant, among)
        twins = [o for o in among if o not in chosen and o.remainder(releases) != NEVER]
        has_twin_here = any(other.platform == variant.platform for other in twins)
        parts.append(
            all_of(
                releases,
                *[conditions.on(variant.platform)] * bool(twins),
                *[JETSON if variant.jetson else negated(JETSON)] * has_twin_here,
            )
        )
    return any_of(*parts)


def grouped(variants: Sequence[Variant], value_of: Callable[[Variant], Hashable]) -> list[Entry]:
    """Each value that some variants have, under the condition that picks out those."""
    values = dict.fromkeys(filter(None, map(value_of, variants)))
    groups = {value: [v for v in variants if value_of(v) == value] for value in values}
    return [Entry(value, condition(group, variants)) for value, group in groups.items()]


def _gpus_served(variant: Variant) -> int:
    assert variant.archs
    native, ptx = variant.archs.native, variant.archs.ptx
    return sum(
        any(arch.runs_on(gpu.arch) for arch in native)
        or any(arch.compiles_for(gpu.arch) for arch in ptx)
        for gpu in toolkits.gpus()
        if not gpu.arch.is_embedded
    )


def build_offsets(variants: Sequence[Variant]) -> list[Entry]:
    """A solver sees the driver and never the GPU, so the build that serves the most GPUs leads."""
    served: dict[str, int] = {}
    for variant in variants:
        if variant.toolkit and not variant.jetson:
            served.setdefault(variant.key, _gpus_served(variant))
    counts = sorted(set(served.values()))
    ranks = grouped(variants, lambda v: counts.index(served[v.key]) if v.key in served else 0)
    ahead = [Entry(CUDA_OFFSET + RANK_OFFSET * entry.value, entry.when) for entry in ranks]
    return [*ahead, Entry(CUDA_OFFSET, CUDA)]
