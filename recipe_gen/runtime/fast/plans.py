"""Takes a compile apart into the steps that it stands for. nvcc gives its own in a dry run."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..cmdline import calls
from ..cmdline.calls import Option, values, without
from . import gcc, jobs, origins, safe_flags
from .safe_flags import NotKnownSafe

_DEPENDENCIES = {
    *("-MD", "-MMD", "-MF", "-MT", "-MQ", "-MP", "--generate-dependency-targets"),
    *("--generate-dependencies-with-compile", "--generate-nonsystem-dependencies-with-compile"),
}
TOOLS = ("cudafe++", "cicc", "ptxas", "fatbinary")


class Plan(NamedTuple):
    source: str
    output: str
    env: dict[str, str]
    preprocessing: list[str]  # lines of shell
    tools: list[list[str]]
    host: str  # a line of shell
    includes: list[str]  # the include roots that the call and the environment name
    libraries: dict[str, int]  # the real folders of installed headers, each with its origin
    host_flags: list[str]  # the compiler, and its flags that matter after preprocessing
    prefix_maps: list[str]  # the project's own -ffile-prefix-map and its kin
    fingerprint: list[str]  # of the host compiler


def _nvcc_plan(words: list[str], env: dict[str, str], scratch: str) -> list[str]:
    lines = []
    said = jobs.call([*words, "--dryrun", "--keep", f"--keep-dir={scratch}"], env=env)
    for line in os.fsdecode(said.stderr).splitlines() if not said.returncode else ():
        if setting := re.fullmatch(r"#\$ (\w+)=(.*)", line):
            env[setting[1]] = setting[2]
        elif line.startswith("#$ "):
            lines.append(line[3:])
        else:
            print(line, file=sys.stderr)  # such as a warning about an old arch
    return lines


def _is_one_compile(call: Sequence[Option]) -> bool:
    """Whether it compiles one C++ or CUDA file to a named object."""
    files = values(call, calls.INPUT)
    return (
        len(files) == 1
        and files[0].endswith((".cu", ".cpp", ".cc", ".cxx"))
        and set(values(call, "-x")) <= {"c++", "cu"}
        and bool(values(call, "-c", "-dc", "-dw"))
        and len(values(call, "-o")) == 1
        and not values(call, *calls.ONE_ARCH)
    )


def _device_tools(lines: Sequence[str], compiler: str, env: Mapping[str, str]) -> list[list[str]]:
    """Those of nvcc's steps that are not the host compiler's preprocessing."""
    tools = []
    for line in lines:
        program, *arguments = shlex.split(line)
        if program == compiler and "-E" in arguments:
            continue
        if os.path.basename(program) not in TOOLS or "-lto" in arguments:
            raise NotKnownSafe(f"nvcc's step {os.path.basename(program)} is not known to be safe")
        tools.append([program.replace("$CICC_PATH", env.get("CICC_PATH", "")), *arguments])
    return tools


def _words(options: Sequence[Option], *names: str) -> list[str]:
    return [word for option in options if option.name in names for word in option.words]


def plan(
    command: Sequence[str], call: list[Option], is_nvcc: bool, env: Mapping[str, str], scratch: str
) -> Plan | None:
    """None for a call that is no single compile. Raises NotKnownSafe if it must not be split."""
    if not _is_one_compile(call):
        return None
    source, output, env = values(call, calls.INPUT)[0], values(call, "-o")[0], dict(env)
    safe_flags.check_environment(env)
    call = [*without(call, "-o", *_DEPENDENCIES), calls.option("-o", f"{scratch}/out.o")]
    if is_nvcc:
        added = f"{env.get('NVCC_PREPEND_FLAGS', '')} {env.get('NVCC_APPEND_FLAGS', '')}"
        safe_flags.check_nvcc_flags([*call, *calls.parse(added.split(), is_nvcc)])
        words = calls.written(without(call, "-t"), is_nvcc, scratch)
        lines = _nvcc_plan([*command, *words], env, scratch)
    else:
        lines = [shlex.join([*command, *(word for given in call for word in given.words)])]
    if not lines:
        return None

    compiler, *arguments = shlex.split(lines[-1])
    options = calls.parse(arguments, is_nvcc=False)
    if len(values(options, calls.INPUT)) != 1:
        raise NotKnownSafe(f"{compiler} is not a compiler with one input")
    flags = safe_flags.gcc_compile_flags(options)
    fingerprint = gcc.fingerprint(compiler, flags, env)
    includes = values(options, "-I", "-isystem", "-iquote", "-idirafter")
    for variable in gcc.INCLUDE_VARIABLES:
        includes += filter(None, env.get(variable, "").split(os.pathsep))
    system = gcc.system_include_roots(compiler, _words(options, "--sysroot", "-isysroot"), env)
    return Plan(
        source=source,
        output=output,
        env=env,
        preprocessing=[line for line in lines[:-1] if shlex.split(line)[0] == compiler],
        tools=_device_tools(lines[:-1], compiler, env),
        host=lines[-1],
        includes=includes,
        libraries=origins.library_folders(system, includes),
        host_flags=[compiler, *flags],
        prefix_maps=_words(options, *safe_flags.PREFIX_MAPS),
        fingerprint=fingerprint,
    )


def write_dependencies(call: Sequence[Option], output: str, files: Iterable[str]) -> None:
    """As the compiler would have, if the call asks for it."""

    def escaped(path: str) -> str:
        return re.sub(r"([ #])", r"\\\1", path).replace("$", "$$")

    if not [o for o in call if o.name in ("-MD", "-MMD") or o.name.endswith("-with-compile")]:
        return
    targets = values(call, "-MT") + [escaped(target) for target in values(call, "-MQ")]
    needs = list(map(escaped, files))
    text = " ".join(targets or [escaped(output)]) + ": " + " \\\n ".join(needs) + "\n"
    if values(call, "-MP", "--generate-dependency-targets"):
        text += "".join(f"{need}:\n" for need in needs[1:])
    default = os.path.splitext(output)[0] + ".d"
    Path([default, *values(call, "-MF")][-1]).write_bytes(os.fsencode(text))
