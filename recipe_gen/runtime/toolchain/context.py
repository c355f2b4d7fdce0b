"""What the parts of the forced toolchain share: their folder, settings and summary.

Each part is a module. Its `prepare(folder, settings, env)` changes the command's environment. Its
`HOOKS`, if any, patch Python modules as the command imports them, and its `running` is entered for
as long as the command runs.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shlex
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..archs import Arch, ArchList

ON_WINDOWS = sys.platform == "win32"
PACKAGE = "recipe_gen_runtime"  # the name of this code's copy in the toolchain's folder
PART_MODULES = {
    "compilers": ".compilers",
    "gpu_probes": ".gpu_probes",
    "parallel": ".parallel",
    "fast": "..fast.part",
}
FOLDER_VARIABLE = "RECIPE_GEN_FORCING"  # the toolchain's folder, which holds settings.json
LOG_VARIABLE = "RECIPE_GEN_LOG"  # a file for the summary; nothing is ever decided from it
KEEP_VARIABLE = "RECIPE_GEN_KEEP"  # a folder for a copy of each library that is linked
BUILD_VARIABLE = "RECIPE_GEN_BUILD"  # a folder that the jobs of one fast build share
NESTED_VARIABLE = "RECIPE_GEN_IN_COMPILER"
# In the .comment of a file whose own flags rule out asked archs, before the targets they allow.
OWN_ARCHS = "recipe-gen: own archs:"


def folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


def build_folder() -> Path:
    return Path(os.environ[BUILD_VARIABLE])


def is_fast() -> bool:
    return os.path.isdir(os.environ.get(BUILD_VARIABLE, ""))


def settings() -> dict[str, Any]:
    return dict(json.loads((folder() / "settings.json").read_text(encoding="utf-8")))


def asked_archs(target: Mapping[str, Any]) -> ArchList:
    return ArchList(*(tuple(map(Arch.named, target[key])) for key in ("archs", "ptx")))


def capability() -> tuple[int, int]:
    """The answer to a question about the GPU.

    The newest arch, so that no feature is left out: what an older one lacks then fails loudly.
    """
    arch = Arch.named(settings()["archs"][-1])
    return arch.major, arch.minor


def linkage_flags(cuda: str) -> list[str]:
    """From CUDA 13 on, a __global__ template can otherwise be launched only where it is defined."""
    return ["-static-global-template-stub=false"] if int(cuda.partition(".")[0]) >= 13 else []


def note(*changes: str) -> None:
    """Adds lines to the summary. One short append is atomic, so parallel compilers may share it."""
    if os.path.exists(log := os.environ.get(LOG_VARIABLE, "")):
        with open(log, "a", encoding="utf-8", errors="replace") as file:
            file.write("".join(f"{change}\n" for change in changes))


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def write(path: Path, text: str | bytes, mode: int = 0o644) -> None:
    """Leaves a file alone that is right already: builds and caches go by its date."""
    if path.is_file() and path.read_bytes() == os.fsencode(text):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")  # another build may be at it too
    draft.write_bytes(os.fsencode(text))
    draft.chmod(mode)
    draft.replace(path)


def kept_file(text: str, suffix: str) -> str:
    write(path := folder() / "files" / (digest(text) + suffix), text)
    return str(path)


def script(path: Path, module: str, *arguments: str) -> str:
    """Writes a program that calls a module's main(*arguments, *its own arguments)."""
    code = f"import sys; sys.path.insert(0, {str(folder())!r}); "
    code += f"from {PACKAGE}.{module} import main; "
    if ON_WINDOWS:
        from . import windows  # which only a recipe for Windows carries

        return windows.program(path, code + f"sys.exit(main(*{arguments!r}, *sys.argv[1:]))")
    command = [sys.executable, "-I", "-S", "-c", code + "sys.exit(main(*sys.argv[1:]))"]
    setting = f"export {FOLDER_VARIABLE}={shlex.quote(str(folder()))}"
    write(path, f'#!/bin/sh\n{setting}\nexec {shlex.join([*command, *arguments])} "$@"\n', 0o755)
    return str(path)


def mirror(original: Path, copy: Path, is_wanted: Callable[[str], object]) -> None:
    """Fills a folder with links to some of the entries of another."""
    copy.mkdir(parents=True, exist_ok=True)
    for name in filter(is_wanted, os.listdir(original)):
        with contextlib.suppress(FileExistsError):
            (copy / name).symlink_to(original / name)
