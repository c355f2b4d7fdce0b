"""Runs a build."""

import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from op_builder import cuda_license, jobs, plan, sources, target, toolchain
from op_builder.errors import BuildError, first_error
from op_builder.sources import Source
from op_builder.target import Target
from op_builder.toolchain import Toolchain

CSRC = Path(__file__).resolve().parent.parent / "csrc"
_INSTALLED_RECORD = "share/dsops/build.json"
_TOOLKITS = {"cuda": "CUDA", "rocm": "ROCm"}


def _run(command: list[str], folder: Path, env: Mapping[str, str]) -> None:
    log = []
    with subprocess.Popen(
        command,
        cwd=folder,
        env={**env, "NINJA_STATUS": "[%f/%t] "},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as ninja:
        for line in ninja.stdout or ():
            print(line, end="", flush=True)
            log.append(line)
    if ninja.returncode:
        raise BuildError(first_error("".join(log)))


def _ninja(
    steps: list[str], folder: Path, env: Mapping[str, str], tools: Toolchain, csrc: Path
) -> None:
    command, text = [tools.ninja, "-j", str(jobs.count(env))], plan.ninja_text(steps)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "csrc").unlink(missing_ok=True)
    (folder / "csrc").symlink_to(csrc.resolve())
    (folder / "build.ninja").write_text(text, encoding="utf-8")
    _run(command, folder, env)


def _libraries(
    wanted: Target, tools: Toolchain, kernels: Sequence[Source]
) -> tuple[list[str], dict[str, Any]]:
    """The steps that build them, and a record of how."""
    backends = plan.backends(wanted.backend)
    steps = [step for name in backends for step in plan.library_steps(name, kernels, wanted, tools)]
    return steps, {
        "backend": wanted.backend,
        "toolkit": tools.gpu and f"{_TOOLKITS[wanted.backend]} {tools.gpu.version}",
        "archs": [str(arch) for arch in wanted.archs],
        "has_hopper_kernels": plan.has_hopper_kernels(wanted, tools),
        "libraries": {
            name: {
                "flags": [*plan.kernel_flags(name, wanted), plan.rounding(name, False)],
                "quantizer": plan.rounding(name, True),
            }
            for name in backends
        },
    }


def _write(record: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


def _installed(prefix: Path, env: Mapping[str, str]) -> dict[str, Any]:
    if not (path := prefix / _INSTALLED_RECORD).is_file():
        raise BuildError(
            f"DSOPS_LIBRARY_PREFIX is {prefix}, which has no {_INSTALLED_RECORD}. Install libdsops "
            "there with `python -m op_builder PREFIX`, or unset it to build the kernels too."
        )
    record = dict(json.loads(path.read_text(encoding="utf-8")))
    if (named := target.named_backend(env)) not in ("", record["backend"]):
        raise BuildError(
            f"DSOPS_BACKEND is {named}, and the libdsops in {prefix} is for {record['backend']}"
        )
    return record


def install_library(folder: Path, env: Mapping[str, str], prefix: Path) -> None:
    """Builds in `folder`, with no use of Python's headers."""
    wanted = target.from_environment(env)
    tools = toolchain.find(wanted, env, for_python=False)
    steps, record = _libraries(wanted, tools, sources.find(CSRC))
    for name in ("lib", "include", "share/dsops"):
        (prefix / name).mkdir(parents=True, exist_ok=True)
    _ninja(steps, folder, env, tools, CSRC)
    for name in map(plan.library, record["libraries"]):
        installed, link = prefix / name, prefix / name.removesuffix(".0")
        installed.unlink(missing_ok=True)  # a running process may have it mapped
        shutil.copy(folder / name, installed)
        link.unlink(missing_ok=True)
        link.symlink_to(installed.name)
    shutil.copy(CSRC / "dsops.h", prefix / "include")
    _write(record, prefix / _INSTALLED_RECORD)


def runtime_license(env: Mapping[str, str]) -> Path | None:
    """NVIDIA's licence, if the files that `build` returns will hold the CUDA runtime."""
    if env.get("DSOPS_LIBRARY_PREFIX") or target.named_backend(env) != "cuda":
        return None
    gpu = toolchain.find(target.from_environment(env), env, for_python=True).gpu
    assert gpu
    return cuda_license.find(Path(gpu.libraries[0]), gpu.version, env)


def build(
    folder: Path, env: Mapping[str, str], kernels: Sequence[Source] = (), csrc: Path = CSRC
) -> list[Path]:
    """Builds the Python package's files in `folder`, reusing what is current, and returns them.

    Those are the shims and, unless DSOPS_LIBRARY_PREFIX names installed ones, the libraries.
    """
    prefix = Path(given).resolve() if (given := env.get("DSOPS_LIBRARY_PREFIX")) else None
    wanted = target.host_only(env) if prefix else target.from_environment(env)
    tools = toolchain.find(wanted, env, for_python=True)
    assert tools.python
    steps: list[str]
    files: list[str]
    if prefix:
        steps, record, files = [], _installed(prefix, env), []
    else:
        steps, record = _libraries(wanted, tools, kernels or sources.find(csrc))
        files = list(map(plan.library, record["libraries"]))
    for backend in record["libraries"]:
        steps += plan.shim_steps(backend, prefix, wanted, tools, tools.python)
        files.append(plan.shim(backend, tools.python))
    _ninja(steps, folder, env, tools, csrc)
    _write(record, folder / "_build.json")
    return [folder / name for name in ("_build.json", *files)]
