"""A project's requirements, as conda spells them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from recipe_gen.discovery.findings import Extension, Findings
from recipe_gen.discovery.infer.names import Channel, Name
from recipe_gen.discovery.static import native
from recipe_gen.discovery.static.metadata import Metadata
from recipe_gen.model import toolkits

_TOOLS = ("cmake", "ninja", "make", "meson", "swig", "pkg-config", "patchelf", "git")
# The compilers, Python and torch bring these.
_GIVEN = re.compile(
    r"(?i)m|c|dl|rt|util|pthread|stdc\+\+(fs)?|gcc(_s)?|atomic|cudadevrt|culibos|nvJitLink"
    r"|python.*|torch\w*|c10\w*|caffe2\w*|shm|numpy"
    r"|false"  # what FindBLAS leaves in its list, where it finds nothing
)
# Extras that need no requirement, since conda picks the CUDA build itself.
_FOR_CUDA = re.compile(r"gpu|cu(da)?\d*(.(local|pip))?")
_ONLY_IF_CERTAIN = ("cudnn", "nccl")  # too large to add for an #include that may be off


@dataclass
class Needs:
    build: list[str] = field(default_factory=list)
    host: list[str] = field(default_factory=list)
    cuda_build: list[str] = field(default_factory=list)
    cuda_host: list[str] = field(default_factory=list)
    run: list[str] = field(default_factory=list)
    cuda_run: list[str] = field(default_factory=list)
    cuda_libraries: list[str] = field(default_factory=list)
    driver_files: list[str] = field(default_factory=list)  # that it links, and no package has
    imports_driver: bool = False  # by more than an opt-in extension
    todos: list[str] = field(default_factory=list)


def parsed(texts: Iterable[str], python: str) -> tuple[list[Requirement], list[str]]:
    """Those that hold on Linux, and the lines that are no requirement."""
    markers = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": "x86_64",
        "extra": "",
    }
    found, odd = [], []
    for text in filter(None, (line.partition("#")[0].strip() for line in texts)):
        try:
            found.append(Requirement(text))
        except InvalidRequirement:
            odd.append(text)
    return [r for r in found if not r.marker or r.marker.evaluate(markers)], odd


def _bounded(name: Name, requirement: Requirement) -> Name:
    bounds = sorted(re.sub(r"\+.*", "", str(s)).replace("===", "==") for s in requirement.specifier)
    return name._replace(text=f"{name.text} {','.join(bounds)}")


def _specs(names: Iterable[Name], needs: Needs) -> list[str]:
    """One for each package."""
    bounds: dict[str, list[str]] = {}
    for own in names:
        name, *given = re.split("[ ,]+", own.text.strip())
        bounds.setdefault(name, []).extend(given)
        needs.todos += [
            f"conda-forge has no {name}. Find its name there, or package it."
        ] * own.is_absent
    return [
        f"{name} {','.join(dict.fromkeys(own))}".strip() for name, own in sorted(bounds.items())
    ]


def other_libraries(extensions: Iterable[Extension], channel: Channel) -> list[Name]:
    extensions = list(extensions)
    cuda = {link for library in toolkits.libraries() for link in library.links}
    own = {Path(e.file).name.removeprefix("lib").partition(".")[0] for e in extensions}
    links = {link for e in extensions for link in e.links if not _GIVEN.fullmatch(link)} - own
    links |= {"openmp" for e in extensions if re.search(r"-fopenmp\b", " ".join(e.flags))}
    is_cuda = re.compile(rf"({'|'.join(cuda)}|npp\w+|cufftw)(_static\w*)?").fullmatch
    return [channel.of_library(link) for link in sorted(links) if not is_cuda(link)]


def wished(extension: Extension, found: Findings, channel: Channel) -> Name | None:
    """The package without which the build skips this extension."""
    if not (wish := found.wishes.get(extension.name)):
        return None
    if wish.kind == "include":
        return channel.of_header(wish.name) or channel.of_library(re.split("[/.]", wish.name)[0])
    name = channel.of_import(wish.name)
    return name._replace(text=f"{name.text} {wish.version}.*") if wish.version else name


def _cuda(root: Path, found: Findings, needs: Needs) -> None:
    programs = (program for own in found.wanted.configured for program in own.programs)
    extensions = [*found.every_extension(), *programs]
    links = {link for extension in extensions for link in extension.links}
    links |= {package.lower() for package in found.wanted.said("unmet")}
    headers = {header for e in extensions for header in native.reach(root, e).outside}
    named, linked = native.cuda_libraries(headers, links), native.cuda_libraries((), links)
    if doubtful := set(_ONLY_IF_CERTAIN).intersection(named).difference(linked):
        certain = {h for e in extensions for h in native.reach(root, e, is_certain=True).outside}
        doubtful -= set(native.cuda_libraries(certain, ()))
    needs.cuda_libraries = [name for name in named if name not in doubtful]
    static = native.cuda_libraries((), (link for link in links if link.endswith("_static")))
    needs.cuda_host = [f"{name}-static" for name in static if name != "cuda-cudart"]
    if any(call.tool == "meson" for call in found.wanted.calls):  # it looks only beside nvcc
        needs.cuda_build = [*map(toolkits.library_package, linked), *needs.cuda_host]
    drivers = (library.links[0] for library in toolkits.libraries() if library.driver)
    needs.driver_files = [f"lib{link}.so.1" for link in drivers if link in links]
    always = {link for e in found.extensions for link in e.links} if found.optional else links
    needs.imports_driver = any(f"lib{link}.so.1" in needs.driver_files for link in always)


def of(root: Path, about: Metadata, found: Findings, channel: Channel, python: str) -> Needs:
    needs, wanted = Needs(), found.wanted
    at_build, odd = parsed(about.build_requires, python)
    at_run, odd_at_run = parsed(about.requires, python)
    odd += odd_at_run + [str(r) for r in at_build + at_run if r.url]
    wheels = {r.name: name for r in at_build + at_run if (name := channel.of_nvidia(r.name))}
    needs.cuda_run = sorted({wheels[r.name].text for r in at_run if r.name in wheels})
    at_build, at_run = ([r for r in own if r.name not in wheels] for own in (at_build, at_run))
    extras = [
        (requirement, channel.spelt(f"{requirement.name}-{extra}"))
        for requirement in at_run
        for extra in sorted(requirement.extras)
        if not _FOR_CUDA.fullmatch(extra)
    ]
    odd += [str(requirement) for requirement, name in extras if name.is_absent]
    needs.todos += [f"the requirement {text} has no conda form" for text in odd]
    _cuda(root, found, needs)

    tools = {call.tool for call in wanted.calls}
    if wanted.error and (root / "CMakeLists.txt").is_file():
        tools.add("cmake")
    # conda's builders ask CMake for Makefiles, and a project may ask for ninja.
    names = [Name(tool, False) for tool in ("ninja", *tools, *["make"] * ("cmake" in tools))]
    names += [Name(name, False) for name in wanted.programs if name in _TOOLS]
    names += [Name("pkg-config", False)] * ("meson" in tools)
    names += [Name("cmake <4", False)] * any(own.needs_old_cmake for own in wanted.configured)
    names += [_bounded(channel.of_pypi(r.name), r) for r in at_build]
    names += map(channel.of_import, wanted.imports)
    packages = (name for name in wanted.said("packages") if not _GIVEN.fullmatch(name))
    names += [channel.of_library(p) for p in packages if p not in wanted.said("unmet")]
    names += [Name("numpy", False) for name in wanted.said("packages") if name.lower() == "numpy"]
    fetched = re.sub("[-_]", "", " ".join(wanted.said("downloads")).lower())
    on_cpu = other_libraries(found.cpu_only, channel)
    for name in dict.fromkeys([*other_libraries(found.extensions, channel), *on_cpu]):
        if found.cpu_only and name not in on_cpu and name not in names and not name.is_absent:
            needs.cuda_host.append(name.text)
        elif not (name.is_absent and re.sub("[-_]", "", name.text) in fetched):
            names.append(name)
    if not wanted.calls:  # CMake and meson name what they need
        headers = (h for e in found.extensions for h in native.reach(root, e, True).outside)
        names += filter(None, map(channel.of_header, headers))
    sources = {Path(source).suffix for e in found.extensions for source in e.sources}
    names += [
        Name(tool, False) for end, tool in ((".pyx", "cython"), (".i", "swig")) if end in sources
    ]

    specs = _specs(names, needs)
    needs.build = [spec for spec in specs if spec.split()[0] in _TOOLS]
    needs.host = [spec for spec in specs if spec.split()[0] not in (*_TOOLS, "pip")]
    run = [_bounded(channel.of_pypi(r.name), r) for r in at_run]
    run += [_bounded(name, requirement) for requirement, name in extras if not name.is_absent]
    if links_torch(root, found):
        run += [
            Name(spec, False) for spec in ["pytorch", *needs.host] if spec.split()[0] == "pytorch"
        ]
        needs.host = [spec for spec in needs.host if spec.split()[0] != "pytorch"]
    needs.run = _specs(run, needs)
    if not channel.names:
        needs.todos.append("check each requirement's name. conda-forge's index could not be read.")
    needs.todos = list(dict.fromkeys(needs.todos))
    return needs


def links_torch(root: Path, found: Findings) -> bool:
    extensions = found.every_extension()
    if any(extension.links_torch for extension in extensions):
        return True
    if found.wanted.error:
        return "torch" in found.wanted.imports
    headers = (h for e in extensions for h in native.reach(root, e).outside)
    has_torch = any(re.match(r"(torch|ATen|c10)/", header) for header in headers)
    certain = (h for e in extensions for h in native.reach(root, e, is_certain=True).outside)
    return has_torch and any(re.match(r"(torch|ATen|c10)/", header) for header in certain)
