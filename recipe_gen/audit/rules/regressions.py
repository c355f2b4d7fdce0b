"""The rules of --against: what an earlier build could do, and this one cannot."""

import collections
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from recipe_gen.audit import gpus
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.expectations import Expectations
from recipe_gen.audit.finding import Finding, Severity, short_list
from recipe_gen.audit.gpus import Support
from recipe_gen.model import toolkits
from recipe_gen.runtime.archs import Arch, is_ptx
from recipe_gen.runtime.gpucode import names
from recipe_gen.runtime.gpucode.coverage import is_amd

_CURE = "Compare the two builds' arch lists and switches. If it is meant, waive it."
_BUILTIN_TYPES = {"f": "fp32", "d": "fp64", "a": "int8"}  # as they are mangled
_MANGLED_TOKEN = re.compile(
    r"(?P<length>\d+)"  # of an identifier, which follows
    r"|L[a-z]n?\d+E|[ST][\dA-Z]*_|[SD][a-z]"  # literals and substitutions
    r"|(?P<pointer>PK?[fda])|."
)
_FUNCTION_FOR_DTYPE = re.compile(
    r"(?m)^[a-z]\w*_(?:fp16|f16|float16|bf16|bfloat16|fp32|fp8|int8|int4)$"
)

# A whole family of kernels, one of its dtypes, or other instances of it.
_Kind = Literal["kernel", "dtype", "variant"]


class _Loss(NamedTuple):
    kind: _Kind
    name: str


def _dtypes(kernel: str) -> set[str]:
    """Those that it is instantiated for or points to. A scalar parameter says nothing."""
    dtypes = set(names.dtypes(kernel))
    if not kernel.startswith("_"):  # it is not mangled
        return dtypes
    position = 0
    in_template_arguments = False
    while token := _MANGLED_TOKEN.match(kernel, position):
        position = token.end() + int(token["length"] or 0)
        if token[0] == "I":
            in_template_arguments = True
        elif token[0] == "v":  # the kernel's return type, after which its parameters come
            in_template_arguments = False
        elif token["pointer"]:
            dtypes.add(_BUILTIN_TYPES[token["pointer"][-1]])
        elif in_template_arguments and token[0] in _BUILTIN_TYPES:
            dtypes.add(_BUILTIN_TYPES[token[0]])
    return dtypes


def _best_support(package: Package, gpu: str) -> Support:
    fatbins = gpus.code_for_vendor(package.fatbins, gpu)
    return max((gpus.support(fatbin, gpu) for fatbin in fatbins), default=Support.NONE)


def _working_kernels(package: Package, gpu: str) -> set[str]:
    kernels: set[str] = set()
    for fatbin in gpus.code_for_vendor(package.fatbins, gpu):
        kernels |= gpus.working_kernels(fatbin, gpu)
    return kernels


def _gpus_to_compare(baseline: Package) -> list[str]:
    """The known GPUs, and any other that it had machine code for.

    A Jetson is among them only in the second way, as any PTX would count for them all.
    """
    targets = {f"sm_{gpu.arch.code}" for gpu in toolkits.gpus() if not gpu.arch.is_embedded}
    targets.update(toolkits.amd_gpus())
    for target in {target for fatbin in baseline.fatbins for target in fatbin.images}:
        if is_amd(target):
            if "generic" not in target:
                targets.add(target)
        elif not is_ptx(target):
            targets.add(f"sm_{Arch.named(target).plain.code}")
    return gpus.sort_targets(targets)


def lost_gpu(package: Package, expected: Expectations) -> Iterator[Finding]:
    baseline = expected.baseline
    if not baseline:
        return
    fallen_to = collections.defaultdict(list)
    for gpu in _gpus_to_compare(baseline):
        support = _best_support(package, gpu)
        if support < _best_support(baseline, gpu):
            fallen_to[support].append(f"{gpus.product_name(gpu)} ({gpu})")
    if lost := fallen_to[Support.NONE]:
        yield Finding(
            package.title,
            evidence=f"{baseline.title} ran on {', '.join(lost)}, and this has no code for them.",
            affects="Their users, who upgrade.",
            cure=_CURE,
            names=lost,
        )
    if slower := fallen_to[Support.PTX_ONLY]:
        yield Finding(
            package.title,
            evidence=f"{baseline.title} had machine code for {', '.join(slower)}, "
            "and this has only PTX.",
            affects="Their users: a slow first call, or none with an older driver.",
            cure=_CURE,
            severity="warning",
            names=slower,
        )


