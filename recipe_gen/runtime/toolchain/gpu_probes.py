"""Answers a build's questions about the GPU from the target, not from the machine."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..cmdline import calls
from ..cmdline.calls import Option, option
from .context import ON_WINDOWS, PACKAGE, capability, digest, folder, mirror, note, script, settings

_NAME = "Declared target"
_ASKS = re.compile(rb"\b(cudaGetDevice(Count|Properties)|cudaDeviceGetAttribute|cuDeviceGet)\b")
_WORKS = re.compile(rb"<<<|\bcuda(Malloc|Launch)|\bcu(MemAlloc|Launch)")
_ARCH_PROGRAMS = {"__nvcc_device_query": "{}{}", "nvptx-arch": "sm_{}{}"}


def _gpu_header() -> Path:
    return folder() / PACKAGE / "toolchain" / "gpu.h"


def _tell_arch(major: int, minor: int) -> None:
    note(f"answered a question about the GPU's arch with {major}.{minor}")


def answered(call: list[Option]) -> list[Option]:
    """A program that asks for the GPU and does not use it is compiled with gpu.h."""
    files = [Path(file) for file in calls.sources(call) if os.path.isfile(file)]
    text = b"".join(file.read_bytes() for file in files)
    asks = _ASKS.search(text) and re.search(rb"\bmain\s*\(", text) and not _WORKS.search(text)
    # CMake learns from this file, and from a header of its own, what `native` means.
    if not (asks or any(file.name == "CMakeCUDACompilerABI.cu" for file in files)):
        return call
    note("compiled a program that asks for the GPU so that it is answered")
    call = [*call, option("-include", str(_gpu_header()))]
    driver_calls = set(re.findall(rb"\b(cu[A-Z]\w+)\s*\(", text))
    header = _gpu_header().read_bytes()
    if driver_calls and calls.links(call) and all(b"(%b," % f in header for f in driver_calls):
        call = [own for own in call if (own.name, own.value) != ("-l", "cuda")]
        call += [option("-D", "DECLARED_DRIVER"), option("-l", "dl")]
    return call


def prepare(ours: Path, target: Mapping[str, Any], env: dict[str, str]) -> None:
    # A real GPU must not count either. On Windows, an empty variable is an unset one.
    env["CUDA_VISIBLE_DEVICES"] = "-1" if ON_WINDOWS else ""
    if target["archs"]:
        env["RECIPE_GEN_GPU"] = "{}{}".format(*capability())  # for gpu.h
        for name in ("nvidia-smi", *_ARCH_PROGRAMS):
            for place in (ours / "bin", ours / "cuda" / "bin"):
                script(place / name, "toolchain.gpu_probes", name)
        return
    if target["amd_archs"]:
        from . import rocm  # which only a recipe for those GPUs carries

        rocm.answer_probes(ours, env)
    # Another variant must not find the machine's own toolkit.
    for name in ("CUDA_HOME", "CUDA_PATH", "CUDACXX"):
        env.pop(name, None)
    if ON_WINDOWS:
        from . import windows

        windows.hide_nvcc(env)
        return
    path, hidden = env.get("PATH", os.defpath).split(os.pathsep), ("nvcc", "nvidia-smi")
    for index, entry in enumerate(path):
        if any(Path(entry, name).exists() for name in hidden):
            path[index] = str(ours / "path" / digest(os.path.abspath(entry)))
            mirror(Path(entry).absolute(), Path(path[index]), lambda name: name not in hidden)
    env["PATH"] = os.pathsep.join(path)


def main(name: str, *arguments: str) -> int:
    """Stands in for a program that lists the GPUs."""
    note(f"answered {name}")
    if name in _ARCH_PROGRAMS:
        print(_ARCH_PROGRAMS[name].format(*capability()))
        return 0
    text = " ".join(arguments)
    query = re.search(r"--query-gpu[= ](\S+)", text)
    if not query:
        print(f"GPU 0: {_NAME}" + ("" if arguments else f"   CUDA Version: {settings()['cuda']}"))
        return 0
    answers = {
        "compute_cap": "{}.{}".format(*capability()),
        "name": _NAME,
        "index": "0",
        "count": "1",
    }
    fields = query[1].split(",")
    if "compute_cap" in fields:
        _tell_arch(*capability())
    if "noheader" not in text:
        print(", ".join(fields))
    print(", ".join(answers.get(field, "[N/A]") for field in fields))
    return 0


def _patch_torch(torch: Any) -> None:
    if settings()["archs"] and torch.version.cuda:
        (major, minor), name = capability(), _NAME
    elif settings()["amd_archs"] and torch.version.hip:
        from . import rocm

        (major, minor), name = rocm.torch_answers(settings())
    else:
        return
    gpu = SimpleNamespace(name=_NAME, major=major, minor=minor, gcnArchName=name)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "is_bf16_supported": major >= 8,
        "get_device_name": _NAME,
        "get_device_capability": (major, minor),
        "get_device_properties": gpu,
    }

    def answering(name: str) -> Any:
        def answer(*_: Any, **__: Any) -> Any:
            if name in ("get_device_capability", "get_device_properties"):
                _tell_arch(major, minor)
            else:
                note(f"answered torch.cuda.{name}() with {answers[name]}")
            return answers[name]

        return answer

    for name in answers:
        setattr(torch.cuda, name, answering(name))


HOOKS = {"torch": _patch_torch}
