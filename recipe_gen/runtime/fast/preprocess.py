"""Preprocesses a file for each of its passes, in the folder where the build runs."""

from __future__ import annotations

import json
import os
import re
import shlex
from pathlib import Path

from ..toolchain.environment import toolchain_folder
from ..toolchain.files import write
from . import origins, path_map, rewrite
from .rewrite import Text
from .split import Steps
from .step_runner import StepRunner, map_in_threads
from .system import capture

_OP_HEADER = re.compile(r"ATen/ops/(\w+?)(?:_ops|_native|_meta)?\.h")
# ATen's headers that include one header for each op.
_OP_LISTS = ("Functions.h", "MethodOperators.h", "NativeFunctions.h", "Operators.h")


class _NeedsRealPaths(Exception):
    """One of the project's own files has __FILE__, so it must keep its real path."""

    def __init__(self, path: str) -> None:
        self.path = path


def _output_of(line: str) -> str:
    return shlex.split(line)[-1]


def _without_unused_ops(op_list: str, used_ops: set[str]) -> str:
    """Blanks the #include of each other op but the first, which brings what they all include."""
    lines = op_list.split("\n")
    unused = []
    for index, line in enumerate(lines):
        op = _OP_HEADER.search(line)
        if op and op[1] not in used_ops and line.startswith("#"):
            unused.append(index)
    for index in unused[1:]:
        lines[index] = ""
    return "\n".join(lines)


class Preprocessor:
    """`extra_names` are kept by lean headers besides what is reached. None keeps everything."""

    def __init__(self, steps: Steps, extra_names: set[str] | None, runner: StepRunner) -> None:
        self._steps = steps
        self._extra_names = extra_names
        self._runner = runner
        self._overlay = f"{steps.scratch}/overlay"  # an include root with shorter op lists
        self.texts: list[Text] = []  # of the passes that are done, device passes first
        self.has_real_paths = False
        self.path_map = path_map.fixed_names(steps.source, steps.include_roots, steps.env)
        self.path_map[steps.scratch] = path_map.SCRATCH

    @property
    def host_file(self) -> str:
        """What the host compiler will compile."""
        return f"{self._steps.scratch}/{rewrite.HOST_FILE}"

    def run_all_passes(self) -> None:
        if path_map.uses_own_path(os.fsencode(self._steps.host_line)):  # in a -D
            self._keep_real_paths()
        while True:  # each new round has a smaller path map
            try:
                self._run_passes()
                return
            except _NeedsRealPaths as need:
                self._keep_real_path_of(need.path)
                self.texts = []

    def preprocess_generated_host_code(self) -> None:
        """For what cudafe++ has made of a .cu file, which is lean already."""
        self._preprocess(self._steps.host_line, self.host_file, rewrite.WHOLE)

    def _keep_real_paths(self) -> None:
        """For the project. The libraries and our own folders keep their fixed names."""
        steps = self._steps
        self.path_map = {
            **path_map.libraries_only(self.path_map, steps.include_roots, steps.library_folders),
            str(toolchain_folder()): path_map.TOOLCHAIN,
            steps.scratch: path_map.SCRATCH,
        }
        self.has_real_paths = True

    def _keep_real_path_of(self, path: str) -> None:
        if not self.has_real_paths:
            self._keep_real_paths()
        # A file of the project's may lie in a library's folder, or be linked from there.
        absolute = os.path.join(os.getcwd(), path)
        self.path_map = {
            folder: name
            for folder, name in self.path_map.items()
            if not absolute.startswith(f"{folder}/")
        }

    def _run_passes(self) -> None:
        lines = self._steps.preprocess_lines
        device_lines = [line for line in lines if " -D__CUDA_ARCH__=" in line]
        host_lines = [line for line in lines if line not in device_lines]
        if device_lines:
            first_line, *other_lines = device_lines
            self.texts.append(self._device_pass(first_line))
            if other_lines and self._extra_names == set():
                self._write_overlay(_output_of(first_line), self.texts[0])
            self.texts += map_in_threads(self._device_pass, other_lines)
        for line in host_lines:
            self.texts.append(self._pass(line, _output_of(line), rewrite.HOST))
        if not host_lines:  # it is plain C++
            self.texts.append(self._pass(self._steps.host_line, self.host_file, rewrite.HOST))

    def _device_pass(self, line: str) -> Text:
        # -ftrack-macro-expansion=0 would be quicker, but changes __LINE__ in macro arguments.
        with_overlay = line.replace(" -", f" -I{shlex.quote(self._overlay)} -", 1)
        return self._pass(with_overlay, _output_of(line), rewrite.DEVICE)

    def _pass(self, line: str, file: str, mode: str) -> Text:
        text = self._preprocess(line, file, mode)
        for path, origin in text.files.items():
            if origin != origins.PROJECT:
                continue
            is_renamed = path_map.apply(path, self.path_map) != path
            if self.has_real_paths and not is_renamed:
                continue
            if path_map.uses_own_path(Path(path).read_bytes()):
                raise _NeedsRealPaths(path)
        return text

    def _write_overlay(self, lean_file: str, text: Text) -> None:
        """Most of torch's headers are its ops. The other archs need not read the unused ones."""
        used_ops = set(_OP_HEADER.findall(Path(lean_file).read_text("latin-1")))
        other_files = [file for file, origin in text.files.items() if origin != origins.TORCH]
        shadowed = set(map(os.path.basename, other_files))
        for path in map(Path, text.files):
            if path.name in _OP_LISTS and path.parent.name == "ATen" and path.name not in shadowed:
                op_list = _without_unused_ops(os.fsdecode(path.read_bytes()), used_ops)
                write(Path(self._overlay, "ATen", path.name), op_list)

    def _rewrite_command(self, file: str, mode: str, fixed_names: dict[str, str]) -> list[str]:
        libraries = {**self._steps.library_folders, os.path.realpath(self._overlay): origins.TORCH}
        keep = {name for text in self.texts for name in text.gpu_variables}
        if self._extra_names is None:
            mode = rewrite.WHOLE
        else:
            keep |= self._extra_names
        program = str(toolchain_folder() / "rewrite")
        return [program, file, mode, json.dumps(fixed_names), json.dumps(libraries), *sorted(keep)]

    def _preprocess(self, line: str, file: str, mode: str) -> Text:
        """Runs a line of shell with -E and with `file` as its output, and rewrites that file."""
        fixed_names = {**self.path_map, self._overlay: path_map.TORCH}
        flags = [f"-fmacro-prefix-map={real}={fixed}" for real, fixed in fixed_names.items()]
        if line == self._steps.host_line:  # where gcc would use a precompiled header, it says so
            flags.append("-fpch-preprocess")
        without_output = line.rpartition(" -o ")[0]
        script = f"{without_output} {shlex.join([*flags, '-E', '-o', file])}"
        script += f" && {shlex.join(self._rewrite_command(file, mode, fixed_names))}"
        self._runner.run(lambda: capture(["sh", "-c", script], self._steps.env))
        return rewrite.read_result(file)
