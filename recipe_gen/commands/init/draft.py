"""Writes what was found as a commented manifest. What could not be inferred is marked TODO."""

import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomlkit

from recipe_gen.carried.archs import Arch
from recipe_gen.commands.init import metadata, native, scan, trials
from recipe_gen.commands.init.experiments import Findings, own_archs
from recipe_gen.commands.init.fetch import Fetched
from recipe_gen.commands.init.metadata import Metadata
from recipe_gen.commands.init.trials import Extension
from recipe_gen.model import manifest, toolkits

UNKNOWN_VERSION = "0"
_WIDTH = 100
_CODE = re.compile(r"\d{2,3}[af]?")  # unlike the "1." of a setup.py that misread 10.0
_BUILD_TOOLS = ("cmake", "ninja")


def _comment(text: str) -> str:
    return "# " + "".join(c if c.isprintable() else " " for c in text)


def _pair(key: str, value: Any, note: str = "") -> str:
    item = tomlkit.item(value)
    if isinstance(item, tomlkit.items.Array):
        item.multiline(len(key) + len(item.as_string()) + 3 > _WIDTH)
    line = f"{tomlkit.key(key).as_string()} = {item.as_string()}"
    return f"{line}  {_comment(note)}" if note else line


def _or_todo(key: str, value: str | None, placeholder: str) -> str:
    return _pair(key, value or placeholder, "" if value else "TODO: could not be inferred")


def _package(about: Metadata, name: str) -> Iterator[str]:
    yield "\n[package]"
    yield _pair("name", name, "" if about.name else "TODO: could not be inferred")
    yield _or_todo("version", about.version and about.version.replace("-", "_"), UNKNOWN_VERSION)
    yield _or_todo("summary", about.summary, name)
    yield _pair("homepage", about.homepage) if about.homepage else '# TODO: homepage = "..."'
    yield _or_todo("license", about.license, "LicenseRef-Unknown")
    yield _pair(
        "license-files", about.license_files, "" if about.license_files else "TODO: none was found"
    )
    yield _pair("maintainers", [f"conda-forge/{name}"], "TODO: your GitHub name")


def _source(fetched: Fetched, folder: Path) -> Iterator[str]:
    yield "\n[source]"
    if fetched.path:
        yield _pair("path", os.path.relpath(fetched.path.resolve(), folder.resolve()))
    if fetched.url:
        yield _pair("url", fetched.url)
    if fetched.sha256:
        yield _pair("sha256", fetched.sha256)


def _requirements(
    root: Path, about: Metadata, found: Findings, links_torch: bool, headers: set[str]
) -> Iterator[str]:
    flags = [flag for extension in found.every_extension() for flag in extension.flags]
    host, odd = metadata.conda_specs([*about.build_requires, *found.wanted.imports])
    run, odd_at_run = metadata.conda_specs([*about.requires, *(["torch"] if links_torch else [])])
    # Many setuptools projects also ship a CMakeLists.txt, for use from C++.
    uses_cmake = found.wanted.error and (root / "CMakeLists.txt").is_file()
    tools = list(_BUILD_TOOLS) if uses_cmake else ["ninja"]
    provided = (*_BUILD_TOOLS, "pip", *(["pytorch"] if links_torch else []))
    host = [spec for spec in host if spec.split()[0] not in provided]
    yield "\n[requirements]"
    yield "# PyPI's names, changed where conda-forge's are known to differ. No channel was asked."
    yield from (_comment(f"TODO: {text} has no conda form") for text in odd + odd_at_run)
    yield _pair("build", tools)
    yield _pair("host", host + (["libgomp"] if "-fopenmp" in flags else []))
    yield _pair("run", run)
    yield _pair("links-torch", links_torch)
    yield _pair("cuda-libraries", native.cuda_libraries(headers, flags))


def _arch_floor(found: Findings) -> str | None:
    """The oldest arch in the project's own flags, if each extension with kernels has some."""
    with_kernels = [e for e in found.every_extension() if any(s.endswith(".cu") for s in e.sources)]
    lists = [
        {Arch.named(c).plain for c in own_archs(e) if _CODE.fullmatch(c)} for e in with_kernels
    ]
    probed = {Arch(*trials.GPU)} if found.wanted.asked_arch else set()
    if not lists or not all(archs and archs != probed for archs in lists):
        return None
    floor = min(map(min, lists))
    return str(floor) if floor > Arch(6, 0) else None


def _matrix(about: Metadata, found: Findings, links_torch: bool) -> Iterator[str]:
    yield "\n[matrix]"
    yield _pair("cuda", [*(["none"] if found.cpu_only else []), *toolkits.DEFAULT_CUDAS])
    yield _pair("python", [toolkits.DRAFT_PYTHON])
    yield _pair("one-job", True, "in a feedstock, all Pythons share a job and its device passes")
    if links_torch:
        yield _pair("torch", trials.TORCH)
    yield "\n[floors]"
    if found.cuda_floor:
        yield _pair("cuda", found.cuda_floor, "setup.py builds no kernel with an older one")
    if floor := _arch_floor(found):
        yield _pair("arch", floor, "the oldest in the project's own flags")
    if about.python_floor:
        yield _pair("python", about.python_floor)


