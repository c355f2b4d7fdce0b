"""Runs one command with the parts in force."""

from __future__ import annotations

import collections
import contextlib
import importlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from ..archs import parse
from . import watch
from .context import (
    BUILD_VARIABLE,
    FOLDER_VARIABLE,
    LOG_VARIABLE,
    ON_WINDOWS,
    PACKAGE,
    PART_MODULES,
    digest,
    linkage_flags,
    write,
)

_WATCH_SECONDS = 0.05  # less than any compile takes
_SITECUSTOMIZE = f"from {PACKAGE}.toolchain import hooks\n\nhooks.install()\n"


def home() -> Path:
    """For this user's toolchains. It can be deleted whenever no build needs it."""
    if ON_WINDOWS:  # where each user has a temporary folder
        return Path(tempfile.gettempdir(), "recipe-gen")
    home = Path(tempfile.gettempdir()).resolve() / f"recipe-gen-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    if home.lstat().st_uid != os.getuid() or home.lstat().st_mode & 0o022:
        raise SystemExit(f"error: others can write to {home}. Delete it, or set TMPDIR.")
    return home


def _parts(settings: Mapping[str, Any]) -> list[ModuleType]:
    return [importlib.import_module(PART_MODULES[part], __package__) for part in settings["parts"]]


def _own_code() -> dict[str, str]:
    """The wrappers run from a copy of it, since a build tree may outlive the recipe."""
    top = Path(__file__).parents[1]
    paths = sorted(path for path in top.rglob("*") if path.suffix in (".py", ".h"))
    return {path.relative_to(top).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def _prepare(settings: Mapping[str, Any], env: dict[str, str]) -> None:
    """Makes the toolchain's folder, whose name stands for all that is in it."""
    parts = _parts(settings)
    code = _own_code()
    wrapped = [part.identity(env) for part in parts if hasattr(part, "identity")]
    folder = home() / digest([settings, code, sys.executable, wrapped])
    os.environ[FOLDER_VARIABLE] = env[FOLDER_VARIABLE] = str(folder)
    for name, text in code.items():
        write(folder / PACKAGE / name, text)
    write(folder / "settings.json", json.dumps(settings))
    for part in parts:
        part.prepare(folder, settings, env)
    env["PATH"] = os.pathsep.join([str(folder / "bin"), env.get("PATH", os.defpath)])
    if ON_WINDOWS or any(hasattr(part, "HOOKS") for part in parts):
        write(folder / "sitecustomize.py", _SITECUSTOMIZE)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))


def _with_archs(settings: Mapping[str, Any], text: str) -> dict[str, Any]:
    archs = parse(text, cmake=True)
    native, ptx = ([arch.code for arch in kind] for kind in (archs.native, archs.ptx))
    return {**settings, "archs": native, "ptx": ptx}


def activation(settings: Mapping[str, Any], env: dict[str, str], archs: str) -> str:
    """Shell lines that keep the parts in force. With no arch list, nvcc is left as it is."""
    before = dict(env)
    settings = {**settings, "nvcc_flags": linkage_flags(env["cuda_compiler_version"])}
    if archs:
        settings = {**_with_archs(settings, archs), "cuda": env["cuda_compiler_version"]}
    else:
        settings = {**settings, "parts": [p for p in settings["parts"] if p != "gpu_probes"]}
    _prepare(settings, env)
    changed = (name for name, value in env.items() if before.get(name) != value)
    exports = [f"export {name}={shlex.quote(env[name])}" for name in changed]
    return "\n".join([*exports, *(f"unset {name}" for name in before.keys() - env.keys())])


def run(command: Sequence[str], settings: Mapping[str, Any], env: dict[str, str]) -> int:
    """Runs the command with each of settings["parts"] in force, and says what they changed."""
    if settings["follows_torch"]:
        settings = _with_archs(settings, env["TORCH_CUDA_ARCH_LIST"])
    _prepare(settings, env)
    signal.signal(signal.SIGINT, lambda *_: None)  # the command gets it too, and decides
    unwrapped: set[watch.Unwrapped] = set()
    env.pop(BUILD_VARIABLE, None)
    with contextlib.ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forcing-")), "log")
        log.touch()
        parts = (part for part in _parts(settings) if hasattr(part, "running"))
        looks = [stack.enter_context(part.running(settings, env)) for part in parts]
        with subprocess.Popen(command, env={**env, LOG_VARIABLE: str(log)}) as process:
            while process.returncode is None:
                unwrapped |= (
                    watch.unwrapped(process.pid) if "compilers" in settings["parts"] else set()
                )
                for look in looks:
                    look()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_WATCH_SECONDS)
        counts = collections.Counter(log.read_text(encoding="utf-8").splitlines())
    was_called = counts.pop("", 0)  # each call of a wrapper leaves an empty line
    lines = [f"\n  {count:3} x {change}" for change, count in sorted(counts.items())]
    for path in sorted({compiler.program for compiler in unwrapped}):
        lines.append(f"\n  NOT FORCED: the build ran {path} around the wrappers")
    idle = " nothing needed changing." if was_called else " no compiler went through it."
    print("Forced toolchain:" + ("".join(lines) or idle), file=sys.stderr)
    native = sorted(compiler.program for compiler in unwrapped if compiler.is_native)
    if native and not process.returncode:
        print(
            f"error: the build ran {native[0]} with -march=native, so its code may run only "
            "on this machine. Make it take the compiler from CC, CXX or PATH, or drop the flag.",
            file=sys.stderr,
        )
        return 1
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _read_settings(path: str, variant: str) -> dict[str, Any]:
    return dict(json.loads(Path(path).read_bytes())["forcing"][variant])


def force(arguments: Sequence[str]) -> int:
    """force RUNTIME_JSON VARIANT COMMAND..."""
    path, variant, *command = arguments
    return run(command, _read_settings(path, variant), dict(os.environ))


def activate(arguments: Sequence[str]) -> int:
    """activate RUNTIME_JSON VARIANT ARCH_LIST"""
    path, variant, archs = arguments
    print(activation(_read_settings(path, variant), dict(os.environ), archs))
    return 0
