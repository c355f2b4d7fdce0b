"""Runs a compile's steps, each lean, cached and beside the others.

A file is preprocessed where the build runs. It is compiled in a scratch folder, from a text that
names neither that place nor the environment.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from ..cmdline.calls import Option
from ..toolchain.context import build_folder, digest, folder, write
from . import cache, jobs, origins, paths, plans
from .plans import TOOLS, Plan
from .safe_flags import NotKnownSafe

_OP = re.compile(r"ATen/ops/(\w+?)(?:_ops|_native|_meta)?\.h")
_OP_LISTS = ("Functions.h", "MethodOperators.h", "NativeFunctions.h", "Operators.h")
# What the host has for a kernel template that no device pass has instantiated.
_NO_KERNEL = b"::cudaLaunchKernel(0, 0, 0, 0, 0, 0);"
T = TypeVar("T")
R = TypeVar("R")


class _Failed(Exception):
    def __init__(self, done: jobs.Done[bytes]) -> None:
        self.done = done


class _AsksForItsPath(Exception):
    """The project's own code has __FILE__, so its folders must keep their real names."""


def _output(line: str) -> str:
    return shlex.split(line)[-1]


class Run:
    """One attempt at a plan."""

    def __init__(
        self, plan: Plan, scratch: str, wanted: set[str] | None, seconds: list[float]
    ) -> None:
        self.plan, self.scratch, self.wanted, self.seconds = plan, scratch, wanted, seconds
        self.said: list[bytes] = []
        self.texts: list[paths.Text] = []
        self.is_shared = False
        self.names = {**paths.stable(plan.source, plan.includes, plan.env), scratch: "/nvcc"}
        self.overlay = f"{scratch}/overlay"
        self.has_real_paths = False

    def _keep_real_paths(self) -> None:
        libraries = paths.of_libraries(self.names, self.plan.includes, self.plan.libraries)
        self.names = {**libraries, str(folder()): "/forcing", self.scratch: "/nvcc"}
        self.has_real_paths = True

    def _check_paths(self, text: paths.Text) -> paths.Text:
        files = (file for file, origin in text.files.items() if origin == origins.PROJECT)
        if not self.has_real_paths and any(
            paths.asks_for_its_path(Path(file).read_bytes()) for file in files
        ):
            raise _AsksForItsPath
        return text

    def _job(self, job: Callable[[], jobs.Done[bytes]]) -> None:
        if (done := jobs.run(job, self.seconds)).returncode:
            raise _Failed(done)
        self.said.append(done.stderr)

    def _preprocess(self, line: str, file: str, mode: str) -> paths.Text:
        names = {**self.names, self.overlay: paths.TORCH}
        maps = shlex.join(f"-fmacro-prefix-map={old}={new}" for old, new in names.items())
        mode = "whole" if self.wanted is None else mode
        libraries = {**self.plan.libraries, os.path.realpath(self.overlay): origins.TORCH}
        rewrite = [str(folder() / "rewrite"), file, mode, json.dumps(names), json.dumps(libraries)]
        variables = {name for text in self.texts for name in text.gpu_variables}
        rewrite += sorted(variables | (self.wanted or set()))
        if line == self.plan.host:  # where gcc would use a precompiled header, it then says so
            maps += " -fpch-preprocess"
        command = f"{line.rpartition(' -o ')[0]} {maps} -E -o {shlex.quote(file)}"
        whole = ["sh", "-c", f"{command} && {shlex.join(rewrite)}"]
        self._job(lambda: jobs.call(whole, env=self.plan.env))
        result = json.loads(Path(f"{file}.json").read_text())
        if isinstance(result, str):
            raise NotKnownSafe(result)
        return paths.Text(*result)

    def _list_only_the_ops_of(self, file: str, text: paths.Text) -> None:
        """Most of torch's headers are its ops. The other archs need not read the unused ones."""
        used = set(_OP.findall(Path(file).read_text("latin-1")))
        not_torchs = [f for f, origin in text.files.items() if origin != origins.TORCH]
        shadowed = set(map(os.path.basename, not_torchs))
        for path in map(Path, text.files):
            if path.name in _OP_LISTS and path.parent.name == "ATen" and path.name not in shadowed:
                lines = os.fsdecode(path.read_bytes()).split("\n")
                ops = [(index, op[1]) for index, op in enumerate(map(_OP.search, lines)) if op]
                for index in [i for i, op in ops if op not in used and lines[i][:1] == "#"][1:]:
                    lines[index] = ""  # one stays, for the headers that they all include
                write(Path(self.overlay, "ATen", path.name), "\n".join(lines))

    def _read(self) -> None:
        def device_pass(line: str) -> paths.Text:
            # -ftrack-macro-expansion=0 would be quicker, but changes __LINE__ in macro arguments.
            with_overlay = line.replace(" -", f" -I{shlex.quote(self.overlay)} -", 1)
            return self._check_paths(self._preprocess(with_overlay, _output(line), "device"))

        lines = self.plan.preprocessing
        device = [line for line in lines if " -D__CUDA_ARCH__=" in line]
        self.texts = list(map(device_pass, device[:1]))
        if device[1:] and self.wanted == set():
            self._list_only_the_ops_of(_output(device[0]), self.texts[0])
        self.texts += self._each(device_pass, device[1:])
        hosts = [(line, _output(line)) for line in lines if line not in device]
        for line, file in hosts or [(self.plan.host, f"{self.scratch}/host.ii")]:
            self.texts.append(self._check_paths(self._preprocess(line, file, "host")))

    def _tool(self, words: list[str]) -> None:
        program = Path(shutil.which(words[0], path=self.plan.env["PATH"]) or words[0])
        if ".." in program.parts:  # sccache-dist's workers lack the folders that it passes through
            program = program.parent.resolve() / program.name
        name, words = program.name, [str(program), *words[1:]]
        if name == "cicc" and any(text.lacks_bindings for text in self.texts):
            words.insert(1, "--diag_suppress=177,550")  # what only the bindings use seems unused
        # sccache would not hash a file that nvcc's profile names, such as libdevice.
        mere_names = {self.plan.source, os.path.realpath(self.plan.source), *self.plan.prefix_maps}
        arguments = (word.rpartition("=")[2] for word in words[1:] if word not in mere_names)
        reads_more = any("/" in argument and os.path.exists(argument) for argument in arguments)
        run = jobs.call if name == "fatbinary" or reads_more else cache.call
        self._job(lambda: run(words, env=self.plan.env, cwd=self.scratch))

    def _stable(self, word: str) -> str:
        if word in (self.plan.source, os.path.realpath(self.plan.source)):
            if self.has_real_paths:
                return word
            return paths.renamed(os.path.abspath(self.plan.source), self.names)
        word = word.replace(f"{self.scratch}/", "")
        return f"--ident={self._stable(word[8:])}" if word.startswith("--ident=") else word

    def _each(self, function: Callable[[T], R], arguments: Sequence[T]) -> list[R]:
        """After a failure, those that have not begun never do."""
        with ThreadPoolExecutor(jobs.limits()["jobs"]) as pool:
            return list(pool.map(function, arguments))

    def _device_code(self, tools: list[list[str]]) -> None:
        def with_its_ptxas(words: list[str]) -> None:
            for step in [words] * (words not in first) + [w for w in ptxas if words[-1] in w[:-1]]:
                self._tool(step)

        cudafe, cicc, ptxas, fatbinary = (
            [words for words in tools if os.path.basename(words[0]) == name] for name in TOOLS
        )
        first = [words for words in tools if "--gen_module_id_file" in words]  # the others read it
        self._each(self._tool, first)
        self._each(with_its_ptxas, cicc + cudafe)
        self._each(self._tool, fatbinary)
        if any(text.lacks_bindings for text in self.texts):
            (host,) = Path(self.scratch).glob("*.cudafe1.cpp")
            code = host.read_bytes()
            if b"__wrapper__device_stub_" in code and _NO_KERNEL not in code:
                raise _Failed(jobs.Done([], 1, b"", b"error: this nvcc's stubs are unknown"))
            host.write_bytes(code.replace(_NO_KERNEL, b'__asm__(".err");'))

    def failure(self, call: Sequence[Option]) -> jobs.Done[bytes] | None:
        """Compiles. Gives the step that failed, if one did."""
        try:
            self._compile(call)
        except _Failed as failed:
            return failed.done
        except OSError as error:  # such as a command that is too long
            return jobs.Done([], 1, b"", os.fsencode(str(error)))
        return None

    def _compile(self, call: Sequence[Option]) -> None:
        plan, host_text = self.plan, f"{self.scratch}/host.ii"
        if paths.asks_for_its_path(os.fsencode(plan.host)):  # in a -D
            self._keep_real_paths()
        try:
            self._read()
        except _AsksForItsPath:
            self._keep_real_paths()
            self.texts = []
            self._read()
        host_flags = plan.host_flags + (plan.prefix_maps if self.has_real_paths else [])
        tools = [list(map(self._stable, words)) for words in plan.tools]
        key = digest([[text.digest for text in self.texts], tools, host_flags, plan.fingerprint])
        # Whoever holds the lock first compiles, and leaves the name of its object for the others.
        with jobs.locked(build_folder() / f"object-{key}") as record:
            earlier, stamp = json.loads(record.read() or '["", ""]')
            code = Path(earlier).read_bytes() if os.path.isfile(earlier) else b""
            self.is_shared = hashlib.sha1(code).hexdigest() == stamp
            if not self.is_shared:
                if tools:
                    self._device_code(tools)
                    self._preprocess(plan.host, host_text, "whole")
                # The seed puts into sccache's key what it leaves out, such as line numbers.
                text_hash = hashlib.sha1(Path(host_text).read_bytes()).hexdigest()
                seed = digest([text_hash, host_flags[1:], plan.fingerprint])
                last = ["-x", "c++", "-fpreprocessed", "-c", "host.ii", "-o", "out.o"]
                self._tool([*host_flags, f"-frandom-seed={seed}", *last])
                code = Path(self.scratch, "out.o").read_bytes()
            Path(plan.output).write_bytes(code)
            record.truncate(0)
            json.dump([os.path.abspath(plan.output), hashlib.sha1(code).hexdigest()], record)
        files = dict.fromkeys(file for text in self.texts for file in text.files)
        plans.write_dependencies(call, plan.output, (f for f in files if self.scratch not in f))
