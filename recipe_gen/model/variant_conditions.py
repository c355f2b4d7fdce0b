"""Builds the condition that selects some of a recipe's variants, and not the others."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from recipe_gen.model import conditions
from recipe_gen.model.conditions import CPU, CUDA, JETSON, Condition, Term, all_of, any_of, negated
from recipe_gen.model.variant import Variant

T = TypeVar("T")


def _cuda_condition(variant: Variant, variants: Sequence[Variant]) -> Condition:
    """The variant's CUDA major, with a bound on each side where another variant shares it."""
    if not variant.toolkit:
        return CPU
    first, (end_major, end_minor) = variant.span
    major = first[0]
    releases = [
        other.span.first
        for other in variants
        if other.toolkit and other.platform == variant.platform
    ]
    same_major = [release for release in releases if release[0] == major]

    parts = [Term("cuda", "==", str(major))]
    if first > min(same_major):
        parts.append(Term("cuda", ">=", variant.key))
    if first < max(same_major):
        parts.append(Term("cuda", "<", f"{end_major}.{end_minor}"))
    return all_of(*parts)


def selecting(chosen: Sequence[Variant], variants: Sequence[Variant]) -> Condition:
    """A short condition that holds for the chosen variants and for no other."""
    cuda_variants = [variant for variant in variants if variant.toolkit]
    if chosen and list(chosen) == cuda_variants:
        return CUDA

    others = [variant for variant in variants if variant not in chosen]
    alternatives = []
    for variant in chosen:
        cuda = _cuda_condition(variant, variants)
        also_matched = [other for other in others if other.may_hold(cuda)]
        parts = [cuda]
        if also_matched:
            parts.append(conditions.on(variant.platform))
        if any(other.platform == variant.platform for other in also_matched):
            parts.append(JETSON if variant.jetson else negated(JETSON))
        alternatives.append(all_of(*parts))
    return any_of(*alternatives)


def by_value(
    variants: Sequence[Variant], value_of: Callable[[Variant], T | None]
) -> dict[T, Condition]:
    """Maps each value, except None, to the condition that selects the variants with that value."""
    groups: dict[T, list[Variant]] = {}
    for variant in variants:
        value = value_of(variant)
        if value is not None:
            groups.setdefault(value, []).append(variant)
    return {value: selecting(group, variants) for value, group in groups.items()}
