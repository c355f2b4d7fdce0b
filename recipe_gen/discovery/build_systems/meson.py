"""Configures a project with the real meson, and reads its introspection files."""

import json
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from recipe_gen.discovery import workspace
from recipe_gen.discovery.build_systems import stand_ins
from recipe_gen.discovery.build_systems.toolchain import BuildSystem, Toolchain, without_forced_arch
from recipe_gen.discovery.results import ConfigureResult, Extension
from recipe_gen.discovery.simulation.protocol import ConfigureCall, Install, Product, Target
from recipe_gen.discovery.static import scan

Json = Mapping[str, Any]  # an object of the introspection files

_MAX_ATTEMPTS = 20
_MISSING_DEPENDENCY = re.compile(
    r'ERROR: Dependency (?:"([\w.+-]+)" not found|lookup for ([\w.+-]+))'
)
_SUBPROJECT = re.compile(r'(?:subproject for the dependency|[Ss]ubproject) "?([\w.+-]+)')
_DOWNLOAD_REFUSED = "downloading is disabled"
_IN_SITE_PACKAGES = re.compile(r"\{py_(?:plat|pure)lib\}/(.*)")
_NEEDS_NO_PACKAGE = re.compile(r"cuda|threads|dep\d")
# It finds the package NAME if there is a file pkg-config.NAME beside it.
_PKG_CONFIG = """#!/bin/sh
for last; do :; done
[ "$1" != --version ] || exec echo 2.0.0
[ -e "$0.$last" ] || exit 1
[ "$1" != --modversion ] || echo 999.0
"""


def _parameters(groups: Sequence[Json]) -> list[str]:
    return [word for group in groups for word in group.get("parameters", ())]


def _product(target: Json, static_libraries: Mapping[str, Json], toolchain: Toolchain) -> Product:
    """`static_libraries` are by file name."""
    parameters = _parameters(target["target_sources"])
    groups = list(target["target_sources"])
    for word in parameters:
        if library := static_libraries.get(Path(word).name):
            groups += library["target_sources"]
    compiles = [group for group in groups if "language" in group]  # the others are links

    sources, cuda_sources = [], []
    for group in compiles:
        files = [toolchain.relative(source) for source in group["sources"]]
        if group["language"] in ("c", "cpp", "cuda", "cython"):
            sources += files
        if group["language"] == "cuda":
            cuda_sources += files
    flags = _parameters(compiles)
    compile_flags = [flag for flag in flags if not flag.startswith("-I")]
    return Product(
        sources=sources,
        cuda_sources=cuda_sources,
        include_dirs=[toolchain.relative(flag[2:]) for flag in flags if flag.startswith("-I/")],
        flags=without_forced_arch(compile_flags + toolchain.link_flags(parameters)),
        is_module=bool(re.search(r"\.(cpython-|abi3)", target["filename"][0])),
    )


def _options(build_options: Sequence[Json]) -> list[str]:
    """The project's own options that could be turned on, as -DNAME=VALUE."""
    options = []
    for option in build_options:
        if option["section"] != "user":
            continue
        if option["type"] == "boolean" and not option["value"]:
            options.append(f"-D{option['name']}=true")
        for choice in option.get("choices", ()):
            if choice != option["value"] and (choice == "enabled" or choice.lower() == "cuda"):
                options.append(f"-D{option['name']}={choice}")
    return options


def _read_introspection(folder: Path, toolchain: Toolchain) -> ConfigureResult:
    def load(name: str) -> Any:
        return json.loads((folder / f"meson-info/intro-{name}.json").read_bytes())

    all_targets = load("targets")
    install_plan = load("install_plan").get("targets", {})
    static_libraries = {
        Path(target["filename"][0]).name: target
        for target in all_targets
        if target["type"] == "static library"
    }
    targets, executables = [], []
    for target in all_targets:
        destination = install_plan.get(target["filename"][0], {}).get("destination")
        if target["type"].startswith("shared") and destination:
            # meson-python hides a library with any other destination in a folder of its own.
            path = _IN_SITE_PACKAGES.fullmatch(destination)
            installs = [Install(path[1], component="")] if path else []
            product = _product(target, static_libraries, toolchain)
            targets.append(Target(target["name"], installs=installs, product=product))
        elif target["type"] == "executable" and target["build_by_default"]:
            product = _product(target, static_libraries, toolchain)
            executables.append(Extension(**vars(product), name=target["name"]))

    dependencies = [dependency["name"] for dependency in load("dependencies")]
    scripts = [Path(file) for file in load("buildsystem_files")]
    return ConfigureResult(
        targets=targets,
        executables=executables,
        packages=[name for name in dependencies if not _NEEDS_NO_PACKAGE.match(name)],
        options=_options(load("buildoptions")),
        scripts=[toolchain.relative(f) for f in scripts if f.is_relative_to(toolchain.root)],
    )


