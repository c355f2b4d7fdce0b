"""Runs the steps of a compile, each cached and beside the others.

After preprocessing, a file is compiled in a scratch folder, from texts that name neither the
build's folder nor the environment's. So the cache's keys do not depend on those.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ..cmdline.calls import Option
from ..toolchain.files import digest
from ..toolchain.real_compiler import Result
from . import cache, depfile, path_map, scheduler
from .preprocess import Preprocessor
from .rewrite import HOST_FILE, Text
from .split import Steps
from .step_runner import StepFailed, StepRunner, map_in_threads
from .system import build_folder, capture, locked

_KERNEL_STUB = b"__wrapper__device_stub_"
# What the host has for a kernel template that no device pass has instantiated.
_MISSING_KERNEL = b"::cudaLaunchKernel(0, 0, 0, 0, 0, 0);"


class Outcome(NamedTuple):
    result: Result  # of the step that failed, or with the warnings of all
    texts: list[Text]
    is_copy: bool = False  # of the object of an identical compile in this build


def _sha1(data: bytes) -> str:
    return hashlib.sha1(data).hexdigest()


def _read_earlier_object(record: IO[str]) -> bytes | None:
    """The object that the record names, unless the build has changed or deleted it since."""
    if not (content := record.read()):
        return None
    path, sha1 = json.loads(content)
    if not os.path.isfile(path):
        return None
    code = Path(path).read_bytes()
    return code if _sha1(code) == sha1 else None


def _calls_of(name: str, tools: Sequence[list[str]]) -> list[list[str]]:
    return [words for words in tools if os.path.basename(words[0]) == name]


class _Compilation:
    """Makes the object from the texts of a preprocessor that has run."""

    def __init__(self, steps: Steps, preprocessor: Preprocessor, runner: StepRunner) -> None:
        self.steps = steps
        self.preprocessor = preprocessor
        self.runner = runner
        self.source_names = (steps.source, os.path.realpath(steps.source))
        self.lacks_bindings = any(text.lacks_bindings for text in preprocessor.texts)
        self.tools = [list(map(self._with_fixed_paths, words)) for words in steps.device_tools]
        self.host_command = list(steps.host_command)
        if preprocessor.has_real_paths:
            self.host_command += steps.prefix_maps

    def write_object(self) -> bool:
        """Returns whether the object is a copy of an identical compile's."""
        digests = [text.digest for text in self.preprocessor.texts]
        key = digest([digests, self.tools, self.host_command, self.steps.host_fingerprint])
        # Whoever holds the lock first compiles, and leaves the name of its object for the others.
        with locked(build_folder() / f"object-{key}") as record:
            earlier_code = _read_earlier_object(record)
            code = self._compile() if earlier_code is None else earlier_code
            Path(self.steps.output).write_bytes(code)
            record.truncate(0)
            json.dump([os.path.abspath(self.steps.output), _sha1(code)], record)
        return earlier_code is not None

    def _with_fixed_paths(self, word: str) -> str:
        if word in self.source_names:
            if self.preprocessor.has_real_paths:
                return word
            return path_map.apply(os.path.abspath(self.steps.source), self.preprocessor.path_map)
        word = word.replace(f"{self.steps.scratch}/", "")
        if word.startswith("--ident="):
            return "--ident=" + self._with_fixed_paths(word.partition("=")[2])
        return word

    def _compile(self) -> bytes:
        if self.tools:
            self._run_device_tools()
            if self.lacks_bindings:
                self._forbid_missing_kernels()
            self.preprocessor.preprocess_generated_host_code()
        # The seed puts into sccache's key what it leaves out, such as line numbers.
        text_hash = _sha1(Path(self.preprocessor.host_file).read_bytes())
        seed = digest([text_hash, self.host_command[1:], self.steps.host_fingerprint])
        files = ["-x", "c++", "-fpreprocessed", "-c", HOST_FILE, "-o", "out.o"]
        self._run_tool([*self.host_command, f"-frandom-seed={seed}", *files])
        return Path(self.steps.scratch, "out.o").read_bytes()

    def _run_device_tools(self) -> None:
        id_writers = [words for words in self.tools if "--gen_module_id_file" in words]

        def run_with_its_ptxas(words: list[str]) -> None:
            if words not in id_writers:
                self._run_tool(words)
            output = words[-1]
            for ptxas in _calls_of("ptxas", self.tools):
                if output in ptxas[:-1]:
                    self._run_tool(ptxas)

        map_in_threads(self._run_tool, id_writers)  # the others read that file
        front_ends = _calls_of("cicc", self.tools) + _calls_of("cudafe++", self.tools)
        map_in_threads(run_with_its_ptxas, front_ends)
        map_in_threads(self._run_tool, _calls_of("fatbinary", self.tools))

    def _forbid_missing_kernels(self) -> None:
        """If only the bindings instantiate a kernel, the device passes lack it. That must fail."""
        (host_code,) = Path(self.steps.scratch).glob("*.cudafe1.cpp")
        code = host_code.read_bytes()
        if _KERNEL_STUB in code and _MISSING_KERNEL not in code:
            raise StepFailed(Result(1, b"error: this nvcc's stubs are unknown"))
        host_code.write_bytes(code.replace(_MISSING_KERNEL, b'__asm__(".err");'))

    def _reads_other_files(self, arguments: Sequence[str]) -> bool:
        """sccache would not hash a file that nvcc's profile names, such as libdevice."""
        never_read = {*self.source_names, *self.steps.prefix_maps}
        values = [word.rpartition("=")[2] for word in arguments if word not in never_read]
        return any("/" in value and os.path.exists(value) for value in values)

    def _run_tool(self, words: list[str]) -> None:
        name, *arguments = words
        program = Path(shutil.which(name, path=self.steps.env["PATH"]) or name)
        if ".." in program.parts:  # sccache-dist's workers lack the folders that it passes through
            program = program.parent.resolve() / program.name
        if program.name == "cicc" and self.lacks_bindings:
            arguments.insert(0, "--diag_suppress=177,550")  # what only they use seems unused
        is_cacheable = program.name != "fatbinary" and not self._reads_other_files(arguments)
        run = cache.run_cached if is_cacheable else capture
        self.runner.run(lambda: run([str(program), *arguments], self.steps.env, self.steps.scratch))


def _files_read(texts: Sequence[Text], scratch: str) -> list[str]:
    files = dict.fromkeys(file for text in texts for file in text.files)
    return [file for file in files if scratch not in file]


def run(
    steps: Steps, call: Sequence[Option], extra_names: set[str] | None, jobs: scheduler.Jobs
) -> Outcome:
    """Lean headers keep `extra_names` besides what is reached. With None they keep everything."""
    runner = StepRunner(jobs)
    preprocessor = Preprocessor(steps, extra_names, runner)
    try:
        preprocessor.run_all_passes()
        is_copy = _Compilation(steps, preprocessor, runner).write_object()
        files = _files_read(preprocessor.texts, steps.scratch)
        depfile.write_if_requested(call, steps.output, files)
    except StepFailed as failure:
        return Outcome(failure.result, preprocessor.texts)
    except OSError as error:  # such as a command that is too long
        return Outcome(Result(1, os.fsencode(str(error))), preprocessor.texts)
    return Outcome(Result(0, runner.warnings()), preprocessor.texts, is_copy)
