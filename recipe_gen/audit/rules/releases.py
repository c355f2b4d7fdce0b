"""Whether the release of CUDA that a library needs is the one that was promised."""

import re
from collections.abc import Iterator

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries import needs
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.metadata import Metadata
from recipe_gen.audit.finding import Finding, Unchecked, some
from recipe_gen.audit.promises import Promises

# In cu130, cuda129_py313, cuda_130, nvidia-cublas-cu12, cupy-cuda13x, pt29cu128 and libcudart12.
_LABEL = re.compile(r"(?<![a-z])(?:cu|cuda[_-]?|libcudart|cuda-cudart-)(1\d)")
_FOLLOWS_CUDA = re.compile(
    r"cuda-(version|toolkit|cudart)|cudatoolkit|(nvidia|pytorch)-cuda(-runtime)?"
)


def _labelled(text: str) -> set[int]:
    return set(map(int, _LABEL.findall(text.lower())))


def _own_claims(about: Metadata) -> Iterator[tuple[set[int], str]]:
    yield _labelled(about.title), f'its name, "{about.title}",'
    for name, listed in about.depends.items():
        if _FOLLOWS_CUDA.fullmatch(name):
            yield needs.majors(listed), f"its need of {name}"
        elif libraries.TORCH_PACKAGE.fullmatch(name):
            build = " ".join(need.build for need in listed).strip()
            yield _labelled(build), f"its need of {name}'s build {build}"
    # Packages with the release in their names can be installed side by side.
    named = [name for name in about.depends if re.match("nvidia-|cuda-|libcudart", name)]
    named = list(filter(_labelled, named))
    yield _labelled(" ".join(named)), f"its need of {some(named)}"


def _claims(package: Package, promises: Promises) -> list[tuple[set[int], str]]:
    """The major releases of CUDA that each promise allows, and its words."""
    major = re.match(r"\s*(\d+)", promises.cuda or "")
    is_variant = package.metadata and package.metadata.cuda == promises.cuda
    words = "its variant" if is_variant else f"--cuda {promises.cuda}"
    given = [({int(major[1])}, words)] if major else []
    own = _own_claims(package.metadata) if package.metadata else ()
    return [claim for claim in (*given, *own) if claim[0]]


def _releases(name: str) -> set[int]:
    """The major releases of CUDA that have a library of this name. None if it does not tell."""
    row, number = libraries.cuda_file(name), re.search(r"\.so\.(\d+)", libraries.as_on_linux(name))
    if not (row and number):
        return set()
    found = {int(major) for major, own in row.numbers.items() if own == int(number[1])}
    if row.link == "cudart":  # also for a release that is not in the table
        return {int(number[1])}
    return found if len(found) < len(row.numbers) else set()


def _mismatch(binary: Binary, claims: list[tuple[set[int], str]]) -> tuple[list[str], str] | None:
    """The libraries that break the first broken promise, and that promise."""
    for majors, words in claims:
        wrong = [name for name in binary.needed if (own := _releases(name)) and not own & majors]
        if wrong:
            return wrong, f"{words} promises CUDA {' or '.join(map(str, sorted(majors)))}"
    return None


def wrong_cuda_runtime(package: Package, promises: Promises) -> Iterator[Finding | Unchecked]:
    claims, own = _claims(package, promises), libraries.file_names(package)
    linked = sorted({name for b in package.binaries for name in b.needed if _releases(name)} - own)
    if linked and not claims and not promises.prefix:
        yield Unchecked(f"CUDA's release: it needs {some(linked)}; none is promised. Pass --cuda.")
    for binary in package.binaries:
        if not (mismatch := _mismatch(binary, claims)):
            continue
        others = libraries.alternatives(binary, package.binaries)
        if any(any(map(_releases, b.needed)) and not _mismatch(b, claims) for b in others):
            continue
        wrong, promise = mismatch
        evidence = f"It needs {some(wrong)}, but {promise}."
        cure = "Build it with the toolkit that the package is for, or correct the promise."
        oldest_promised = min(min(majors) for majors, _ in claims)
        if not own.issuperset(wrong):
            affects = "Everyone with only the promised CUDA: it does not load."
            yield Finding(binary.name, evidence, affects, cure)
        elif any(min(_releases(name)) > oldest_promised for name in wrong):
            affects = 'Users with a driver for the promised CUDA: "driver version is insufficient".'
            yield Finding(binary.name, evidence, affects, cure)
        else:
            affects = "Users who pass it objects of the promised CUDA. It loads its bundled copy."
            yield Finding(binary.name, evidence, affects, cure, "warning")
