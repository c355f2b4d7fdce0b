"""Configures a project with the real CMake, and repeats that until no error can be repaired."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from recipe_gen.discovery.build_systems import cmake_cache, cmake_repairs, cmake_reply, cmake_trace
from recipe_gen.discovery.build_systems.toolchain import (
    BuildSystem,
    Toolchain,
    Unavailable,
    last_line,
)
from recipe_gen.discovery.results import ConfigureResult, Env
from recipe_gen.discovery.simulation.protocol import ConfigureCall
from recipe_gen.model import toolkits

_OLDEST_VERSION = (3, 24)  # stand_ins.cmake is a dependency provider
_MAX_ATTEMPTS = 40
# The script's values for these name stand-ins.
_TOOL_OPTION = re.compile(
    r"-D(CMAKE_\w+_(COMPILER|LAUNCHER)|CMAKE_MAKE_PROGRAM|(?i:CUDA\w*_ROOT\w*)"
    r"|CUDA_NVCC_EXECUTABLE)\b"
)
_TURNS_OFF_PACKAGE_MANAGER = re.compile(r"(DISABLE|NO|SKIP)_(CONAN|VCPKG)")
# CMake learns of a GPU by running a program, or through `native` and FindCUDA's arch detection.
_GPU_QUERY = re.compile(
    r"(?i)execute_process|exec_program|try_run|source_runs|add_custom_(command|target)"
    r"|externalproject|nvidia-smi|native|select_nvcc_arch|detect_installed_gpus"
    r"|find_package\s*\(\s*(torch|caffe2)"
)


class _Attempt(NamedTuple):
    commands: list[cmake_trace.Command]
    options: list[str]
    error: str | None


def _require_version(toolchain: Toolchain) -> None:
    version = re.search(r"version (\d+)\.(\d+)", toolchain.versions["cmake"])
    if not version or (int(version[1]), int(version[2])) < _OLDEST_VERSION:
        major, minor = _OLDEST_VERSION
        raise Unavailable(f"With CMake {major}.{minor} or later, `init` would ask it.")


def _build_folder(source: Path, toolchain: Toolchain, has_cuda: bool) -> Path:
    # If a folder's CUDA compiler changed, CMake would start again without any of our options.
    parent = toolchain.scratch / ("cmake" if has_cuda else "cmake-cpu")
    return parent / re.sub(r"\W", "_", toolchain.relative(source))


def _as_options(defines: dict[str, str]) -> list[str]:
    return [f"-D{name}={value}" for name, value in defines.items()]


def _isolating_defines(toolchain: Toolchain, env: Env, has_cuda: bool) -> dict[str, str]:
    """With these, CMake finds the stand-ins, and not what this machine has installed."""
    defines = {
        "CMAKE_PROJECT_TOP_LEVEL_INCLUDES": str(Path(__file__).with_name("stand_ins.cmake")),
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "CMAKE_POLICY_DEFAULT_CMP0146": "OLD",  # keeps FindCUDA, unless the project gives it up
        "CMAKE_PREFIX_PATH": str(toolchain.prefix),
        "CMAKE_LIBRARY_PATH": str(toolchain.prefix / "libc"),
        "CMAKE_PROGRAM_PATH": env["PATH"].replace(os.pathsep, ";"),
        "CMAKE_FIND_USE_CMAKE_SYSTEM_PATH": "OFF",
        "CMAKE_FIND_USE_SYSTEM_ENVIRONMENT_PATH": "OFF",
        "CMAKE_FIND_USE_PACKAGE_REGISTRY": "OFF",
        "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
        "STAND_IN_PREFIX": str(toolchain.prefix),
        "STAND_IN_PYTHON": toolkits.DRAFT_PYTHON,
    }
    if has_cuda:
        defines["STAND_IN_CUDA"] = toolkits.DEFAULT_CUDAS[0]
        defines["CMAKE_CUDA_COMPILER"] = env["CUDACXX"]
    else:
        defines["STAND_IN_CUDA"] = ""
        defines["CMAKE_CUDA_COMPILER"] = "NOTFOUND"
        defines["CMAKE_DISABLE_FIND_PACKAGE_CUDA"] = "ON"
        defines["CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit"] = "ON"
    return defines


def _command_line(call: ConfigureCall, folder: Path, toolchain: Toolchain) -> list[str]:
    command = ["cmake", "-S", call.source, "-B", str(folder), "-Wno-dev", "--no-warn-unused-cli"]
    if shutil.which("ninja"):
        command.append("-GNinja")
    command += ["--trace-expand", "--trace-format=json-v1", f"--trace-redirect={toolchain.trace}"]
    return command + [option for option in call.options if not _TOOL_OPTION.match(option)]


def _configure_with_repairs(
    call: ConfigureCall, toolchain: Toolchain, has_cuda: bool, repairs: cmake_repairs.Repairs
) -> _Attempt:
    """Returns the last attempt."""
    root, source = toolchain.root, Path(call.source)
    folder = _build_folder(source, toolchain, has_cuda)
    env = toolchain.environment(call.env, has_cuda)
    command = _command_line(call, folder, toolchain)
    pretended_packages: set[str] = set()  # optional ones that the project would otherwise download
    for _ in range(_MAX_ATTEMPTS):
        defines = _isolating_defines(toolchain, env, has_cuda) | repairs.defines
        defines["STAND_IN_TARGETS"] = ";".join(sorted(repairs.targets))
        defines["STAND_IN_PACKAGES"] = ";".join(sorted(pretended_packages))
        status, log = toolchain.run(command + _as_options(defines), env)

        commands = cmake_trace.read(toolchain.trace, root)
        errors = cmake_repairs.errors_in(log, source, root)
        if toolchain.is_trace_full():
            errors += cmake_repairs.trace_overflow(commands, root)
        options = cmake_cache.options(folder, [root / f for f in cmake_trace.scripts(commands)])

        if new_packages := cmake_trace.downloaded_packages(commands) - pretended_packages:
            pretended_packages |= new_packages
            continue
        # A package manager that can be turned off is not worth repairing.
        if not status or any(map(_TURNS_OFF_PACKAGE_MANAGER.search, options)):
            break
        if not repairs.apply(errors, commands):
            break
    if not status:
        return _Attempt(commands, options, error=None)
    reason = errors[0].message if errors else last_line(log)
    return _Attempt(commands, options, f"CMake failed: {reason[:200]}".replace(f"{root}/", ""))


def _configure(call: ConfigureCall, toolchain: Toolchain, has_cuda: bool) -> ConfigureResult:
    _require_version(toolchain)
    source = Path(call.source)
    folder = _build_folder(source, toolchain, has_cuda)
    cmake_cache.clear(folder)
    cmake_reply.request(folder)
    repairs = cmake_repairs.Repairs(toolchain, has_cuda)
    try:
        commands, options, error = _configure_with_repairs(call, toolchain, has_cuda, repairs)
    finally:
        repairs.undo()

    packages = cmake_trace.required_packages(commands)
    result = ConfigureResult(
        packages=packages,
        optional_packages=cmake_trace.optional_packages(commands),
        missing_cuda_libraries=cmake_trace.cuda_libraries_among(packages),
        missing_files=repairs.missing_files,
        downloads=cmake_trace.downloads(commands),
        skipped_commands=list(repairs.skipped_commands.items()),
        options=options,
        scripts=cmake_trace.scripts(commands),
        needs_old_cmake=cmake_trace.needs_old_cmake(commands),
        error=error,
    )
    if error:
        return result
    model = cmake_reply.CodeModel(folder, source, toolchain)
    return replace(result, targets=model.targets(), embedded_kernels=model.embedded_kernels())


BUILD_SYSTEM = BuildSystem(
    name="cmake",
    configure=_configure,
    generators=("ninja", "make"),
    backend="scikit_build_core.build",
    backend_table="scikit-build",
    build_requirements=("cmake", "make"),  # conda's builders ask CMake for Makefiles
    gpu_query=_GPU_QUERY,
)
