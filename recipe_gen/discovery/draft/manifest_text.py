"""Writes what was found as a commented manifest. What could not be inferred is marked TODO."""

import os
import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from recipe_gen.discovery.build_systems.trials import FORCED_OPTIONS
from recipe_gen.discovery.draft import module_tables
from recipe_gen.discovery.draft.toml_text import comment, only, pair
from recipe_gen.discovery.findings import Extension, Findings, Settings, joined
from recipe_gen.discovery.infer import arch_lists, needs
from recipe_gen.discovery.infer.names import Channel
from recipe_gen.discovery.static import native, scan
from recipe_gen.discovery.static.metadata import Metadata
from recipe_gen.model import manifest
from recipe_gen.model.toolkits import TorchBuild, release
from recipe_gen.sources.fetch import Fetched

UNKNOWN_VERSION = "0"
_PYTHONS = ("3.13", "3.12", "3.11", "3.10", "3.14", "3.9")
_IN_BUILD = ("CMAKE_ARGS", "setup-args", FORCED_OPTIONS)  # settings that [build] gives
Probe = tuple[str, int, str, str]


class Project(NamedTuple):
    fetched: Fetched
    about: Metadata
    found: Findings
    torch: TorchBuild
    doubts: list[str]  # each becomes a TODO


def python_for(about: Metadata, torch: TorchBuild) -> str:
    try:
        allowed = SpecifierSet(about.pythons)
    except InvalidSpecifier:
        return torch.python
    return next((v for v in (torch.python, *_PYTHONS) if allowed.contains(f"{v}.9")), torch.python)


def _or_todo(key: str, value: str | None, placeholder: str) -> str:
    return pair(key, value or placeholder, "" if value else "TODO: could not be inferred")


def _package(project: Project, name: str) -> Iterator[str]:
    about, within = project.about, project.fetched.keys.get("subdirectory", "")
    version = about.version or project.fetched.version
    files = [os.path.normpath(os.path.join(within, file)) for file in about.license_files]
    yield "\n[package]"
    yield pair("name", name, "" if about.name else "TODO: could not be inferred")
    yield _or_todo("version", version and version.replace("-", "_"), UNKNOWN_VERSION)
    yield _or_todo("summary", about.summary, name)
    homepage = about.homepage or re.sub(
        r"^(?!http).*|\.git$", "", project.fetched.keys.get("git", "")
    )
    yield pair("homepage", homepage) if homepage else '# TODO: homepage = "..."'
    yield _or_todo("license", about.license, "LicenseRef-Unknown")
    yield pair("license-files", files, "" if files else "TODO: none was found")
    yield pair("maintainers", [f"conda-forge/{name}"], "TODO: your GitHub name")


def _source(fetched: Fetched, folder: Path) -> Iterator[str]:
    yield "\n[source]"
    yield from (comment(f"Note: {notice}") for notice in fetched.notices)
    if fetched.path:
        yield pair("path", os.path.relpath(fetched.path.resolve(), folder.resolve()))
    yield from (pair(key, value) for key, value in fetched.keys.items())


def _requirements(wanted: needs.Needs, found: Findings, links_torch: bool) -> Iterator[str]:
    yield "\n[requirements]"
    yield from (comment(f"TODO: {text}") for text in wanted.todos)
    if wishes := found.wanted.said("wishes"):
        yield comment(f"CMake also looks for these, and does without: {', '.join(wishes)}")
    yield pair("build", [*wanted.build, *only("cuda", wanted.cuda_build)])
    yield pair("host", [*wanted.host, *only("cuda", wanted.cuda_host)])
    yield pair("run", [*wanted.run, *only("cuda", wanted.cuda_run)])
    yield pair("links-torch", links_torch)
    yield pair("cuda-libraries", wanted.cuda_libraries)


def _forced(options: str) -> list[str]:
    """Steps that give CMake options past a script that takes none."""
    pairs = (option[2:].split("=") for option in options.split())
    lines = [f'set({name} {value} CACHE STRING "" FORCE)' for name, value in pairs]
    steps = [f"echo {shlex.quote(line)} >> options.cmake" for line in lines]
    return [*steps, f'export {FORCED_OPTIONS}="${{PWD}}/options.cmake"'] if steps else []


