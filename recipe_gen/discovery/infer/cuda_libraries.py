"""Which of CUDA's libraries a project needs."""

from collections.abc import Iterable
from dataclasses import dataclass

from recipe_gen.discovery.build_systems import registry
from recipe_gen.discovery.infer.analysis import Analysis
from recipe_gen.discovery.results import Extension
from recipe_gen.discovery.static import includes, native
from recipe_gen.model import toolkits

_ONLY_IF_CERTAIN = ("cudnn", "nccl")  # too large to add for an #include that may be turned off


@dataclass(frozen=True)
class CudaLibraries:
    names: list[str]  # for the manifest's `cuda-libraries`
    build: list[str]  # further packages for CUDA variants
    host: list[str]
    driver_files: list[str]  # that it links, and that no package has
    import_needs_driver: bool  # even with no opt-in extension


def _links(extensions: Iterable[Extension]) -> set[str]:
    return {link for extension in extensions for link in extension.links}


def _driver_files(links: set[str]) -> list[str]:
    drivers = [library.links[0] for library in toolkits.libraries() if library.driver]
    return [f"lib{link}.so.1" for link in drivers if link in links]


def _names(analysis: Analysis, binaries: list[Extension], links: set[str]) -> list[str]:
    headers = includes.external_headers(analysis.root, binaries)
    names = native.cuda_libraries(headers=headers, links=links)
    if set(names).isdisjoint(_ONLY_IF_CERTAIN):
        return names
    certain_headers = includes.external_headers(analysis.root, binaries, only_certain=True)
    certain = native.cuda_libraries(headers=certain_headers, links=links)
    return [name for name in names if name in certain or name not in _ONLY_IF_CERTAIN]


def infer(analysis: Analysis) -> CudaLibraries:
    configure = analysis.build.configure
    binaries = analysis.all_extensions + configure.executables
    links = _links(binaries) | {name.lower() for name in configure.missing_cuda_libraries}

    static = native.cuda_libraries(links=[link for link in links if link.endswith("_static")])
    host = [f"{name}-static" for name in static if name != "cuda-cudart"]  # nvcc brings that one
    build = []
    if any(system.finds_libraries_beside_nvcc for system in registry.used_by(analysis.build)):
        build = [toolkits.library_package(name) for name in native.cuda_libraries(links=links)]
        build += host

    always_linked = _links(analysis.extensions) if analysis.opt_in.by_switch else links
    return CudaLibraries(
        names=_names(analysis, binaries, links),
        build=build,
        host=host,
        driver_files=_driver_files(links),
        import_needs_driver=bool(_driver_files(always_linked)),
    )
