"""The environment of a build's processes: our variables, our folders, and PATH."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

ON_WINDOWS = sys.platform == "win32"
PACKAGE = "recipe_gen_runtime"  # the name of this code's copy in the toolchain's folder

FOLDER_VARIABLE = "RECIPE_GEN_FORCING"  # the toolchain's folder, with its settings and shims
LOG_VARIABLE = "RECIPE_GEN_LOG"  # a file for the summary; nothing is ever decided from it
KEEP_VARIABLE = "RECIPE_GEN_KEEP"  # a folder for a copy of each library that is linked
BUILD_VARIABLE = "RECIPE_GEN_BUILD"  # a folder that the jobs of one fast build share
NESTED_VARIABLE = "RECIPE_GEN_IN_COMPILER"  # set for all that a wrapper starts
GPU_VARIABLE = "RECIPE_GEN_GPU"  # the arch that gpu.h reports


def home() -> Path:
    """The folder for this user's toolchains. It can be deleted whenever no build needs it."""
    if ON_WINDOWS:  # where each user has a temporary folder
        return Path(tempfile.gettempdir(), "recipe-gen")
    folder = Path(tempfile.gettempdir()).resolve() / f"recipe-gen-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid() or folder.lstat().st_mode & 0o022:
        raise SystemExit(f"error: others can write to {folder}. Delete it, or set TMPDIR.")
    return folder


def toolchain_folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


def path_entries(env: Mapping[str, str]) -> list[str]:
    return env.get("PATH", os.defpath).split(os.pathsep)


def prepend_to_path(folder: Path, env: dict[str, str]) -> None:
    env["PATH"] = os.pathsep.join([str(folder), *path_entries(env)])


def find_program(names: Iterable[str], env: Mapping[str, str]) -> str | None:
    """The absolute path of the first of these programs that exists."""
    for name in names:
        if path := shutil.which(name, path=env.get("PATH")):
            return os.path.abspath(path)
    return None


def exit_status(returncode: int) -> int:
    """As a shell reports it: 128 and the signal's number, for a process that was killed."""
    return returncode if returncode >= 0 else 128 - returncode