def _build(found: Findings, wanted: needs.Needs, looks_for_nvcc: bool) -> Iterator[str]:
    def entries(key: str, spelt: Callable[[str], list[str]]) -> list[object]:
        return [
            *spelt(found.shared.get(key, "")),
            *only("cuda", spelt(found.switches.get(key, ""))),
        ]

    hides_cuda = found.cpu_only and looks_for_nvcc and "CMAKE_ARGS" in found.wanted.variables
    hiding = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("CUDA", "CUDAToolkit")]
    keys = {
        "cmake-args": entries("CMAKE_ARGS", str.split) + only("cpu", hiding if hides_cuda else []),
        "config-settings": entries(
            "setup-args", lambda text: [f"setup-args={o}" for o in text.split()]
        ),
        "before": entries(FORCED_OPTIONS, _forced),
        "missing-libraries": only("cuda", wanted.driver_files),
    }
    if any(keys.values()):
        yield "\n[build]"
        yield from (pair(key, value) for key, value in keys.items() if value)


def _matrix(project: Project, python: str, links_torch: bool) -> Iterator[str]:
    found, cudas = project.found, project.torch.cudas
    yield "\n[matrix]"
    yield pair("cuda", [*(["none"] if found.cpu_only else []), *cudas])
    yield pair("python", [python])
    if links_torch:
        yield pair("torch", project.torch.version)
    yield "\n[floors]"
    if found.cuda_floor:
        yield pair("cuda", found.cuda_floor, "setup.py builds no kernel with an older one")
    if floor := arch_lists.floor(found):
        yield pair("arch", str(floor), "the oldest in the project's own flags")
    if (oldest := project.about.python_floor) and release(oldest) <= release(python):
        yield pair("python", oldest)


def _variables(settings: Settings) -> list[str]:
    return [pair(name, value) for name, value in settings.items() if name not in _IN_BUILD]


def _switches(project: Project, channel: Channel, wanted: needs.Needs) -> Iterator[str]:
    found = project.found
    if found.lost_defines or found.arch_lists:
        yield "\n[switches]"
    if found.arch_lists:
        yield "# The project's own variables for archs, each with a sample."
        yield pair("arch-lists", found.arch_lists)
    if found.lost_defines:
        yield "# setup.py drops these for every arch as soon as one old arch is listed."
        yield pair("nvcc-flags", found.lost_defines)
        yield pair("cxx-flags", found.lost_defines)
    shared = _variables({k: v for k, v in found.shared.items() if k not in found.folders})
    for name in found.folders:
        todo = "TODO: add to host what it would download, and point this at it"
        shared.append(pair(name, {"expand": "${PREFIX}" + "/include" * ("INC" in name)}, todo))
    asks_git = any(re.match("setuptools.scm", spec) for spec in wanted.host)
    if asks_git and not (project.fetched.root / "PKG-INFO").exists():
        shared.append(pair("SETUPTOOLS_SCM_PRETEND_VERSION", {"expand": "${PKG_VERSION:-0}"}))
    yield from ["\n[switches.all]", *shared] if shared else ()
    yield "\n[switches.cuda]"
    both = joined(found.shared, found.switches)
    if own := _variables({name: both[name] for name in found.switches}):
        yield "# Without these, a machine with no GPU would not compile what one with a GPU does."
        yield from own
    if found.optional:
        yield from _opt_in_switches(found, channel, wanted)


def _opt_in_switches(found: Findings, channel: Channel, wanted: needs.Needs) -> Iterator[str]:
    def advice(added: list[Extension]) -> str:
        wishes = [needs.wished(extension, found, channel) for extension in added]
        kept = [e for e, w in zip(added, wishes, strict=True) if not (w and w.is_absent)]
        names = [*needs.other_libraries(kept, channel), *(w for w in wishes if w)]
        more = dict.fromkeys(n.text for n in names if n.text not in wanted.host and not n.is_absent)
        lacking = dict.fromkeys(n.text for n in names if n.is_absent)
        parts = {"add to host": more, "conda-forge lacks": lacking}
        return "; ".join(f"{title}: {', '.join(own)}" for title, own in parts.items() if own)

    yield "# TODO: turn on the extensions to build. The tests then require them."
    if master := found.master_switch:
        every = [extension for added in found.optional.values() for extension in added]
        yield "# This turns on each one whose own switch is not set."
        yield "# " + pair(master, "1", advice(every))
    for name, added in sorted(found.optional.items()):
        if name != master:
            yield "# " + pair(name, "1", advice(added))
    if idle := ", ".join(found.idle_switches):
        yield comment(
            f"Note: these built nothing here, so the tests know no module of theirs: {idle}"
        )


