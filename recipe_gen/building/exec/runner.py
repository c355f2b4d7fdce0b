"""Runs any build command under the forced toolchain."""

import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from recipe_gen.building.exec import wheels
from recipe_gen.building.exec.command_line import CommandLine
from recipe_gen.errors import InputError
from recipe_gen.formats import runtime_files
from recipe_gen.model import (
    archs,
    environment,
    loading,
    manifest,
    matrix,
    modules,
    targets,
    toolkits,
)
from recipe_gen.model.conditions import ALWAYS, NEVER, Condition, Entry, Term, rewritten
from recipe_gen.model.entries import Expand
from recipe_gen.model.manifest import Floors, Module, Switches, Waiver
from recipe_gen.model.toolkits import Toolkit, Torch
from recipe_gen.model.variant import Variant
from recipe_gen.runtime.toolchain.compilers import find_nvcc
from recipe_gen.runtime.toolchain.context import KEEP_VARIABLE
from recipe_gen.runtime.toolchain.rocm import find_hipcc
from recipe_gen.urls import hide_credentials

_PLATFORM = "linux-aarch64" if os.uname().machine == "aarch64" else "linux-64"
# A wheel in these caches may have been built for any arch, and nothing in its name says which.
_NO_WHEEL_CACHES = {"PIP_NO_CACHE_DIR": "1", "UV_NO_CACHE": "1"}


@dataclass(frozen=True)
class Request:
    command: list[str]
    cuda: str | None = None  # the release that nvcc has to be
    rocm: str | None = None  # likewise for hipcc. With it, the build is for AMD's GPUs.
    archs: str | None = None
    torch: str | None = None
    fast: bool = False
    audit: bool = True


def _toolkit(declared: str | None) -> Toolkit:
    wanted = None if declared is None else toolkits.toolkit(declared)
    nvcc = find_nvcc(os.environ)
    if nvcc is None:
        raise InputError("no nvcc was found. Put the CUDA toolkit's bin on PATH, or set CUDA_HOME.")
    said = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    if not (found := re.search(r"release (\d+\.\d+)", said)):
        raise InputError(f"{nvcc} --version names no CUDA release. Point CUDA_HOME at a toolkit.")
    if wanted and found[1] != wanted.version:
        raise InputError(
            f"{nvcc} is CUDA {found[1]}, not {wanted.version}. "
            f"Point CUDA_HOME at a {wanted.version} toolkit, or pass --cuda {found[1]}."
        )
    return toolkits.toolkit(found[1])


def _torch(declared: str | None, path: list[str]) -> Torch | None:
    if declared is not None:
        return toolkits.torch(declared)
    installed = next(iter(importlib.metadata.distributions(name="torch", path=path)), None)
    return toolkits.torch(".".join(installed.version.split(".")[:2])) if installed else None


class _Project(typing.NamedTuple):
    switches: Switches
    floors: Floors = Floors.model_construct()
    keep_floor: bool = True
    rocm_archs: str | None = None
    modules: Sequence[Module] = ()
    waivers: Sequence[Waiver] = ()
    name: str | None = None


def _project() -> _Project:
    """What the current folder's manifest says, or else what its setup.py shows."""
    if Path(manifest.FILE_NAME).is_file():
        given = loading.load(Path(manifest.FILE_NAME))
        keep_floor = environment.keeps_floor(given.floors, given.modules)
        rocm_archs = given.matrix.rocm_archs
        return _Project(
            given.switches,
            given.floors,
            keep_floor,
            rocm_archs,
            given.modules,
            given.waivers,
            given.package.name,
        )
    from recipe_gen.discovery.static.scan import download_switches

    own = download_switches(Path("setup.py")) if Path("setup.py").is_file() else {}
    forcing = {"FORCE_CUDA": "1", **own}  # torch's extensions call ROCm CUDA too
    return _Project(Switches.model_validate({"cuda": forcing, "rocm": forcing}))


def _cuda_variant(request: Request, project: _Project, path: list[str]) -> Variant:
    toolkit, floors = _toolkit(request.cuda), project.floors
    matrix.check_floor("CUDA", toolkit.version, floors.cuda)
    limits = targets.Limits(
        toolkit, _PLATFORM, _torch(request.torch, path), matrix.arch_floor(floors)
    )
    chosen = targets.choose(limits, None if request.archs is None else archs.parse(request.archs))
    return Variant(_PLATFORM, toolkit.pinning, toolkit, chosen)


def _rocm_variant(request: Request, project: _Project) -> Variant:
    chosen = archs.parse_amd(request.archs or project.rocm_archs or "")
    wanted, hipcc = toolkits.short(str(request.rocm), "ROCm"), find_hipcc(os.environ)
    if hipcc is None:
        raise InputError("no hipcc was found. Put ROCm's bin on PATH, or set ROCM_PATH.")
    # With no arch, hipcc would ask the machine for one.
    ask, env = (
        [hipcc, f"--offload-arch={chosen[0]}", "--version"],
        os.environ | {"HIP_PLATFORM": "amd"},
    )
    said = subprocess.run(ask, env=env, capture_output=True, text=True, check=False).stdout
    if not (found := re.search(r"HIP version: (\d+\.\d+)", said)):
        raise InputError(f"{hipcc} --version names no ROCm release. Point ROCM_PATH at one.")
    if found[1] != wanted:
        raise InputError(
            f"{hipcc} is ROCm {found[1]}, not {wanted}. "
            f"Point ROCM_PATH at ROCm {wanted}, or pass --rocm {found[1]}."
        )
    return Variant(_PLATFORM, toolkits.cpu_pinning(), amd_archs=chosen)