def _by_family(kernels: set[str]) -> dict[str, set[str]]:
    families = collections.defaultdict(set)
    for kernel in kernels:
        families[names.family(kernel)].add(kernel)
    return families


def _compare_family(family: str, before: set[str], after: set[str]) -> Iterator[_Loss]:
    """A changed signature is no loss."""
    dtypes_before = set().union(*map(_dtypes, before))
    dtypes_after = set().union(*map(_dtypes, after))
    lost_dtypes = sorted(dtypes_before - dtypes_after)
    for dtype in lost_dtypes:
        yield _Loss("dtype", f"{dtype} in {family}")
    if not lost_dtypes and after < before:
        yield _Loss("variant", f"{len(before - after)} of {family}")


def _lost_names(before: set[str], after: set[str], kind: _Kind) -> list[str]:
    families_after = _by_family(after)
    losses = []
    for family, kernels in sorted(_by_family(before).items()):
        if family not in families_after:
            losses.append(_Loss("kernel", family))
        elif kernels != families_after[family]:
            losses += _compare_family(family, kernels, families_after[family])
    return [loss.name for loss in losses if loss.kind == kind]


def _lost_by_gpu(package: Package, baseline: Package, kind: _Kind) -> dict[str, list[str]]:
    """What is lost, by the GPUs that lose it. One that has lost everything is left to lost-gpu."""
    targets = _gpus_to_compare(baseline)
    before = {gpu: _working_kernels(baseline, gpu) for gpu in targets}
    after = {gpu: _working_kernels(package, gpu) for gpu in targets}
    everywhere = set(_lost_names(set().union(*before.values()), set().union(*after.values()), kind))

    gpus_by_loss = collections.defaultdict(list)
    for gpu in targets:
        lost = [
            name for name in _lost_names(before[gpu], after[gpu], kind) if name not in everywhere
        ]
        if lost and _best_support(package, gpu) is not Support.NONE:
            gpus_by_loss[tuple(lost)].append(gpus.product_name(gpu))

    result = {"every GPU": sorted(everywhere)} if everywhere else {}
    for loss, products in gpus_by_loss.items():
        result[", ".join(products)] = list(loss)
    return result


def _findings(
    package: Package, baseline: Package, kind: _Kind, severity: Severity
) -> Iterator[Finding]:
    for where, lost in _lost_by_gpu(package, baseline, kind).items():
        yield Finding(
            package.title,
            evidence=f"These {kind}s of {baseline.title} are gone or empty on {where}: "
            f"{short_list(lost)}.",
            affects="Everyone who used them, unless they were only renamed.",
            cure=_CURE,
            severity=severity,
            names=lost,
        )


def lost_kernel(package: Package, expected: Expectations) -> Iterator[Finding]:
    if expected.baseline:
        yield from _findings(package, expected.baseline, "kernel", "error")
        yield from _findings(package, expected.baseline, "variant", "warning")


def _dtype_functions(package: Package) -> set[str]:
    """Names like scale_bf16."""
    functions: set[str] = set()
    for binary in package.binaries:
        functions.update(_FUNCTION_FOR_DTYPE.findall(binary.strings))
    return functions


def _lost_dtype_functions(package: Package, baseline: Package) -> list[str]:
    """Those that are gone, while the same function for another dtype is still there."""
    functions = _dtype_functions(package)
    stems = {name.rpartition("_")[0] for name in functions}
    lost = []
    for name in sorted(_dtype_functions(baseline) - functions):
        # The linker may store a name as the end of a longer one.
        is_merged = any(f"{name}\n" in binary.strings for binary in package.binaries)
        if name.rpartition("_")[0] in stems and not is_merged:
            lost.append(name)
    return lost


def lost_dtype(package: Package, expected: Expectations) -> Iterator[Finding]:
    baseline = expected.baseline
    if not baseline:
        return
    yield from _findings(package, baseline, "dtype", "error")
    if lost := _lost_dtype_functions(package, baseline):
        yield Finding(
            package.title,
            evidence=f"These functions of {baseline.title} are gone, and their twins are not: "
            f"{short_list(lost)}.",
            affects="Everyone who used them.",
            cure=_CURE,
            names=lost,
        )
