"""Runs a project's build on simulated machines, and reads back what it would make on each."""

import contextlib
import glob
import importlib.util
import os
import re
import select
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from recipe_gen.discovery import simulation, workspace
from recipe_gen.discovery.build_systems import registry, stand_ins
from recipe_gen.discovery.build_systems.toolchain import Toolchain, Unavailable
from recipe_gen.discovery.results import BuildResult, ConfigureResult, Env, Extension
from recipe_gen.discovery.simulation.protocol import (
    REQUEST_VARIABLE,
    ConfigureCall,
    NativeFile,
    OptionalDependency,
    Report,
    Request,
)
from recipe_gen.discovery.static import metadata
from recipe_gen.errors import InputError
from recipe_gen.model import toolkits
from recipe_gen.runtime import archs

# Each run asks for these. Flags that name other archs are the project's own choice.
REQUESTED_ARCHS = archs.parse("6.0 7.0 7.5 8.0 8.6 8.9 9.0 10.0 12.0")
GPU_ARCH = archs.Arch(9, 0)  # of the simulated GPU
# In a scenario's environment, this holds options that go straight to CMake, past the project's
# script. A recipe passes them in a toolchain file.
FORCED_OPTIONS = "CMAKE_TOOLCHAIN_FILE"

_REAL_PACKAGES = ("packaging", "setuptools", "_distutils_hack")  # all that a simulation can import
_NO_STAND_IN = ("setuptools", "packaging", "pip", "cmake", "ninja")
_IMPORT_NAMES = {"cython": "Cython", "scikit_build": "skbuild"}
_MAX_STAND_INS = 30


@dataclass(frozen=True)
class Scenario:
    """A simulated machine, and how far the build runs on it."""

    env: Env = field(default_factory=dict)
    has_gpu: bool = True
    has_cuda: bool = True  # nvcc, and a CUDA build of torch
    cuda: str | None = None  # their version. By default, the first that torch is built for.
    provided: tuple[OptionalDependency, ...] = ()
    flips_answers: bool = False  # a question that no stand-in can answer gets the other answer
    builds_wheel: bool = False  # all of the wheel's commands run, to show what they download
    dry_run: bool = False  # it stops where CMake or meson would start


def _simulation_command(folder: Path) -> list[str]:
    """Fills a folder with all that the simulation may import, and returns how to start it."""
    folder.mkdir()
    (folder / "_simulation").symlink_to(Path(simulation.__file__).parent)
    for name in _REAL_PACKAGES:
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin
        package = os.path.dirname(spec.origin)
        for path in [package, *glob.glob(f"{glob.escape(package)}-*-info")]:
            (folder / os.path.basename(path)).symlink_to(path)
    code = f"import sys; sys.path.append({str(folder)!r}); import _simulation.__main__"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code]


def _build_modules(project: metadata.Metadata) -> list[str]:
    """The import names of the declared build requirements."""
    requirements = metadata.parse_requirements(project.build_requires, toolkits.DRAFT_PYTHON).valid
    names = [requirement.name.lower().replace("-", "_") for requirement in requirements]
    return [_IMPORT_NAMES.get(name, name) for name in names if name not in _NO_STAND_IN]


def _release_number(version: str | None) -> str:
    """CMake's project() accepts only digits and dots."""
    match = re.match(r"\d+(\.\d+)*", version or "")
    return match[0] if match else "0.0.0"


def _extension(file: NativeFile) -> Extension:
    name = file.name
    if file.path:
        dotted = file.path.partition(".so")[0].replace("/", ".")
        name = re.sub(r"\.(cpython\w*|abi3)$", "", re.sub(r"[^\w.]", "_", dotted))
    return Extension(**vars(file.product), name=name, file=file.path)


def _build_result(report: Report, configure: ConfigureResult) -> BuildResult:
    by_name = {extension.name: extension for extension in map(_extension, report.native_files)}
    failed_lookups: dict[OptionalDependency, list[str]] = {}
    for dependency, script in report.failed_lookups:
        failed_lookups.setdefault(dependency, []).append(script)
    return BuildResult(
        extensions=list(by_name.values()),
        setup=report.setup,
        variables=report.variables,
        imports=report.imports,
        scripts=report.scripts,
        programs=report.programs,
        downloads=report.downloads,
        questions=report.questions,
        failed_lookups=failed_lookups,
        calls=report.calls,
        configure=configure,
        asked_for_arch=report.asked_for_arch,
        error=configure.error or report.error,
    )


class _Server:
    """The simulation's process, which forks for each request."""

    def __init__(self, process: subprocess.Popen[bytes], time_limit: int) -> None:
        assert process.stdin and process.stdout
        self._requests, self._reports = process.stdin, process.stdout
        self._time_limit = time_limit

    def simulate(self, request: Request) -> Report:
        with open(self._requests.fileno(), "w", closefd=False) as requests:
            print(request.to_json(), file=requests)
        answer = self._read_until_empty_line()
        if not answer.strip():
            return Report(error="setup.py: it ended its own process")
        return Report.from_json(answer)

    def _read_until_empty_line(self) -> bytes:
        answer = b""
        deadline = time.monotonic() + self._time_limit
        while not (answer == b"\n" or answer.endswith(b"\n\n")):
            seconds_left = max(deadline - time.monotonic(), 0)
            readable, _, _ = select.select([self._reports], [], [], seconds_left)
            if not readable:
                raise InputError(
                    f"setup.py did not finish in {self._time_limit} s. Write the manifest by hand."
                )
            chunk = self._reports.read(2**20)
            if not chunk:
                raise InputError(
                    "setup.py ended the process that runs it. Write the manifest by hand."
                )
            answer += chunk
        return answer