def _here(term: Term) -> Condition:
    """What a conda builder would settle. Nothing is cross-built, and variant keys are variables."""
    if term.subject == "python":
        low, high = term.span
        return ALWAYS if low <= sys.version_info[:2] < high else NEVER
    return ALWAYS if term.operator and os.environ.get(term.subject) == term.value else NEVER


class _Variable(typing.NamedTuple):
    value: str
    shown: str  # a value from the user's environment may be a secret, so it is never printed


def _exported(switches: Switches, variant: Variant) -> dict[str, _Variable]:
    """The user's value of a switch stands, unless the switch adds to it. Arch lists are ours."""
    prefix = os.environ.get("CONDA_PREFIX", sys.prefix)
    known = {"PREFIX": prefix, "BUILD_PREFIX": prefix, "SRC_DIR": os.getcwd(), **os.environ}
    shared = [(name, Entry(value)) for name, value in environment.shared(switches).items()]
    lists, exported = environment.arch_lists(switches, variant), {}
    for name, entry in [*shared, *environment.variables(switches, variant)]:
        if rewritten(entry.when, _here) != ALWAYS:
            continue
        value = entry.value
        adds = isinstance(value, Expand) and value.extends_variable
        if name in os.environ and name not in lists and not adds:
            exported[name] = _Variable(os.environ[name], f"${name}")
        elif isinstance(value, Expand):
            exported[name] = _Variable(value.value(known), hide_credentials(value.template))
        else:
            exported[name] = _Variable(value, hide_credentials(value))
        known[name] = exported[name].value
    return exported


def _audit(words: list[str], start: int, copies: Path, project: _Project, variant: Variant) -> int:
    """`start` is a file time, in ns. The wrappers have put each library they linked in `copies`."""
    from recipe_gen.audit.declared import DeclaredModules
    from recipe_gen.audit.promises import Promises
    from recipe_gen.building.exec import installs, outputs, results, verdict

    declared = DeclaredModules(
        form
        for module in project.modules
        if module.variants in ("all", variant.backend) and not module.left_out
        for form in modules.forms(module, variant)
    )
    promises = Promises("exec", variant.targets, declared, allows_own_archs=True)
    command = CommandLine(words)
    # The Python is asked again, as the command may have made a folder that it now searches.
    installed = installs.find(command, wheels.python_path(words), start)
    left_behind = results.read(command, outputs.find(command, start, copies), installed)
    is_ok, text = verdict.judge(command, left_behind, promises, project.waivers, project.name)
    print(text, file=sys.stderr)
    return int(not is_ok)


def _check_program(name: str) -> None:
    if assignment := re.match(r"(\w+)=", name):
        raise InputError(
            f"the command starts by setting {assignment[1]}, and not with a program. "
            "Set it before recipe-gen, or start the command with `env`."
        )
    if not shutil.which(name):
        raise InputError(f"{hide_credentials(name)} is not a program on PATH.")


def run(request: Request) -> int:
    """Gives the command's exit code, or 1 if what it built fails the audit."""
    command = request.command
    _check_program(command[0])
    project, path = _project(), wheels.python_path(command)
    is_cuda = request.rocm is None
    variant = _cuda_variant(request, project, path) if is_cuda else _rocm_variant(request, project)
    switches = project.switches
    exported = _exported(switches, variant)
    title = f"CUDA {variant.key}:" if variant.toolkit else f"ROCm {request.rocm}:"
    print(title, *(f"{name}={each.shown}" for name, each in exported.items()), file=sys.stderr)
    env = _NO_WHEEL_CACHES | os.environ | {name: each.value for name, each in exported.items()}
    if is_cuda:
        libraries, variables = wheels.lent(str(find_nvcc(env)), variant.key, path, env)
        env |= variables
        if libraries:
            print(f"From NVIDIA's wheels: {', '.join(libraries)}", file=sys.stderr)
    parts = [*manifest.FORCING_PARTS, "fast"] if request.fast else list(manifest.FORCING_PARTS)
    settings = environment.forcing(parts, switches, variant, project.keep_floor)
    with tempfile.TemporaryDirectory(prefix="recipe-gen-") as scratch:
        # The same code as in a recipe, run as a build script runs it.
        data_file = Path(scratch, "runtime.json")
        data_file.write_text(json.dumps({"forcing": {variant.key: settings}}), encoding="utf-8")
        launcher = [sys.executable, "-B", str(runtime_files.SOURCE), "force"]
        launcher += [str(data_file), variant.key]
        start, linked = Path(scratch).stat().st_mtime_ns, Path(scratch, "linked")
        if request.audit:
            env[KEEP_VARIABLE] = str(linked)
        with subprocess.Popen([*launcher, *command], env=env) as process:
            while process.returncode is None:
                with contextlib.suppress(KeyboardInterrupt):  # the command gets it too
                    process.wait()
        status = process.returncode
        if status or not request.audit:
            return status if status >= 0 else 128 - status
        return _audit(command, start, linked, project, variant)
