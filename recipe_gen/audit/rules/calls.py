"""Whether what a library calls in CUDA is linked, as far as the package alone shows."""

from collections.abc import Iterator, Sequence

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries.binary import Binary
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.linking import Symbol
from recipe_gen.audit.finding import Finding, Unchecked, some
from recipe_gen.audit.promises import Promises
from recipe_gen.model.toolkits import SharedLibrary

# The device linker's object defines the first, and refers to the second in each source's object.
_DEVICE_LINK = ("__cudaRegisterLinkedBinary", "__fatbinwrap_")
_LOAD_LIBTORCH_CUDA = ("libtorch.so", "libtorch_cuda", "libtorch_python.so")
UNDEFINED = 'Everyone: it does not load, for an "undefined symbol".'


def _open_imports(package: Package) -> Iterator[tuple[Binary, list[Symbol], set[str]]]:
    """Each library, the CUDA symbols that nothing loaded with it defines, and all that is needed.

    A library also sees the symbols of one that needs it, and of all which that one needs.
    """
    own = libraries.bundled(package)
    closures = [libraries.closure(binary, own) for binary in libraries.dynamic(package)]
    for binary in libraries.dynamic(package):
        called = [
            symbol
            for symbol in binary.linking.imports
            if symbol.name.startswith(_DEVICE_LINK) or libraries.cuda_owner(symbol.name)
        ]
        if not called:
            continue
        together = {b.name: b for each in closures if any(b is binary for b in each) for b in each}
        scope = [other.linking for other in together.values()]
        left = [symbol for symbol in called if not any(other.defines(symbol) for other in scope)]
        yield binary, left, {name for other in scope for name in other.needed if name not in own}


def no_device_link(package: Package, promises: Promises) -> Iterator[Finding]:
    for binary, symbols, _ in _open_imports(package):
        if names := [symbol.name for symbol in symbols if symbol.name.startswith(_DEVICE_LINK)]:
            yield Finding(
                binary.name,
                f"Its relocatable device code (-rdc) is not device-linked: it lacks {some(names)}.",
                UNDEFINED,
                "Link with nvcc, or add the object from `nvcc -dlink` (`dlink=True` in torch's "
                "CUDAExtension, CUDA_RESOLVE_DEVICE_SYMBOLS in CMake), or drop -rdc=true.",
            )


def _is_linked(row: SharedLibrary, needed: set[str]) -> bool:
    linked = filter(None, map(libraries.cuda_file, needed))
    return any(row.link in (other.link, *other.needs) for other in linked)


def _may_bring(name: str, row: SharedLibrary) -> bool:
    if libraries.TORCH.match(name):
        links = row.torch == "links" and name.startswith(_LOAD_LIBTORCH_CUDA)
        return links or row.torch == "exports"
    return not libraries.is_known(name)


def _unlinked(
    package: Package, binary: Binary, row: SharedLibrary, calls: Sequence[str]
) -> Finding:
    cure = f"Link with -l{row.link}."
    if row.link == "cuda":
        cure = "Get the driver's functions from cudaGetDriverEntryPoint, or link with -lcuda."
    evidence = f"It calls {some(calls)}, and does not link lib{row.link}."
    is_bundled = any(calls[0] in other.linking.exports for other in package.binaries)
    if (is_bundled and package.loads_libraries) or (
        row.torch == "exports" and libraries.needs_torch(package)
    ):
        affects = f"Everyone who loads it before something has made lib{row.link} global."
        return Finding(binary.name, evidence, affects, cure, "warning")
    return Finding(binary.name, evidence, UNDEFINED, cure)


def unlinked_library(package: Package, promises: Promises) -> Iterator[Finding | Unchecked]:
    doubtful: set[str] = set()
    for binary, symbols, needed in _open_imports(package):
        owners = {symbol.name: libraries.cuda_owner(symbol.name) for symbol in symbols}
        for row in {row.link: row for row in owners.values() if row}.values():
            if _is_linked(row, needed):
                continue
            if any(_may_bring(name, row) for name in needed):
                doubtful.add(f"lib{row.link}")
            else:
                calls = [name for name, owner in owners.items() if owner is row]
                yield _unlinked(package, binary, row, calls)
    if doubtful and not promises.prefix:
        yield Unchecked(
            f"calls to {some(sorted(doubtful))}: only another library can bring that in. "
            "Pass --prefix."
        )
