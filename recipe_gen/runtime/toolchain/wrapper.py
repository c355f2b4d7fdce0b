"""What a wrapper does: it changes one call, and runs the real compiler."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..cmdline import calls, flags
from ..cmdline.calls import INPUT, Option, option, values, without
from . import gpu_flags
from .context import KEEP_VARIABLE, NESTED_VARIABLE, ON_WINDOWS, folder, is_fast, note, settings

_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
# Only a fault in the code is a reason to try otherwise: the result must not depend on the machine.
_REJECTED = re.compile(rb"\d\)?: (catastrophic |fatal )?error|(ptxas|nvlink).* (error|fatal) ")
_STARVED = re.compile(rb"died due to|Killed|No space left|(?i:out of memory|memory allocation)")


def _environment(originals: Mapping[str, str]) -> dict[str, str]:
    """The real compiler's, where nothing leads back to a wrapper."""
    env = {**os.environ, NESTED_VARIABLE: "1"}
    path = env.get("PATH", os.defpath).split(os.pathsep)
    wrappers = (str(folder() / "bin"), str(folder() / "cuda" / "bin"))
    env["PATH"] = os.pathsep.join(entry for entry in path if entry not in wrappers)
    for name in {"CPATH", "LIBRARY_PATH", "LD_RUN_PATH", *_FLAG_VARIABLES} & env.keys():
        env[name] = flags.real_paths([option(INPUT, env[name])], originals)[0].value
    return env


def _archs_from_variables(env: dict[str, str]) -> list[Option]:
    """Takes them out of there, as they would be added to ours."""
    found = []
    for name in (name for name in _FLAG_VARIABLES if name in env):
        given = calls.parse(env[name].split(), is_nvcc=True)
        if archs := [own for own in given if own.name in gpu_flags.NVCC_FLAGS]:
            found += archs
            env[name] = " ".join(word for own in given if own not in archs for word in own.words)
    return found


def _attempts(
    kind: str, is_clang: bool, call: list[Option]
) -> Iterator[tuple[list[Option], list[str]]]:
    target: dict[str, Any] = settings()
    is_nvcc = kind == "nvcc"
    call, changes = flags.host_isa(call)
    call, more = flags.standard(call, target)
    changes += more
    if is_nvcc and call != (respelt := flags.linker_flags(call)):
        call, changes = respelt, [*changes, "-Wl -> -Xlinker"]
    if target["amd_archs"]:
        from . import rocm  # which only a recipe for those GPUs carries

        call, more = rocm.archs(call, kind, target["amd_archs"])
        changes += more
    if target["archs"] and "gpu_probes" in target["parts"] and not ON_WINDOWS:  # gpu.h needs gcc
        from . import gpu_probes

        call = gpu_probes.answered(call)
    is_cuda = calls.compiles_cuda(call) and (is_nvcc or is_clang)
    if is_nvcc and (is_cuda or values(call, "-dlink")):
        call += calls.parse(target["nvcc_flags"], is_nvcc)
    elif not is_nvcc and any(f.endswith((".cpp", ".cc", ".cxx")) for f in calls.sources(call)):
        call += calls.parse(target["cxx_flags"], is_nvcc)
    if not (target["archs"] and (is_cuda or (is_nvcc and calls.links(call)))):
        yield call, changes
        return
    for forced, more in gpu_flags.attempts(call, target, is_nvcc):
        yield forced, changes + more


def _in_two_steps(call: list[Option], scratch: str) -> list[list[Option]]:
    """nvcc can compile and link with LTO in one call only for a single arch."""
    files = calls.sources(call)
    objects = {file: os.path.join(scratch, f"{index}.o") for index, file in enumerate(files)}
    common = without(call, INPUT, "-o", "-odir", "-run", "-run-args", "-link", "-dlink")
    steps = [[*common, option("-dc"), option(INPUT, f), option("-o", objects[f])] for f in files]
    link = [
        option(INPUT, objects[own.value]) if own.name == INPUT and own.value in objects else own
        for own in without(call, "-x")
    ]
    return [*steps, link]