def _combined_toolkit(toolchain: Toolchain) -> Path:
    """The real headers beside the stand-in libraries. dependency('cuda') searches one folder."""
    folder = toolchain.scratch / workspace.STAND_INS / "meson"
    if not folder.exists():
        (folder / "targets").mkdir(parents=True)
        (folder / f"targets/{platform.machine()}-linux").symlink_to("..")
        (folder / "include").symlink_to(Path(toolchain.forced_env["CUDA_HOME"], "include"))
        for name in ("lib", "lib64"):
            (folder / name).symlink_to(stand_ins.toolkit_folder(toolchain.scratch) / "lib")
    return folder


def _write_native_file(toolchain: Toolchain) -> Path:
    """Has meson use the stand-ins for Python and pkg-config, and never fall back on CMake."""
    programs = toolchain.prefix / "bin"
    stand_ins.write_executable(programs / "pkg-config", _PKG_CONFIG)
    lines = ["[binaries]"]
    for name, file in {"python": "python", "pkg-config": "pkg-config", "cmake": "none"}.items():
        lines.append(f"{name} = {str(programs / file)!r}")
    path = toolchain.scratch / "native.ini"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def _pretended_packages(toolchain: Toolchain) -> list[str]:
    markers = (toolchain.prefix / "bin").glob("pkg-config.*")
    return sorted(marker.name.partition(".")[2] for marker in markers)


def _error_lines(log: str, toolchain: Toolchain) -> str:
    errors = " ".join(re.findall(r".*ERROR: .*", log))
    for root in (toolchain.root, toolchain.root.relative_to(toolchain.scratch)):
        errors = errors.replace(f"{root}/", "")
    return errors


def _missing_package(log: str, errors: str) -> str | None:
    subprojects = _SUBPROJECT.findall(log)
    if _DOWNLOAD_REFUSED in errors and subprojects:
        return str(subprojects[-1])
    if match := _MISSING_DEPENDENCY.search(errors):
        return match[1] or match[2]
    return None


def _wrap_downloads(source: Path, log: str, toolchain: Toolchain) -> list[str]:
    downloads = []
    for wrap in source.glob("subprojects/*.wrap"):
        if wrap.stem in log and (url := re.search(r"url\s*=\s*(\S+)", scan.read(wrap))):
            downloads.append(f"{toolchain.relative(wrap)} {url[1]}")
    return downloads


def _configure(call: ConfigureCall, toolchain: Toolchain, has_cuda: bool) -> ConfigureResult:
    """Pretends that each package which meson misses is installed, and tries again."""
    folder = toolchain.scratch / "meson"
    env = toolchain.environment(call.env, has_cuda)
    env["LIBRARY_PATH"] = f"{toolchain.prefix}/lib"
    env["CUDA_PATH"] = str(_combined_toolkit(toolchain)) if has_cuda else "/no/toolkit"
    command = ["meson", "setup", str(folder), call.source, "--wrap-mode=nodownload"]
    command += [f"--native-file={_write_native_file(toolchain)}", *call.options]

    for _ in range(_MAX_ATTEMPTS):
        shutil.rmtree(folder, ignore_errors=True)
        status, log = toolchain.run(command, env)
        pretended = _pretended_packages(toolchain)
        if not status:
            result = _read_introspection(folder, toolchain)
            return replace(result, packages=pretended + result.packages)
        errors = _error_lines(log, toolchain)
        package = _missing_package(log, errors)
        if not package or package == "cuda" or package in pretended:
            break
        (toolchain.prefix / f"bin/pkg-config.{package}").touch()

    downloads = []
    if _DOWNLOAD_REFUSED in errors:
        downloads = _wrap_downloads(Path(call.source), log, toolchain)
    error = f"meson failed: {errors[-200:]}"
    return ConfigureResult(packages=pretended, downloads=downloads, error=error)


BUILD_SYSTEM = BuildSystem(
    name="meson",
    configure=_configure,
    generators=("ninja",),
    backend="mesonpy",
    backend_table="meson-python",
    build_requirements=("meson", "pkg-config"),
    gpu_query=re.compile(r"(?i)run_command|\.run\s*\(|custom_target|[='\"]native|nvcc_arch_"),
    finds_libraries_beside_nvcc=True,
)
