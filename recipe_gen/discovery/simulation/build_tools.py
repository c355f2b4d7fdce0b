"""CMake, meson, make and ninja, as a build meets them.

A configure that the world has no answer to ends the run. trials.py then asks the real tool, and
starts again with the targets that it gave.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import products, record, seen, world

_WITH_A_VALUE = re.compile(r"-[SBGDUCATHj]|--(build|install|prefix|component|config|parallel)")
_trees: dict[str, dict[str, Any]] = {}  # each build folder's answer, and its install prefix


def _parsed(words: list[str]) -> tuple[list[str], list[str]]:
    """Options, each as one word, and the rest."""
    options: list[str] = []
    rest: list[str] = []
    words = words[:]
    while words:
        word = words.pop(0)
        if _WITH_A_VALUE.fullmatch(word) and words and not words[0].startswith("-"):
            word += "=" * word.startswith("--") + words.pop(0)
        (options if word.startswith("-") else rest).append(word)
    return options, rest


def _last(options: list[str], start: str) -> str:
    values = (re.match(rf"{start}(.*)", option, re.DOTALL) for option in reversed(options))
    return next((value[1].strip() for value in values if value), "")


def configure(
    tool: str, source: str, folder: str, options: list[str], env: Mapping[str, str]
) -> None:
    source, folder = os.path.abspath(source), os.path.abspath(folder)
    own_env = {name: value for name, value in env.items() if name not in ("PATH", "HOME")}
    defines = [option for option in options if option.startswith("-D")]
    record("calls", {"tool": tool, "source": source, "options": defines, "env": own_env})
    if source not in world["answers"]:
        seen["is_waiting"] = True
        products.Finished.action()
    os.makedirs(folder, exist_ok=True)
    prefix = _last(options, r"-DCMAKE_INSTALL_PREFIX(?::\w+)?=") or f"{world['build']}/prefix"
    _trees[folder] = {"targets": world["answers"][source], "prefix": os.path.abspath(prefix)}


def install(folder: str, prefix: str = "", component: str = "") -> None:
    tree = _trees.get(os.path.abspath(folder), {"targets": []})
    for target in tree["targets"]:
        for path, own_component in target["installs"]:
            if component in ("", own_component):
                products.write(Path(prefix or tree["prefix"], path), target["product"])


def build(folder: str, names: list[str]) -> None:
    targets = _trees[os.path.abspath(folder)]["targets"]
    is_all = not names or any(name == "all" or name.startswith("install") for name in names)
    wanted = {*names, *(need for t in targets if t["name"] in names for need in t["needs"])}
    for target in (target for target in targets if is_all or target["name"] in wanted):
        if target["file"]:
            products.write(Path(folder, target["file"]), target["product"])
    if any(name.startswith("install") for name in names):
        install(folder)


def _cmake(words: list[str], env: Mapping[str, str]) -> str:
    if words[:1] in (["--version"], ["-E"]):
        return "cmake version 4.0.0\n"
    options, rest = _parsed(words[: words.index("--")] if "--" in words else words)
    if folder := _last(options, "--build="):
        build(folder, [*rest, *filter(None, [_last(options, "--target=")])])
    elif folder := _last(options, "--install="):
        install(folder, _last(options, "--prefix="), _last(options, "--component="))
    else:
        source = _last(options, "-[SH]") or [".", *rest][-1]
        configure("cmake", source, _last(options, "-B") or ".", options, env)
    return ""


def _make(words: list[str], env: Mapping[str, str]) -> str:
    if "--version" in words:
        return "4.4\n"
    options, rest = _parsed(words)
    folder = _last(options, "-C") or "."
    if os.path.abspath(folder) in _trees:
        build(folder, [word for word in rest if "=" not in word and not word.isdigit()])
    elif rest != ["clean"]:
        record("programs", "make")
    return ""


TOOLS = {"cmake": _cmake, "cmake3": _cmake, "make": _make, "ninja": _make}