class _Compiler:
    def __init__(self, kind: str, command: Sequence[str], env: Mapping[str, str], scratch: str):
        self.kind, self.command, self.env, self.scratch = kind, command, env, scratch

    def _once(self, call: Sequence[Option], quietly: bool) -> subprocess.CompletedProcess[bytes]:
        if not (is_fast() and calls.sources(call)) or "-" in values(call, INPUT):
            return self._as_written(call, quietly)
        from ..fast import attempts  # which only a recipe with the `fast` part carries

        is_nvcc, again = self.kind == "nvcc", lambda: self._as_written(call, quietly=True)
        return attempts.compiled(self.command, list(call), is_nvcc, self.env, again)

    def _as_written(
        self, call: Sequence[Option], quietly: bool
    ) -> subprocess.CompletedProcess[bytes]:
        words = [*self.command, *calls.written(call, self.kind == "nvcc", self.scratch)]
        errors = subprocess.PIPE if quietly else None
        # make's job server and pipes such as /dev/fd/63 are open files.
        return subprocess.run(words, env=self.env, stderr=errors, close_fds=False, check=False)

    def _either_half(
        self, call: list[Option], changes: list[str], quietly: bool
    ) -> tuple[int, bytes, list[str]]:
        """Some sources need torch's -D__CUDA_NO_HALF* and others break under them."""
        other = flags.without_half_guards(call) if self.kind == "nvcc" else call
        first = self._once(call, quietly or other != call)
        if first.returncode and other != call and re.search(rb"half|bfloat", first.stderr):
            second = self._once(other, quietly=True)
            # If both fail, the run with fewer errors is the one that shows the real fault.
            if second.stderr.count(b"error") < first.stderr.count(b"error"):
                dropped = "dropped -D__CUDA_NO_HALF* and its kin, which broke a file"
                return second.returncode, second.stderr, [*changes, dropped]
        return first.returncode, first.stderr or b"", changes

    def run(self, call: list[Option]) -> int:
        is_clang = any("clang" in os.path.basename(word) for word in self.command)
        attempts = list(_attempts(self.kind, is_clang, call))
        if "-" in values(call, INPUT):
            attempts = attempts[:1]  # stdin can be read only once
        for attempt in attempts:
            status, errors, changes = self._either_half(*attempt, attempt is not attempts[-1])
            if not status or not _REJECTED.search(errors) or _STARVED.search(errors):
                break
        sys.stderr.buffer.write(errors)
        note("", *changes)
        return status if status >= 0 else 128 - status


def _keep(call: Sequence[Option]) -> None:
    """`exec` audits each library, and a build may delete its folder before that."""
    library = Path((values(call, "-o") or ["a.out"])[-1]).absolute()
    if KEEP_VARIABLE in os.environ and values(call, "-shared", "--shared") and library.is_file():
        kept = Path(os.environ[KEEP_VARIABLE], *library.resolve().parts[1:])
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(library, kept)


def main(kind: str, real: str, *arguments: str) -> int:
    command, is_nvcc = json.loads(real), kind == "nvcc"
    originals = json.loads((folder() / "originals.json").read_text(encoding="utf-8"))
    env = _environment(originals)
    if NESTED_VARIABLE in os.environ and not ON_WINDOWS:
        # nvcc's own calls to the host compiler are right already.
        os.execvpe(command[0], [*command, *arguments], env)
    call = flags.real_paths(calls.parse(arguments, is_nvcc), originals)
    call += _archs_from_variables(env) if is_nvcc else []
    with tempfile.TemporaryDirectory(prefix="compiler-") as scratch:
        is_whole_lto = values(call, "-dlto") and calls.compiles_cuda(call) and calls.links(call)
        for step in _in_two_steps(call, scratch) if is_nvcc and is_whole_lto else [call]:
            if status := _Compiler(kind, command, env, scratch).run(step):
                return status
    if calls.links(call):
        _keep(call)
    return 0