def _switches(found: Findings) -> Iterator[str]:
    if found.lost_defines:
        yield "\n[switches]"
        yield "# setup.py drops these for every arch as soon as one old arch is listed."
        yield _pair("nvcc-flags", found.lost_defines)
        yield _pair("cxx-flags", found.lost_defines)
    yield "\n[switches.cuda]"
    if found.switches:
        yield "# Without these, a machine with no GPU would not compile what one with a GPU does."
    yield from (_pair(name, value) for name, value in found.switches.items())
    if found.optional:
        yield "# TODO: turn on the extensions to build. The tests then require them."
        yield from (f"# {_pair(name, '1')}" for name in sorted(found.optional))
    if found.arch_lists:
        yield "\n[switches.arch-lists]"
        yield "# The project's own variables for archs, each with a sample."
        yield from (_pair(name, sample) for name, sample in found.arch_lists.items())


def _forcing(root: Path, found: Findings, kinds: set[str], scripts: list[str]) -> Iterator[str]:
    extensions, guessed = found.every_extension(), found.wanted.error
    flags = " ".join(flag for extension in extensions for flag in extension.flags)
    files = (root / name for name in [*scripts, "setup.cfg"])
    texts = "\n".join(scan.read(path) for path in files if path.is_file())
    reasons: dict[str, dict[str, object]] = {
        "compilers": {
            "it compiles for this processor": re.search(r"-m(arch|cpu|tune)=native", flags),
            "it fixes an old C++ standard": re.search(r"-std=(c|gnu)\+\+1[14]", flags),
            "it chooses its own archs": any(map(own_archs, extensions))
            or re.search(r"(?<!-m)arch(?!=compute_)", flags),
            "it may not read TORCH_CUDA_ARCH_LIST": guessed
            or not all(extension.links_torch for extension in extensions),
            "it reads CUDA_HOME": "CUDA_HOME" in found.wanted.variables,
            "the flags above must reach every compiler": found.lost_defines,
        },
        "gpu-probes": {
            "no switch stands in for a GPU": found.needs_gpu_answer
            or (guessed and "asks about the GPU" in kinds),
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
    yield "# fast: the same kernels at a lower cost"
    yield _pair("parts", [*dict(needed), "fast"])


def _module(root: Path, extension: Extension, variants: str, when: str | None) -> Iterator[str]:
    sources = extension.sources
    yield "\n[[modules]]"
    listed = " ".join(sources[:12]) + (f" and {len(sources) - 12} more" if sources[12:] else "")
    lines = textwrap.wrap(listed, _WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    yield from map(_comment, lines or ["TODO: its sources are unknown"])
    yield _pair("name", extension.name.replace("/", "."))
    if when:
        yield _pair("when", when)
    if variants != "all":
        yield _pair("variants", variants)
    if sources and not any(source.endswith(".cu") for source in sources) and variants != "cpu":
        yield _pair("device-code", False)
    if any(code[-1] in "af" for code in own_archs(extension)):
        yield _pair("mixed-archs", True, "its own flags name targets like 90a")
    if sources and not native.is_importable(root, extension):
        yield _pair("load", "load_library")
    names = native.functions(root, extension)
    yield _pair("functions", names, "" if names else "TODO: none were found in its sources")


def _modules(root: Path, found: Findings) -> Iterator[str]:
    on_cpu = {extension.name: extension for extension in found.cpu_only}
    for extension in found.extensions:
        twin = on_cpu.pop(extension.name, None)
        if twin and native.functions(root, twin) != native.functions(root, extension):
            on_cpu[twin.name], twin = twin, None
        yield from _module(root, extension, "all" if twin else "cuda", None)
    for extension in on_cpu.values():
        yield from _module(root, extension, "cpu", None)
    for switch, extensions in sorted(found.optional.items()):
        for extension in extensions:
            yield from _module(root, extension, "cuda", switch)


def text(
    fetched: Fetched, found: Findings, about: Metadata, scripts: list[str], folder: Path
) -> str:
    root, extensions = fetched.root, found.every_extension()
    name = re.sub(r"[^a-z0-9.]+", "-", (about.name or "unknown").lower()).strip("-.")
    headers = {header for e in extensions for _, header in native.outside_includes(root, e)}
    links_torch = any(e.links_torch for e in extensions) or any(
        re.match(r"(torch|ATen|c10)/", h) for h in headers
    )
    links_torch |= bool(found.wanted.error) and "torch" in found.wanted.imports
    probes = list(scan.probes(root, scripts))
    kinds = {kind for _, _, kind, _ in probes}
    packages = {package.partition(".")[0] for package in found.wanted.setup.get("packages", [])}
    likely = {name.replace("-", "_"), *(e.name.partition(".")[0] for e in extensions)}

    lines = ["# Drafted by `recipe-gen init`. Settle each TODO, then run `recipe-gen render`."]
    if found.wanted.error:
        lines.append(
            _comment(
                f"TODO: check [[modules]] and [switches], which are guesses. {found.wanted.error}"
            )
        )
    if "downloads" in kinds and not scan.download_switches(root / "setup.py"):
        lines.append("# TODO: the build downloads something, and no switch was found to stop that.")
    if probes:
        lines.append("#\n# Where the build looks at the machine or the network:")
        lines += [
            _comment(f"  {file}:{line} {kind}: {evidence}") for file, line, kind, evidence in probes
        ]
    lines += [
        _pair("manifest-version", manifest.VERSION),
        *_package(about, name),
        *_source(fetched, folder),
        *_requirements(root, about, found, links_torch, headers),
        *_matrix(about, found, links_torch),
        *_switches(found),
        *_forcing(root, found, kinds, scripts),
        "\n[test]",
        _pair("imports", sorted(packages & likely)),
        *_modules(root, found),
    ]
    return "\n".join(lines) + "\n"
