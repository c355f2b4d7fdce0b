"""The rules about GPU code: can each promised GPU run each kernel?"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from recipe_gen.audit import coverage
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.finding import Finding, Unchecked, some
from recipe_gen.audit.promises import Promises, dispatched
from recipe_gen.runtime.archs import is_ptx
from recipe_gen.runtime.gpucode import coverage as judge
from recipe_gen.runtime.gpucode import names
from recipe_gen.runtime.gpucode.coverage import Gap
from recipe_gen.runtime.gpucode.units import Unit
from recipe_gen.runtime.op_test.checks import USES_CUDA
from recipe_gen.runtime.op_test.expectations import narrowed

CPU_BUILD = "Everyone with a GPU: the ops fail, or quietly run on the CPU."
FORCE_CUDA = "Set the project's switch for a GPU build. `recipe-gen init` finds it."
_AMD_FILES = (".hsaco", ".co")  # loose GPU code, for which there is no reader
_FORCE_ARCHS = "Build under `recipe-gen exec`, or with `compilers` in `forcing.parts`."
_GUARD = (
    "Look for `#if __CUDA_ARCH__` around them. Give them code for those archs, or ask for others. "
    "If the host never launches them there, list them in the module's `dispatched`."
)


class _Kind(NamedTuple):
    rule: str
    severity: str
    effect: str
    cure: str = _FORCE_ARCHS


_KINDS = {
    judge.NONE: _Kind("missing-arch", "error", '"no kernel image is available".'),
    judge.OLDER: _Kind(
        "missing-arch", "warning", "code for an older arch runs, perhaps more slowly."
    ),
    judge.NARROWER: _Kind(
        "missing-arch",
        "warning",
        "it runs, but as `a` code, which later GPUs of its family cannot.",
    ),
    judge.PTX: _Kind(
        "ptx-only",
        "error",
        "the driver compiles PTX at first use, and one older than the toolkit cannot.",
    ),
    judge.RELINKED: _Kind(
        "missing-arch",
        "error",
        "the driver has to link the kernels at first use, and one older than the toolkit cannot.",
        "Give nvcc's link the same archs as its compiles. `recipe-gen exec` does.",
    ),
    judge.ABSENT: _Kind("missing-kernel", "error", "a launch of one fails.", _GUARD),
    judge.EMPTIED: _Kind(
        "empty-kernel", "error", "a launch of one computes nothing, perhaps with no error.", _GUARD
    ),
    judge.DOUBTFUL: _Kind(
        "empty-kernel",
        "warning",
        "a launch of one would compute nothing. They look like placeholders or unused variants.",
        _GUARD,
    ),
}


def _is_explained(gap: Gap, own_archs: Sequence[frozenset[str]]) -> bool:
    """Whether it is in a file whose own flags rule the target out."""
    for own in own_archs:
        machine_code = {target for target in own if not is_ptx(target)}
        # An object for link-time optimisation has PTX where others have machine code.
        parts = ({target.replace("compute_", "sm_") for target in p} for p in gap.unit.parts)
        is_that_file = any(machine_code <= held for held in (set(gap.unit.images), *parts))
        if is_that_file and judge.offer(Unit(dict.fromkeys(own)), gap.target)[0] != judge.EXACT:
            return True
    return False


def _finding(name: str, kind: str, gaps: list[Gap], total: int, severity: str) -> Finding:
    targets = list(dict.fromkeys(gap.target for gap in gaps))
    users = ("GPUs after the " * is_ptx(target) + coverage.name_of(target) for target in targets)
    kernels = names.shown({kernel for gap in gaps for kernel in gap.kernels})
    if kind in judge.OFFERS:
        count = len({id(gap.unit) for gap in gaps})
        evidence = f"It lacks {' '.join(targets)}; {count} of its {total} fatbins fall short"
        evidence += f", with {some(kernels)}." if kernels else "."
    else:
        state = "absent" if kind == judge.ABSENT else "a bare return or trap"
        evidence = (
            f"In the code for {' '.join(targets)}, these kernels are {state}: {some(kernels)}."
        )
    affects = f"Users of {', '.join(users)}: {_KINDS[kind].effect}"
    return Finding(name, evidence, affects, _KINDS[kind].cure, severity, kernels)


def findings(package: Package, promises: Promises) -> Iterator[tuple[str, Finding]]:
    """With each its rule."""
    for holder in package.holders:
        binary = holder if isinstance(holder, Binary) else None
        own = promises.modules.matching(binary, package) if binary else []
        mixed = any(module.mixed_archs for module in own)
        targets = narrowed(list(promises.targets), own[0].archs if own else None)
        units = coverage.for_vendor(holder.fatbins, targets[0]) if targets else []
        gaps = list(judge.gaps(units, targets, dispatched(own)))
        gaps = judge.together(units, gaps) if mixed else gaps
        if binary and promises.allows_own_archs:
            gaps = [gap for gap in gaps if not _is_explained(gap, binary.own_archs)]
        for kind, about in _KINDS.items():
            if found := [gap for gap in gaps if gap.kind == kind]:
                # A loose PTX file is there to be compiled by the driver.
                is_meant = kind == judge.PTX and not binary
                is_mild = is_meant or (mixed and kind not in judge.OFFERS)
                severity = "warning" if is_mild else about.severity
                yield about.rule, _finding(holder.name, kind, found, len(units), severity)


RULE_NAMES = tuple(dict.fromkeys(about.rule for about in _KINDS.values()))


def _unreadable(name: str, evidence: str, is_required: bool) -> Finding | Unchecked:
    if not is_required:
        return Unchecked(f"{name}. {evidence}")
    return Finding(
        name,
        evidence,
        "Perhaps users of any promised GPU: the promise cannot be checked.",
        "Check the file in another way, and waive this finding.",
    )


def unreadable_code(package: Package, promises: Promises) -> Iterator[Finding | Unchecked]:
    """Where archs are promised, code that cannot be held to them is a failure."""
    for name in package.unread:
        is_for_amd = name.lower().endswith(_AMD_FILES)
        is_promised = any(coverage.is_amd(target) == is_for_amd for target in promises.targets)
        yield _unreadable(name, "It is named like GPU code, and cannot be read.", is_promised)
    is_promised = not all(map(coverage.is_amd, promises.targets))
    for holder in package.holders:
        if any(None in unit.images.values() for unit in coverage.for_vendor(holder.fatbins, "sm_")):
            modules = (
                promises.modules.matching(holder, package) if isinstance(holder, Binary) else []
            )
            needs_only_archs = any(module.mixed_archs for module in modules)
            evidence = (
                "Some of its kernels are packed in an unknown way. Only their archs are read."
            )
            yield _unreadable(holder.name, evidence, is_promised and not needs_only_archs)


def no_device_code(package: Package, promises: Promises) -> Iterator[Finding]:
    def has_code(units: Sequence[Unit]) -> bool:
        return bool(coverage.for_vendor(units, promises.targets[0]) if promises.targets else units)

    if not promises.gpu_claim:
        return
    declared = list(promises.modules.pairs(package))
    for binary, module in declared:
        if module.uses_cuda and not binary.fatbins:
            words = "\n".join([*binary.needed, binary.strings, binary.symbols])
            if not USES_CUDA.search(words.encode()):
                evidence = "It names none of CUDA's libraries, but is declared with `uses-cuda`."
                yield Finding(binary.name, evidence, CPU_BUILD, FORCE_CUDA)
    uses_cuda = any(module.uses_cuda for module in promises.modules)
    if uses_cuda and not any(module.device_code for module in promises.modules):
        return
    may_be_for_amd = not promises.targets or coverage.is_amd(promises.targets[0])
    has_amd_files = any(name.lower().endswith(_AMD_FILES) for name in package.unread)
    if any(has_code(holder.fatbins) for holder in package.holders):
        for binary, module in declared:
            if module.device_code and not has_code(binary.fatbins):
                evidence = f"It holds no GPU code, but {module.name} is declared with some."
                yield Finding(binary.name, evidence, CPU_BUILD, FORCE_CUDA)
    elif not (may_be_for_amd and has_amd_files):
        kind = " for those GPUs" if any(holder.fatbins for holder in package.holders) else ""
        evidence = f"No file holds GPU code{kind}, but {promises.gpu_claim} promises some."
        yield Finding(package.title, evidence, CPU_BUILD, FORCE_CUDA)