def _forcing(root: Path, found: Findings, kinds: set[str], scripts: list[str]) -> Iterator[str]:
    extensions, guessed = found.every_extension(), found.wanted.error
    of_all_variants = [*extensions, *found.cpu_only]
    flags = " ".join(flag for extension in of_all_variants for flag in extension.flags)
    files = (root / name for name in [*scripts, "setup.cfg"])
    texts = "\n".join(scan.read(path) for path in files if path.is_file())
    reasons: dict[str, dict[str, object]] = {
        "compilers": {
            "it compiles for this processor": re.search(r"-m(arch|cpu|tune)=native", flags)
            or "asks about the processor" in kinds,
            "it fixes a C++ standard that torch may outgrow": re.search(r"-std=(c|gnu)\+\+1", flags)
            and any(extension.links_torch for extension in extensions),
            "it chooses its own archs": any(map(arch_lists.is_own, extensions))
            or re.search(r"(?<!-m)arch(?!=compute_)", flags),
            "it may not read TORCH_CUDA_ARCH_LIST": guessed
            or not all(extension.links_torch for extension in extensions),
            "it reads CUDA_HOME": "CUDA_HOME" in found.wanted.variables,
            "CUDA 13 needs a flag to launch a kernel template from another file": any(
                native.launches_across_files(root, extension) for extension in extensions
            ),
            "the flags above must reach every compiler": found.lost_defines,
        },
        "gpu-probes": {
            "no switch stands in for a GPU": found.needs_gpu_answer
            or (guessed and "asks about the GPU" in kinds),
            "its configure had them answered": found.wanted.configured and not guessed,
            "the CPU variant must not find an nvcc": found.cpu_only and "looks for nvcc" in kinds,
        },
        "parallel": {
            "it builds extensions in parallel": re.search(
                r"\.parallel\s*=|^parallel\s*=|[\"']parallel[\"']\s*:", texts, re.MULTILINE
            )
        },
    }
    needed = [(part, why) for part in reasons for why, holds in reasons[part].items() if holds]
    yield "\n[forcing]"
    yield from (f"# {part}: {why}" for part, why in needed)
    yield pair("parts", list(dict(needed)))


def _imports(project: Project, wanted: needs.Needs) -> str:
    found = project.found
    packages = {package.partition(".")[0] for package in found.wanted.setup.get("packages", [])}
    own = re.sub(r"\W", "_", (project.about.name or "").lower())
    names = sorted(packages & {own, *(e.name.partition(".")[0] for e in found.every_extension())})
    if wanted.imports_driver:
        return pair("imports", only("cpu", names), "a CUDA build needs the driver to be imported")
    return pair("imports", names)


def _head(project: Project, probes: list[Probe]) -> Iterator[str]:
    yield "# Drafted by `recipe-gen init`. Settle each TODO, then run `recipe-gen render`."
    yield from (comment(f"TODO: {doubt}") for doubt in project.doubts)
    if probes:
        yield "#\n# Where the build looks at the machine or the network:"
        yield from (comment(f"  {file}:{line} {kind}: {what}") for file, line, kind, what in probes)


def text(project: Project, channel: Channel, scripts: list[str], folder: Path) -> str:
    root, about, found = project.fetched.root, project.about, project.found
    name = re.sub(r"[^\w.-]+", "-", about.name or "unknown", flags=re.ASCII).strip("-._")
    # The mapping may give one variant of a feedstock, like NAME-cpu.
    name = re.sub(rf"(?i)^({re.escape(name)})-[cg]pu$", r"\1", channel.of_pypi(name).text)
    python, links_torch = python_for(about, project.torch), needs.links_torch(root, found)
    wanted = needs.of(root, about, found, channel, python)
    probes = list(scan.probes(root, scripts))
    kinds = {kind for _, _, kind, _ in probes}
    lines = [
        *_head(project, probes),
        pair("manifest-version", manifest.VERSION),
        *_package(project, name),
        *_source(project.fetched, folder),
        *_requirements(wanted, found, links_torch),
        *_build(found, wanted, "looks for nvcc" in kinds),
        *_matrix(project, python, links_torch),
        *_switches(project, channel, wanted),
        *_forcing(root, found, kinds, scripts),
        "\n[test]",
        _imports(project, wanted),
        *module_tables.lines(root, found, channel),
    ]
    return "\n".join(lines) + "\n"
