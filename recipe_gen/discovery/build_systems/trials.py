"""Runs a project's build in made-up worlds, and reads back what it would make in each."""

import contextlib
import dataclasses
import glob
import importlib.util
import json
import os
import re
import select
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipe_gen.discovery.build_systems import cmake, meson, toolchain
from recipe_gen.discovery.findings import (
    STAND_INS,
    Call,
    Configured,
    Extension,
    Limits,
    Outcome,
    Settings,
    Wish,
)
from recipe_gen.discovery.simulation import WORLD_VARIABLE
from recipe_gen.errors import InputError
from recipe_gen.model.toolkits import TorchBuild

# What each run is asked for. Flags that name other archs are the project's own.
ARCHS = ("6.0", "7.0", "7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "12.0")
GPU = (9, 0)
# In a world's environment: options that reach CMake without the project's script.
FORCED_OPTIONS = "CMAKE_TOOLCHAIN_FILE"
_LIBRARIES = ("packaging", "setuptools", "_distutils_hack")
_TOOLS = {"cmake": cmake.configure, "meson": meson.configure}
_MAX_STAND_INS = 30


@dataclass(frozen=True)
class World:
    env: Mapping[str, str] = field(default_factory=dict)
    gpu: tuple[int, int] | None = None
    has_cuda: bool = True
    cuda: str | None = None  # the version of nvcc and of torch's CUDA, if not the stage's
    is_whole: bool = False  # all of the wheel's commands run, to show what they download
    is_dry: bool = False  # it ends where CMake or meson would start
    doubts: bool = False  # what no stand-in knows gets the other answer
    granted: tuple[Wish, ...] = ()


def _extension(row: dict[str, Any]) -> Extension:
    if "file" in row:
        row["name"] = re.sub(r"[^\w.]", "_", row["file"].partition(".so")[0].replace("/", "."))
        row["name"] = re.sub(r"\.(cpython\w*|abi3)$", "", row["name"])
    return Extension(**row)


def _outcome(line: bytes) -> Outcome:
    if not line.strip():
        return Outcome(error="setup.py: it ended its own process")
    row = json.loads(line)
    extensions = {e.name: e for e in map(_extension, row.pop("extensions", []))}
    calls = [Call(**call) for call in row.pop("calls", [])]
    return Outcome(**row, extensions=list(extensions.values()), calls=calls)


def _library_folder(folder: Path) -> list[str]:
    """Holds all that a rehearsal may import. Gives the command that starts one."""
    folder.mkdir()
    (folder / "_rehearsal").symlink_to(Path(__file__).parents[1] / "simulation")
    for name in _LIBRARIES:
        spec: Any = importlib.util.find_spec(name)
        package = os.path.dirname(spec.origin)
        for path in [package, *glob.glob(f"{glob.escape(package)}-*-info")]:
            (folder / os.path.basename(path)).symlink_to(path)
    code = f"import sys; sys.path.append({str(folder)!r}); import _rehearsal.__main__"
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", code]


class Stage:
    """A scratch copy of a project, and the stand-ins that its build has turned out to need."""

    def __init__(
        self,
        root: Path,
        scratch: Path,
        settings: dict[str, Any],
        torch: TorchBuild,
        limits: Limits,
    ):
        self.time_limit = limits.script_seconds
        self.root, self.scratch, self.torch = root.resolve(), scratch, torch
        self.home = scratch / STAND_INS / "cuda"
        self.command = _library_folder(scratch / "libraries")
        self.toolchain = toolchain.Toolchain(self.root, scratch, limits)
        python = f'#!/bin/sh\nexec {shlex.join(self.command)} "$@"\n'
        toolchain.stock(self.home, self.toolchain.prefix, python)
        places = {"root": self.root, "scratch": scratch, "home": self.home, "build": scratch / "b"}
        self.settings = {**settings, **{k: str(v) for k, v in places.items()}, "archs": ARCHS}
        self.configured: dict[str, Configured] = {}
        self.guess = False  # the answer to what no stand-in knows
        self.server: subprocess.Popen[bytes] | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator["Stage"]:
        with subprocess.Popen(
            self.command,
            cwd=self.root,
            env={"HOME": str(self.home), "TMPDIR": str(self.home)},
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as self.server:
            try:
                yield self
            finally:
                self.server.kill()  # what it has started ends with the sandbox

    def _request(self, world: World) -> dict[str, Any]:
        archs = {"TORCH_CUDA_ARCH_LIST": ";".join(ARCHS)} if world.has_cuda else {}
        env = {name: value for name, value in world.env.items() if name != FORCED_OPTIONS}
        cuda = (world.cuda or self.torch.cudas[0]) if world.has_cuda else None
        own = {"env": archs | env, "cuda": cuda, "torch": self.torch.version}
        return {**vars(world), **self.settings, **own, "guess": self.guess != world.doubts}

    def _perform(self, request: dict[str, Any]) -> Outcome:
        server: Any = self.server
        with open(server.stdin.fileno(), "w", closefd=False) as requests:
            print(json.dumps(request), file=requests)
        said, deadline = b"", time.monotonic() + self.time_limit
        while not (said == b"\n" or said.endswith(b"\n\n")):
            if not select.select([server.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
                raise InputError(
                    f"setup.py did not finish in {self.time_limit} s. Write the manifest by hand."
                )
            if not (more := server.stdout.read(2**20)):
                raise InputError(
                    "setup.py ended the process that runs it. Write the manifest by hand."
                )
            said += more
        return _outcome(said)

    def _configure(self, call: Call, world: World) -> Configured:
        forced = world.env.get(FORCED_OPTIONS, "").split()
        call = dataclasses.replace(call, options=call.options + forced)
        if (key := repr((call, world.has_cuda))) not in self.configured:
            env: Settings = {WORLD_VARIABLE: json.dumps(self._request(world))}
            try:
                self.configured[key] = _TOOLS[call.tool](call, self.toolchain, world.has_cuda, env)
            except toolchain.Unavailable as reason:
                self.configured[key] = Configured(error=str(reason))
        return self.configured[key]

    def run(self, world: World, learns: bool = False) -> Outcome:
        """If it `learns`, a module gets a stand-in once its absence has ended the run."""
        configured: dict[str, Configured] = {}
        stand_ins = self.settings["stand_ins"]
        while True:
            answers = {source: own.targets for source, own in configured.items()}
            outcome = self._perform({**self._request(world), "answers": answers})
            is_new = outcome.missing and outcome.missing not in stand_ins
            if learns and is_new and len(stand_ins) < _MAX_STAND_INS:
                stand_ins.append(outcome.missing)
                continue
            if learns and outcome.error and outcome.questions and not (self.guess or world.doubts):
                self.guess = not self.run(dataclasses.replace(world, doubts=True), learns).error
                if self.guess:  # the script insists on it, so a working build has it
                    continue
            error = outcome.error
            if outcome.is_waiting and not world.is_dry:
                call = outcome.calls[-1]
                configured[call.source] = self._configure(call, world)
                if not (error := configured[call.source].error):
                    continue
            return dataclasses.replace(outcome, error=error, configured=list(configured.values()))
