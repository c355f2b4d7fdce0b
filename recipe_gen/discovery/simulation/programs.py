"""Stand-ins for the shell and other programs. Only the project's own Python scripts really run."""

import contextlib
import glob
import io
import os
import re
import runpy
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import build_tools, compilers, products, state
from .protocol import Product
from .unknown import default_answer

_DOWNLOAD = re.compile(
    r"curl|wget|conan install|git clone|(python\S* -m )?pip\S* (install|download)"
)
# These only ask questions or tidy up, so they cannot be what generates a source file.
_HARMLESS = ("uname", "ldd", "ldconfig", "echo", "rm", "chmod", "strip", "ranlib", "patchelf")
_NOT_INSTALLED = ("hipcc", "rocminfo", "rocm-smi", "lscpu", "ccache", "sccache", "icpx", "brew")
_SHELL_OPERATORS = ";&|\n"


class Completed(NamedTuple):
    status: int = 0
    stdout: str = ""


def is_installed(name: str) -> bool:
    if name == "nvcc":
        return bool(state.request.cuda)
    if name == "nvidia-smi":
        return bool(state.request.gpu)
    return name not in _NOT_INSTALLED


def which(program: Any, *_: Any, **__: Any) -> str | None:
    if products.read(program):
        return str(program)
    name = Path(program).name
    if not is_installed(name):
        return None
    path = Path(state.request.toolkit_folder, "bin", name)
    path.touch(0o755)
    return str(path)


def _run_module(name: str, arguments: list[str]) -> None:
    if name not in state.request.stand_in_modules:
        runpy.run_module(name, run_name="__main__")
    # A build runs a package like pybind11 or nanobind to learn where its files are.
    elif "--includes" in arguments:
        print(f"-I{state.request.toolkit_folder}/include")
    else:
        print(f"{state.request.toolkit_folder}/include")


def run_python(arguments: list[str]) -> int:
    """Does what `python ARGUMENTS` would, in this process."""
    while arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"):
        if arguments[0] in ("-V", "--version"):
            print("Python", sys.version.split()[0])
            return 0
        arguments = arguments[1:]
    sys.argv = arguments[1:] if arguments[0] in ("-c", "-m") else list(arguments)
    sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
    try:
        if arguments[0] == "-c":
            exec(arguments[1], {"__name__": "__main__"})
        elif arguments[0] == "-m":
            _run_module(arguments[1], arguments)
        else:
            runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    except SystemExit as stop:
        return 1 if stop.code else 0
    return 0


def _capture_python(arguments: list[str]) -> Completed:
    saved_argv, saved_path = sys.argv, list(sys.path)
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        status = run_python(arguments)
    sys.argv = saved_argv
    sys.path[:] = saved_path
    return Completed(status, stdout.getvalue())


def _query_gpu(answer_format: str) -> Completed:
    state.report.asked_for_arch = True
    if not state.request.gpu:
        return Completed(1)
    return Completed(0, answer_format.format(*state.request.gpu))


def _run_compiled_probe(program: Product) -> Completed:
    """Answers for a program that the build has just compiled, to learn a version or the GPU."""
    files = (Path(state.request.root, source) for source in program.sources)
    code = "".join(file.read_text(errors="replace") for file in files if file.is_file())
    if re.search(r"cudaGetDevice|cuDeviceGet", code):
        return _query_gpu("{}{}\n")
    if state.request.cuda and re.search(r"\bCUDA(RT)?_VERSION\b", code):
        return Completed(0, str(state.cuda_version_macro()))
    if re.search(r"_VERSION\w*\s*\)", code):
        return Completed(0, "999999")  # a recipe gets the newest
    return Completed(0 if default_answer("a program of its own") else 1)


def _operands(arguments: list[str]) -> list[str]:
    return [word for word in arguments if not word.startswith("-")]


def _mkdir(arguments: list[str]) -> None:
    for folder in _operands(arguments):
        if state.is_in_project(folder) or folder.startswith(state.request.scratch):
            os.makedirs(folder, exist_ok=True)


def _copy_products(arguments: list[str]) -> None:
    *patterns, destination = _operands(arguments)
    files = [file for pattern in patterns for file in glob.glob(pattern)]
    for file in files:
        product = products.read(file)
        if product and os.path.isdir(destination):
            products.write(Path(destination, Path(file).name), product)
        elif product:
            products.write(destination, product)


def _git(arguments: list[str]) -> Completed:
    if {"rev-parse", "describe", "log", "show"}.isdisjoint(arguments):
        return Completed()
    is_sdist = os.path.exists(f"{state.request.root}/PKG-INFO")
    return Completed(128) if is_sdist else Completed(0, "0000000\n")


def run(command: list[str], env: Mapping[str, str]) -> Completed:
    name, arguments = Path(command[0]).name, command[1:]
    command_line = " ".join([name, *arguments])
    if program := products.read(command[0]):
        return _run_compiled_probe(program)
    if not is_installed(name):
        return Completed(127)
    if _DOWNLOAD.match(command_line):
        state.add_once(state.report.downloads, f"{state.current_location()} {command_line[:100]}")
        return Completed()
    if compilers.NAME.fullmatch(name):
        return Completed(0, compilers.run(name, arguments))
    if name in build_tools.PROGRAMS:
        return Completed(0, build_tools.PROGRAMS[name](arguments, env))
    if name.startswith("python") and arguments:
        return _capture_python(arguments)
    if name in ("sh", "bash") and arguments[:1] == ["-c"]:
        return run_shell(arguments[1], env)
    if name == "nvidia-smi":
        return _query_gpu("{}.{}\n")
    if name == "git":
        return _git(arguments)
    if name == "nproc":
        return Completed(0, "2\n")
    if name in ("which", "type", "command"):
        path = which(command[-1])
        return Completed(0, path) if path else Completed(1)

    if name == "mkdir":
        _mkdir(arguments)
    elif name in ("cp", "mv", "ln"):
        _copy_products(arguments)
    elif name in ("sh", "bash"):
        state.add_once(state.report.programs, " ".join([name, *arguments[:1]]))
    elif name not in _HARMLESS:
        state.add_once(state.report.programs, name)
    return Completed()


def _split_script(script: str) -> list[tuple[str, list[str]]]:
    """Each command's words, with the operator before it. Redirections are dropped."""
    lexer = shlex.shlex(script.replace("\\\n", " "), posix=True, punctuation_chars=_SHELL_OPERATORS)
    lexer.whitespace = " \t\r"
    lexer.whitespace_split = True
    words: list[str] = []
    commands = [("", words)]
    for token in lexer:
        if token and not token.strip(_SHELL_OPERATORS):
            words = []
            commands.append((token, words))
        elif not re.match(r"\d?[<>]", token):
            words.extend(sorted(glob.glob(token)) or [token])
    return commands


def run_shell(script: str, env: Mapping[str, str]) -> Completed:
    """Runs simple commands, one after another. Of a pipeline, it runs only the first."""
    variables = dict(env.items())
    status, stdout = 0, ""
    for operator, words in _split_script(script):
        short_circuit = "&&" if status else "||"
        if operator == "|" or operator.strip() == short_circuit:
            continue
        while words and re.match(r"\w+=|export$", words[0]):
            name, _, value = words.pop(0).partition("=")
            variables[name] = value
        if words[:1] == ["cd"]:
            os.chdir(words[-1])
        elif words:
            status, output = run(words, variables)
            stdout += output
    return Completed(status, stdout)
