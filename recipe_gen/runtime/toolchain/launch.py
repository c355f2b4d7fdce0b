"""Puts the parts in force, for one command or for a shell."""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from . import summary, watch
from .environment import (
    BUILD_VARIABLE,
    FOLDER_VARIABLE,
    LOG_VARIABLE,
    ON_WINDOWS,
    PACKAGE,
    exit_status,
    home,
    prepend_to_path,
)
from .files import digest, write
from .part import Part
from .settings import SETTINGS_FILE, Settings

_POLL_SECONDS = 0.05  # less than any compile takes
_SITECUSTOMIZE = f"from {PACKAGE} import forcing\n\nforcing.install_import_hooks()\n"


def _runtime_sources() -> dict[str, str]:
    top = Path(__file__).parents[1]
    paths = sorted(path for path in top.rglob("*") if path.suffix in (".py", ".h"))
    return {path.relative_to(top).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def _prepare(settings: Settings, parts: Sequence[Part], env: dict[str, str]) -> None:
    """Makes the toolchain's folder, named by a hash of its contents, and points `env` at it."""
    sources = _runtime_sources()
    fingerprints = [part.fingerprint(env) for part in parts]
    folder = home() / digest([settings, sources, sys.executable, fingerprints])
    os.environ[FOLDER_VARIABLE] = env[FOLDER_VARIABLE] = str(folder)
    # The shims run from a copy of this code, since a build tree may outlive the recipe.
    for name, text in sources.items():
        write(folder / PACKAGE / name, text)
    write(folder / SETTINGS_FILE, settings.to_json())
    for part in parts:
        part.prepare(folder, env)
    prepend_to_path(folder / "bin", env)
    if ON_WINDOWS or any(part.import_hooks() for part in parts):
        write(folder / "sitecustomize.py", _SITECUSTOMIZE)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), env.get("PYTHONPATH")]))


def activation_script(settings: Settings, parts: Sequence[Part], env: dict[str, str]) -> str:
    """Shell lines that keep the parts in force."""
    before = dict(env)
    _prepare(settings, parts, env)
    changed = [name for name, value in env.items() if before.get(name) != value]
    lines = [f"export {name}={shlex.quote(env[name])}" for name in changed]
    lines += [f"unset {name}" for name in before if name not in env]
    return "\n".join(lines)


def _run_watched(
    command: Sequence[str],
    env: Mapping[str, str],
    polls: Sequence[Callable[[], None]],
    has_wrappers: bool,
) -> tuple[int, set[watch.UnwrappedCompiler]]:
    """Returns the command's return code, and the compilers that it ran around the wrappers."""
    unwrapped: set[watch.UnwrappedCompiler] = set()
    with subprocess.Popen(command, env=env) as process:
        while process.returncode is None:
            if has_wrappers:
                unwrapped |= watch.unwrapped_compilers(process.pid)
            for poll in polls:
                poll()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_SECONDS)
    return process.returncode, unwrapped


def run(
    command: Sequence[str], settings: Settings, parts: Sequence[Part], env: dict[str, str]
) -> int:
    """Runs the command with the parts in force, and prints what they changed."""
    _prepare(settings, parts, env)
    signal.signal(signal.SIGINT, lambda *_: None)  # the command gets it too, and decides
    env.pop(BUILD_VARIABLE, None)  # an enclosing fast build is not this one
    with contextlib.ExitStack() as stack:
        log = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="forcing-")), "log")
        log.touch()
        polls = [stack.enter_context(part.running(env)) for part in parts]
        returncode, unwrapped = _run_watched(
            command, {**env, LOG_VARIABLE: str(log)}, polls, "compilers" in settings.parts
        )
        text = summary.summarize(log, {compiler.program for compiler in unwrapped})
    print(text, file=sys.stderr)
    native = sorted(compiler.program for compiler in unwrapped if compiler.is_native)
    if native and returncode == 0:
        print(
            f"error: the build ran {native[0]} with -march=native, so its code may run only "
            "on this machine. Make it take the compiler from CC, CXX or PATH, or drop the flag.",
            file=sys.stderr,
        )
        return 1
    return exit_status(returncode)