class Simulator:
    """Runs scenarios on the scratch copy of a project. start_simulator() makes one."""

    def __init__(self, root: Path, scratch: Path, server: _Server, toolchain: Toolchain) -> None:
        self.root = root
        self.toolkit_folder = stand_ins.toolkit_folder(scratch)
        self._scratch = scratch
        self._server = server
        self._toolchain = toolchain
        self._project = metadata.load(root, {})
        self._pyproject = metadata.read_pyproject(root)
        self._configure_cache: dict[str, ConfigureResult] = {}
        # These change as the first runs show what the build needs.
        self.torch = toolkits.torch_builds()[0]
        self.default_answer = False  # to a question that no stand-in can answer
        self._stand_in_modules = _build_modules(self._project)

    def run(self, scenario: Scenario, *, adapt: bool = False) -> BuildResult:
        """With `adapt`, a build that fails is retried with whatever it lacked, which then stays."""
        configured: dict[str, ConfigureResult] = {}  # by source folder
        while True:
            report = self._server.simulate(self._request(scenario, configured))
            if adapt and (self._add_stand_in(report) or self._change_answer(scenario, report)):
                continue
            if report.awaits_configure and not scenario.dry_run:
                call = report.calls[-1]
                configured[call.source] = self._configure(call, scenario)
                if not configured[call.source].error:
                    continue
            return _build_result(report, ConfigureResult.merge(list(configured.values())))

    def _add_stand_in(self, report: Report) -> bool:
        """Adds one for the module whose absence ended the run. Returns whether it did."""
        module, known = report.missing_module, self._stand_in_modules
        if not module or module in known or len(known) >= _MAX_STAND_INS:
            return False
        known.append(module)
        return True

    def _change_answer(self, scenario: Scenario, report: Report) -> bool:
        """Answers True from now on, if the script fails otherwise. Returns whether it changed."""
        if self.default_answer or scenario.flips_answers or not (report.error and report.questions):
            return False
        flipped = self.run(replace(scenario, flips_answers=True), adapt=True)
        self.default_answer = not flipped.error
        return self.default_answer

    def _request(self, scenario: Scenario, configured: dict[str, ConfigureResult]) -> Request:
        env = {name: value for name, value in scenario.env.items() if name != FORCED_OPTIONS}
        cuda = None
        if scenario.has_cuda:
            env = {"TORCH_CUDA_ARCH_LIST": str(REQUESTED_ARCHS), **env}
            cuda = scenario.cuda or self.torch.cudas[0]
        backend = self._pyproject.get("build-system", {}).get("build-backend", "")
        return Request(
            root=str(self.root),
            scratch=str(self._scratch),
            toolkit_folder=str(self.toolkit_folder),
            build_folder=str(self._scratch / "b"),
            name=self._project.name or "",
            version=_release_number(self._project.version),
            backend=backend,
            backend_settings=registry.backend_settings(backend, self._pyproject),
            torch=self.torch.version,
            cuda=cuda,
            gpu=(GPU_ARCH.major, GPU_ARCH.minor) if scenario.has_gpu else None,
            arch_codes=[arch.code for arch in REQUESTED_ARCHS.native],
            env=env,
            stand_in_modules=self._stand_in_modules,
            provided=list(scenario.provided),
            default_answer=self.default_answer != scenario.flips_answers,
            builds_wheel=scenario.builds_wheel,
            targets={source: result.targets for source, result in configured.items()},
        )

    def _configure(self, call: ConfigureCall, scenario: Scenario) -> ConfigureResult:
        call = replace(call, options=call.options + scenario.env.get(FORCED_OPTIONS, "").split())
        key = repr((call, scenario.has_cuda))
        if key not in self._configure_cache:
            build_system = registry.BUILD_SYSTEMS[call.build_system]
            env = call.env | {REQUEST_VARIABLE: self._request(scenario, {}).to_json()}
            try:
                self._toolchain.require(build_system)
                call = replace(call, env=env)
                result = build_system.configure(call, self._toolchain, scenario.has_cuda)
            except Unavailable as reason:
                result = ConfigureResult(error=str(reason))
            self._configure_cache[key] = result
        return self._configure_cache[key]


@contextlib.contextmanager
def start_simulator(root: Path, scratch: Path, limits: workspace.Limits) -> Iterator[Simulator]:
    root = root.resolve()
    command = _simulation_command(scratch / "libraries")
    stand_ins.write(scratch, python_script=f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    home = str(stand_ins.toolkit_folder(scratch))
    with subprocess.Popen(
        command,
        cwd=root,
        env={"HOME": home, "TMPDIR": home},
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        try:
            server = _Server(process, limits.script_seconds)
            yield Simulator(root, scratch, server, Toolchain(root, scratch, limits))
        finally:
            process.kill()  # what it has started ends with the sandbox
