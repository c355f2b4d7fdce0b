"""What the name of a library or a symbol tells: the system's, torch's, CUDA's or the package's."""

import fnmatch
import functools
import re
from collections.abc import Iterable

from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.promises import Promises
from recipe_gen.model import toolkits
from recipe_gen.model.toolkits import SharedLibrary

GLIBC = re.compile(r"(lib(c|m|mvec|dl|rt|pthread|util|resolv|anl)|ld-linux[\w-]*|ld64)\.so")
# With glibc, what manylinux lets a wheel expect of any system.
_USUAL = re.compile(
    r"lib(stdc\+\+|gcc_s|atomic|z|nsl|expat|GL|X11|Xext|Xrender|ICE|SM|g(lib|object|thread)-2\.0)\.so"
)
_OF_TORCH = r"(torch(_(cpu|cuda\w*|hip|xpu|python))?|c10(_(cuda|hip|xpu))?)"
TORCH = re.compile(rf"lib{_OF_TORCH}\.so|{_OF_TORCH}\.dll")
DRIVER = re.compile(r"libcuda\.so|nvcuda\.dll")
_DRIVER_DLLS = {"nvcuda.dll": "libcuda.so.1", "nvml.dll": "libnvidia-ml.so.1"}
# Like cublas64_12.dll, cudart64_110.dll and nvrtc64_120_0.dll.
_CUDA_DLL = re.compile(r"([a-z_]+)64_(1\d|\d)\d?(_\d)?(-[0-9a-f]+)?\.dll")
TORCH_PACKAGE = re.compile(r"(py|lib|python3-)?torch(-(cpu|gpu|cuda|rocm))?-?(?P<release>[\d.]*)")
_RUNTIMES = re.compile(r"lib(python3[\w.]*|g?omp|iomp5)\.so")
_HASH = r"([-.][0-9a-f]{8})*"  # which a tool that bundles libraries puts into their names
_BACKEND = re.compile(r"(?<![a-z])(cuda|cu|rocm|xpu)_?\d+")


def is_usual(name: str) -> bool:
    return bool(GLIBC.match(name) or _USUAL.match(name))


def is_known(name: str) -> bool:
    """Whether it is known which of CUDA's libraries come with this one."""
    return bool(is_usual(name) or TORCH.match(name) or _RUNTIMES.match(name) or cuda_file(name))


def as_on_linux(name: str) -> str:
    """One of CUDA's DLLs has the number of its twin's soname."""
    dll = _CUDA_DLL.fullmatch(name)
    return f"lib{dll[1]}.so.{dll[2]}" if dll else _DRIVER_DLLS.get(name, name)


@functools.cache
def cuda_file(name: str) -> SharedLibrary | None:
    rows, name = toolkits.shared_libraries(), as_on_linux(name)
    return next((r for r in rows if re.match(rf"(?i)lib{r.files}{_HASH}\.so", name)), None)


def cuda_owner(symbol: str) -> SharedLibrary | None:
    if not symbol.startswith(("cu", "__cuda", "n")):  # spares most symbols the patterns
        return None
    return next((row for row in toolkits.shared_libraries() if re.match(row.symbols, symbol)), None)


def is_the_drivers(name: str) -> bool:
    return any(
        name == f"lib{row.link}.so.1" for row in toolkits.shared_libraries() if row.library.driver
    )


def may_be_missing(name: str, promises: Promises) -> bool:
    patterns = (pattern.rpartition("/")[2] for pattern in promises.missing_libraries)
    return any(fnmatch.fnmatch(n, p) for p in patterns for n in (name, as_on_linux(name)))


def needs_torch(package: Package) -> bool:
    return bool(package.metadata and any(map(TORCH_PACKAGE.fullmatch, package.metadata.depends)))


def dynamic(package: Package) -> list[Binary]:
    return [binary for binary in package.binaries if binary.linking.is_dynamic]


def loadable(package: Package) -> list[Binary]:
    """Those, and the files for Windows."""
    return [b for b in package.binaries if b.linking.is_dynamic or b.linking.is_windows]


def file_names(package: Package) -> set[str]:
    names = (name.rpartition("/")[2] for name in package.files)
    return {name.lower() if name.lower().endswith(".dll") else name for name in names}


def bundled(package: Package) -> dict[str, Binary]:
    """The package's libraries, by each name that another may need them under."""
    found = {name: b for b in dynamic(package) for name in (b.linking.soname, b.file_name) if name}
    for link, target in package.links.items():
        if binary := found.get(target.rpartition("/")[2]):
            found.setdefault(link.rpartition("/")[2], binary)
    return found


def closure(binary: Binary, own: dict[str, Binary]) -> list[Binary]:
    """It and the bundled libraries that it needs, directly or not."""
    found = {binary.name: binary}
    waiting = [binary]
    while waiting:
        for other in (own[name] for name in waiting.pop().needed if name in own):
            if other.name not in found:
                found[other.name] = other
                waiting.append(other)
    return list(found.values())


def alternatives(binary: Binary, others: Iterable[Binary]) -> list[Binary]:
    """Builds of the same library for other backends, like libx_cuda118.so and libx_rocm64.so."""
    if not _BACKEND.search(binary.name):
        return []
    plain = _BACKEND.sub("*", binary.name)
    return [b for b in others if b is not binary and _BACKEND.sub("*", b.name) == plain]
