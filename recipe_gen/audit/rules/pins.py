"""Whether the metadata holds torch and CUDA's libraries to the releases that were linked."""

import re
from collections.abc import Iterator

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries import needs
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.metadata import Needs
from recipe_gen.audit.finding import Finding, Unchecked, some
from recipe_gen.audit.promises import Promises
from recipe_gen.model import toolkits
from recipe_gen.model.toolkits import SharedLibrary

_STABLE = ("aoti_torch_", "torch_")
# A C++ name that mentions one of torch's namespaces, or the C names of its Python bindings.
_UNSTABLE = re.compile(
    r"_Z.*?N[KRO]*(3c10|2at|5torch|6caffe2|4c10d)[\dA-Z]|(_Z\d+)?THC?P"
    r"|\?.*@(c10|at|torch|caffe2|c10d)@@"
)
_TOOLKITS = r"(nvidia-)?cuda-?toolkit|cuda(-runtime|-libraries(-dev)?)?|pytorch-cuda"
_RELEASE_IN_NAME = r"(-cu\d+|-?\d[\d.-]*(-cuda-\d+)?)?"  # like nvidia-cublas-cu12 and libcudart12


def _pins_torch(depends: Needs) -> bool:
    """Torch's C++ ABI changes with each minor release, so a pin admits only one."""
    return any(
        named["release"] or len(needs.series(listed)) == 1 or any(n.is_one_file for n in listed)
        for name, listed in depends.items()
        if (named := libraries.TORCH_PACKAGE.fullmatch(name))
    )


def _torch(package: Package, is_pinned: bool) -> Iterator[Finding]:
    def imported(binary: Binary) -> tuple[list[str], bool]:
        names = [symbol.name for symbol in binary.linking.imports]
        return list(filter(_UNSTABLE.match, names)), any(n.startswith(_STABLE) for n in names)

    own = libraries.file_names(package)
    users = [
        (binary, linked, *imported(binary))
        for binary in package.binaries
        if (linked := [n for n in binary.needed if libraries.TORCH.match(n) and n not in own])
    ]
    # A file that imports nothing from torch goes with the others, if they show which ABI is used.
    is_shown = any(unstable or is_stable for *_, unstable, is_stable in users)
    for binary, linked, unstable, _ in [] if is_pinned else users:
        if unstable or not is_shown:
            uses = f"imports {len(unstable)} C++ symbols" if unstable else "shows no stable ABI"
            yield Finding(
                binary.name,
                f"It links {some(linked)} and {uses}, but the metadata does not pin torch to one "
                "minor release.",
                "Everyone with another torch: an undefined c10 symbol at import.",
                "Require the torch that it was built with (`links-torch = true` does).",
            )
        elif not libraries.needs_torch(package):
            yield Finding(
                binary.name,
                f"It links {some(linked)}, and the metadata does not require torch.",
                "Everyone who has not installed torch: it does not load.",
                "Require torch. A library on its stable ABI needs only a lower bound.",
                "warning",
            )


def _providers(row: SharedLibrary) -> re.Pattern[str]:
    """The names of the conda, PyPI and Debian packages that install it."""
    rows = [
        other for other in toolkits.shared_libraries() if row.link in (other.link, *other.needs)
    ]
    words = {word for r in rows for word in (r.link.lower(), r.library.name, r.library.wheel)}
    names = "|".join(word.removeprefix("lib") for word in words if word)
    return re.compile(rf"((nvidia-|lib)?({names})(-dev)?|{_TOOLKITS}){_RELEASE_IN_NAME}")


def _pins_cuda(depends: Needs, row: SharedLibrary) -> bool:
    # The soname of such a library has stayed the same through every release.
    is_steady = len(set(row.numbers.values())) == 1 or row.link == "nccl"
    is_held = is_steady or bool(needs.majors(depends.get("cuda-version", [])))
    return any(
        is_held or name[-1].isdigit() or needs.majors(listed) or any(n.is_one_file for n in listed)
        for name, listed in depends.items()
        if _providers(row).fullmatch(name)
    )


def unpinned_library(package: Package, promises: Promises) -> Iterator[Finding | Unchecked]:
    if not (about := package.metadata):
        return
    torch_is_pinned = _pins_torch(about.depends)
    yield from _torch(package, torch_is_pinned)
    outside = {name for b in package.binaries for name in b.needed} - libraries.file_names(package)
    rows = {name: row for name in outside if (row := libraries.cuda_file(name))}
    loose = {
        name
        for name, row in rows.items()
        if not (row.library.driver or libraries.may_be_missing(name, promises))
        and not _pins_cuda(about.depends, row)
    }
    torchs = {name for name in loose if rows[name].torch and libraries.needs_torch(package)}
    if torchs and not torch_is_pinned and not promises.prefix:
        yield Unchecked(
            f"{some(sorted(torchs))}: left to whichever torch is installed. Pass --prefix."
        )
    # With an extra for CUDA's libraries, the package leaves them to the user on purpose.
    is_offered = any(_pins_cuda(about.extras, row) for row in rows.values())
    for binary in package.binaries:
        if names := [name for name in binary.needed if name in loose - torchs]:
            yield Finding(
                binary.name,
                f"It links {some(names)}, and the metadata pins no package with that"
                + (" outside its extras." if is_offered else "."),
                "Everyone without that CUDA release: it does not load.",
                "Depend on the library (`cuda-libraries` does), or link it statically.",
                "warning" if is_offered else "error",
            )
