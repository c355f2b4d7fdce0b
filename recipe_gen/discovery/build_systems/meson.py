"""Configures a project with the real meson, and reads its introspection."""

import json
import platform
import re
import shutil
from pathlib import Path
from typing import Any

from recipe_gen.discovery.build_systems.toolchain import Toolchain, without_our_arch
from recipe_gen.discovery.findings import STAND_INS, Call, Configured, Extension, Settings
from recipe_gen.discovery.static import scan

_MAX_ROUNDS = 20
_LACKING = re.compile(r'ERROR: Dependency (?:"([\w.+-]+)" not found|lookup for ([\w.+-]+))')
_SUBPROJECT = re.compile(r'(?:subproject for the dependency|[Ss]ubproject) "?([\w.+-]+)')
_SITE = re.compile(r"\{py_(?:plat|pure)lib\}/(.*)")
# It answers for the packages that are pretended to be there, and needs no real one.
_PKG_CONFIG = """#!/bin/sh
for last; do :; done
[ "$1" != --version ] || exec echo 2.0.0
[ -e "$0.$last" ] || exit 1
[ "$1" != --modversion ] || echo 999.0
"""


def _product(
    target: dict[str, Any], by_file: dict[str, Any], toolchain: Toolchain
) -> dict[str, Any]:
    def words(own: dict[str, Any]) -> list[str]:
        return [word for group in own["target_sources"] for word in group.get("parameters", ())]

    parts = [
        target,
        *(by_file[name] for word in words(target) if (name := Path(word).name) in by_file),
    ]
    groups = [group for part in parts for group in part["target_sources"] if "language" in group]
    flags = [word for group in groups for word in group["parameters"]]

    def sources(*languages: str) -> list[str]:
        own = (group for group in groups if group["language"] in languages)
        return [toolchain.relative(source) for group in own for source in group["sources"]]

    return {
        "sources": sources("c", "cpp", "cuda", "cython"),
        "cuda_sources": sources("cuda"),
        "include_dirs": [toolchain.relative(flag[2:]) for flag in flags if flag.startswith("-I/")],
        "flags": without_our_arch(
            [f for f in flags if f[:2] != "-I"] + toolchain.link_flags(words(target))
        ),
        "is_module": bool(re.search(r"\.(cpython-|abi3)", target["filename"][0])),
    }


def _read(found: Configured, folder: Path, toolchain: Toolchain) -> None:
    targets, plan, options, files, needs = (
        json.loads((folder / f"meson-info/intro-{name}.json").read_bytes())
        for name in ("targets", "install_plan", "buildoptions", "buildsystem_files", "dependencies")
    )
    by_file = {Path(t["filename"][0]).name: t for t in targets if t["type"] == "static library"}
    for target in (target for target in targets if target["type"].startswith("shared")):
        if place := plan.get("targets", {}).get(target["filename"][0], {}).get("destination"):
            within = _SITE.fullmatch(place)  # meson-python keeps other libraries in a hidden folder
            installs = [(within[1], "")] if within else []
            product = _product(target, by_file, toolchain)
            found.targets.append({"name": target["name"], "installs": installs, "product": product})
    programs = (t for t in targets if t["type"] == "executable" and t["build_by_default"])
    found.programs = [Extension(t["name"], **_product(t, by_file, toolchain)) for t in programs]
    found.packages += [n["name"] for n in needs if not re.match("cuda|threads|dep\\d", n["name"])]
    for option in (option for option in options if option["section"] == "user"):
        choices = [c for c in option.get("choices", ()) if c == "enabled" or c.lower() == "cuda"]
        values = ["true"] if option["type"] == "boolean" and not option["value"] else choices
        found.options += [f"-D{option['name']}={v}" for v in values if v != option["value"]]
    found.scripts = [toolchain.relative(f) for f in files if Path(f).is_relative_to(toolchain.root)]


def _toolkit(toolchain: Toolchain) -> str:
    """The real headers beside every library: dependency('cuda') looks in no other folder."""
    folder = toolchain.scratch / STAND_INS / "meson"
    if not folder.exists():
        (folder / "targets").mkdir(parents=True)
        (folder / f"targets/{platform.machine()}-linux").symlink_to("..")
        (folder / "include").symlink_to(Path(toolchain.forced["CUDA_HOME"], "include"))
        for name in ("lib", "lib64"):
            (folder / name).symlink_to(folder.with_name("cuda") / "lib")
    return str(folder)


def configure(call: Call, toolchain: Toolchain, has_cuda: bool, more: Settings) -> Configured:
    toolchain.require("meson")
    folder, programs = toolchain.scratch / "meson", toolchain.prefix / "bin"
    (pkg_config := programs / "pkg-config").write_text(_PKG_CONFIG)
    pkg_config.chmod(0o755)
    machine = toolchain.scratch / "native.ini"
    binaries = {"python": "python", "pkg-config": "pkg-config", "cmake": "none"}
    machine.write_text(
        "[binaries]\n" + "".join(f"{k} = {str(programs / v)!r}\n" for k, v in binaries.items())
    )
    env = toolchain.environment(call.env | more, has_cuda)
    env["LIBRARY_PATH"] = f"{toolchain.prefix}/lib"
    env["CUDA_PATH"] = _toolkit(toolchain) if has_cuda else "/no/toolkit"
    command = ["meson", "setup", str(folder), call.source, f"--native-file={machine}"]
    found = Configured()
    for _ in range(_MAX_ROUNDS):
        shutil.rmtree(folder, ignore_errors=True)
        status, log = toolchain.run([*command, "--wrap-mode=nodownload", *call.options], env)
        errors = " ".join(re.findall(r".*ERROR: .*", log))
        for root in (toolchain.root, toolchain.root.relative_to(toolchain.scratch)):
            errors = errors.replace(f"{root}/", "")
        wrap = _SUBPROJECT.findall(log)
        name = "".join([*_LACKING.findall(errors), ()][0])
        if "downloading is disabled" in errors and wrap:
            name = wrap[-1]
        if not status or not name or name == "cuda" or Path(f"{pkg_config}.{name}").exists():
            break
        Path(f"{pkg_config}.{name}").touch()
    found.packages = sorted(path.name.partition(".")[2] for path in programs.glob("pkg-config.*"))
    if "downloading is disabled" in errors:
        wraps = (path for path in Path(call.source).glob("subprojects/*.wrap") if path.stem in log)
        urls = ((path, re.search(r"url\s*=\s*(\S+)", scan.read(path))) for path in wraps)
        found.downloads = [f"{toolchain.relative(path)} {url[1]}" for path, url in urls if url]
    if status:
        found.error = f"meson failed: {errors[-200:]}"
    else:
        _read(found, folder, toolchain)
    return found
