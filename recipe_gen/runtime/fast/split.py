"""Splits a compile into the steps that it stands for. nvcc lists its own in a dry run."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..cmdline import calls
from ..cmdline.calls import INPUT, Option, flat_words, has, only, values, without
from ..toolchain.real_compiler import RealCompiler
from . import depfile, gcc, origins, safe_flags
from .safe_flags import NotKnownSafe
from .system import capture

_DEVICE_TOOLS = ("cudafe++", "cicc", "ptxas", "fatbinary")


class Steps(NamedTuple):
    source: str
    output: str
    scratch: str  # the folder for every file between the two
    env: dict[str, str]

    preprocess_lines: list[str]  # nvcc's calls of the preprocessor, as lines of shell
    device_tools: list[list[str]]  # nvcc's calls of _DEVICE_TOOLS
    host_line: str  # the last step, which makes the object, as a line of shell

    host_command: list[str]  # the host compiler, and its flags that matter after preprocessing
    host_fingerprint: list[str]
    prefix_maps: list[str]  # the project's own -ffile-prefix-map and its kin
    include_roots: list[str]  # that the call and the environment name
    library_folders: dict[str, int]  # the real folders of installed headers, each with its origin


def _is_single_compile(call: Sequence[Option]) -> bool:
    """Whether it compiles one C++ or CUDA file to a named object."""
    files = values(call, INPUT)
    return (
        len(files) == 1
        and files[0].endswith((".cu", ".cpp", ".cc", ".cxx"))
        and set(values(call, "-x")) <= {"c++", "cu"}
        and has(call, "-c", "-dc", "-dw")
        and len(values(call, "-o")) == 1
        and not has(call, *calls.ONE_ARCH)
    )


def _dry_run_nvcc(
    nvcc: RealCompiler, call: Sequence[Option], scratch: str
) -> tuple[list[str], dict[str, str]]:
    """nvcc's steps as lines of shell, and their environment. There are none if nvcc fails."""
    env = dict(nvcc.env)
    added = f"{env.get('NVCC_PREPEND_FLAGS', '')} {env.get('NVCC_APPEND_FLAGS', '')}"
    safe_flags.check_nvcc_flags([*call, *calls.parse(added.split(), is_nvcc=True)])
    words = calls.to_words(without(call, "-t"), is_nvcc=True, scratch=scratch)
    result = capture([*nvcc.command, *words, "--dryrun", "--keep", f"--keep-dir={scratch}"], env)
    if result.returncode:
        return [], env
    lines = []
    for line in os.fsdecode(result.messages).splitlines():
        if assignment := re.fullmatch(r"#\$ (\w+)=(.*)", line):
            env[assignment[1]] = assignment[2]
        elif line.startswith("#$ "):
            lines.append(line[len("#$ ") :])
        else:
            print(line, file=sys.stderr)  # such as a warning about an old arch
    return lines, env


def _device_tools(
    lines: Sequence[str], host_compiler: str, env: Mapping[str, str]
) -> list[list[str]]:
    """Those of nvcc's steps that are not the host compiler's preprocessing."""
    tools = []
    for line in lines:
        program, *arguments = shlex.split(line)
        if program == host_compiler and "-E" in arguments:
            continue
        if os.path.basename(program) not in _DEVICE_TOOLS or "-lto" in arguments:
            raise NotKnownSafe(f"nvcc's step {os.path.basename(program)} is not known to be safe")
        tools.append([program.replace("$CICC_PATH", env.get("CICC_PATH", "")), *arguments])
    return tools


def _include_roots(host_call: Sequence[Option], env: Mapping[str, str]) -> list[str]:
    roots = values(host_call, "-I", "-isystem", "-iquote", "-idirafter")
    for variable in gcc.INCLUDE_VARIABLES:
        roots += filter(None, env.get(variable, "").split(os.pathsep))
    return roots


def split_call(compiler: RealCompiler, call: list[Option], scratch: str) -> Steps | None:
    """None for a call that is no single compile. Raises NotKnownSafe if it must not be split."""
    if not _is_single_compile(call):
        return None
    safe_flags.check_environment(compiler.env)
    into_scratch = [*without(call, "-o", *depfile.FLAGS), calls.option("-o", f"{scratch}/out.o")]
    if compiler.is_nvcc:
        lines, env = _dry_run_nvcc(compiler, into_scratch, scratch)
    else:
        lines = [shlex.join([*compiler.command, *flat_words(into_scratch)])]
        env = dict(compiler.env)
    if not lines:
        return None

    *earlier_lines, host_line = lines
    host_compiler, *host_arguments = shlex.split(host_line)
    host_call = calls.parse(host_arguments, is_nvcc=False)
    if len(values(host_call, INPUT)) != 1:
        raise NotKnownSafe(f"{host_compiler} is not a compiler with one input")
    host_flags = safe_flags.gcc_compile_flags(host_call)
    host_fingerprint = gcc.fingerprint(host_compiler, host_flags, env)
    include_roots = _include_roots(host_call, env)
    sysroot = flat_words(only(host_call, "--sysroot", "-isysroot"))
    system_roots = gcc.system_include_roots(host_compiler, sysroot, env)
    return Steps(
        source=values(call, INPUT)[0],
        output=values(call, "-o")[0],
        scratch=scratch,
        env=env,
        preprocess_lines=[line for line in earlier_lines if shlex.split(line)[0] == host_compiler],
        device_tools=_device_tools(earlier_lines, host_compiler, env),
        host_line=host_line,
        host_command=[host_compiler, *host_flags],
        host_fingerprint=host_fingerprint,
        prefix_maps=flat_words(only(host_call, *safe_flags.PREFIX_MAPS)),
        include_roots=include_roots,
        library_folders=origins.library_folders(system_roots, include_roots),
    )
