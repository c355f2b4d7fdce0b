"""Stands in for every other program. None is run, but for the project's own Python scripts."""

import contextlib
import glob
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import build_tools, cuda_number, is_own, place, products, record, seen, world
from .unknown import guess

_COMPILER = re.compile(r"(.*-)?(nvcc|mpicc|mpicxx|gcc|g\+\+|cc|c\+\+|clang(\+\+)?|ld|ar)(-\d+)?")
_SOURCES = (".cu", ".c", ".cc", ".cpp", ".cxx")
_DOWNLOAD = re.compile(
    r"curl|wget|conan install|git clone|(python\S* -m )?pip\S* (install|download)"
)
# They ask or tidy up, and make no source.
_HARMLESS = (
    "git",
    "uname",
    "ldd",
    "ldconfig",
    "echo",
    "rm",
    "chmod",
    "strip",
    "ranlib",
    "patchelf",
)
_OTHER_MACHINES = ("hipcc", "rocminfo", "rocm-smi", "lscpu", "ccache", "sccache", "icpx", "brew")


def _is_absent(name: str) -> bool:
    needs = {"nvcc": world["cuda"], "nvidia-smi": world["gpu"]}
    return name in _OTHER_MACHINES or not needs.get(name, True)


def which(name: Any, *_: Any, **__: Any) -> str | None:
    if products.read(name):
        return str(name)
    if _is_absent(Path(name).name):
        return None
    path = Path(world["home"], "bin", Path(name).name)
    path.touch(0o755)
    return str(path)


def python(arguments: list[str]) -> int:
    while arguments[0] not in ("-c", "-m") and arguments[0].startswith("-"):
        if arguments.pop(0) in ("-V", "--version"):
            print("Python", sys.version.split()[0])
            return 0
    sys.argv = arguments[arguments[0] in ("-c", "-m") :]
    sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
    try:
        if arguments[0] == "-c":
            exec(arguments[1], {"__name__": "__main__"})
        elif arguments[0] == "-m" and arguments[1] in world["stand_ins"]:  # where are its files?
            print("-I" * ("--includes" in arguments) + f"{world['home']}/include")
        elif arguments[0] == "-m":
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    except SystemExit as stop:
        return int(bool(stop.code))
    return 0


def _values(words: list[str], flag: str) -> list[str]:
    pairs = zip(words, [*words[1:], ""], strict=False)
    return [word[len(flag) :] or after for word, after in pairs if word.startswith(flag)]


def _compile(name: str, words: list[str]) -> str:
    if {"--version", "-V", "-v", "-dumpversion"} & set(words[:1]):
        if name == "nvcc":
            return f"Cuda compilation tools, release {world['cuda']}, V{world['cuda']}.0\n"
        return "13.3.0\n" if "-dumpversion" in words else f"{name} (GCC) 13.3.0\n"
    if listing := {"--list-gpu-arch": "compute", "--list-gpu-code": "sm"}.get("".join(words)):
        return "".join(f"{listing}_{arch.replace('.', '')}\n" for arch in world["archs"])
    words = words + ["-lcudart"] * bool(re.search("-cudart[ =]shared", " ".join(words)))
    sources = [word for word in words if word.endswith(_SOURCES)]
    default = Path(sources[0]).stem + ".o" if sources and "-c" in words else "a.out"
    output = words[1] if name.endswith("ar") else [*_values(words, "-o"), default][0]
    is_cuda = name == "nvcc" and ("cu" in _values(words, "-x") or "-x=cu" in words)
    own = {
        "sources": products.relative(sources),
        "cuda_sources": products.relative(s for s in sources if is_cuda or s.endswith(".cu")),
        "include_dirs": products.relative(_values(words, "-I")),
        "flags": [
            word for word in words if not word.startswith("-I") and re.match("-|arch=", word)
        ],
    }
    inputs = products.linked(words, _values(words, "-l"), _values(words, "-L"))
    products.write(output, products.merged(own, *inputs))
    return ""


def _probe(program: products.Product) -> tuple[int, str]:
    """A program that the build has just compiled, to learn a version or the GPU."""
    files = (Path(world["root"], source) for source in program["sources"])
    text = "".join(file.read_text(errors="replace") for file in files if file.is_file())
    if re.search(r"cudaGetDevice|cuDeviceGet", text):
        seen["asked_arch"] = True
        return (0, "{}{}\n".format(*world["gpu"])) if world["gpu"] else (1, "")
    if world["cuda"] and re.search(r"\bCUDA(RT)?_VERSION\b", text):
        return 0, str(cuda_number())
    if re.search(r"_VERSION\w*\s*\)", text):
        return 0, "999999"  # a recipe gets the newest
    return int(not guess("a program of its own")), ""


def _file_tool(name: str, words: list[str]) -> None:
    *given, last = (word for word in words if not word.startswith("-"))
    if name == "mkdir":
        for folder in filter(lambda f: is_own(f) or f.startswith(world["scratch"]), [*given, last]):
            os.makedirs(folder, exist_ok=True)
        return
    for file in (file for pattern in given for file in glob.glob(pattern)):
        if product := products.read(file):
            products.write(Path(last, Path(file).name) if os.path.isdir(last) else last, product)


def _run(words: list[str], env: Mapping[str, str]) -> tuple[int, str]:
    name, rest = Path(words[0]).name, words[1:]
    if program := products.read(words[0]):
        return _probe(program)
    if _is_absent(name):
        return 127, ""
    if _DOWNLOAD.match(" ".join([name, *rest])):
        record("downloads", f"{place()} {' '.join([name, *rest])[:100]}")
    elif _COMPILER.fullmatch(name):
        return 0, _compile(name, rest)
    elif name in build_tools.TOOLS:
        return 0, build_tools.TOOLS[name](rest, env)
    elif name.startswith("python") and rest:
        argv, path = sys.argv, sys.path[:]
        with contextlib.redirect_stdout(io.StringIO()) as said:
            code = python(rest)
        sys.argv, sys.path[:] = argv, path
        return code, said.getvalue()
    elif name in ("sh", "bash") and rest[:1] == ["-c"]:
        return _shell(rest[1], env)
    elif name in ("cp", "mv", "ln", "mkdir"):
        _file_tool(name, rest)
    elif name == "nvidia-smi":
        seen["asked_arch"] = True
        return 0, "{}.{}\n".format(*world["gpu"])
    elif name == "git" and {"rev-parse", "describe", "log", "show"} & set(rest):
        return (128, "") if os.path.exists(f"{world['root']}/PKG-INFO") else (0, "0000000\n")
    elif name == "nproc":
        return 0, "2\n"
    elif name in ("which", "type", "command"):
        return int(not which(words[-1])), which(words[-1]) or ""
    elif name not in _HARMLESS:
        record("programs", " ".join([name, *rest[:1]]) if name in ("sh", "bash") else name)
    return 0, ""


def _shell(text: str, env: Mapping[str, str]) -> tuple[int, str]:
    """Simple commands, one after another. Of a pipeline, only the first."""
    code, output, env = 0, "", dict(env.items())
    lexer = shlex.shlex(text.replace("\\\n", " "), posix=True, punctuation_chars=";&|\n")
    lexer.whitespace, lexer.whitespace_split = " \t\r", True
    commands: list[list[str]] = [[""]]
    for word in lexer:
        if word and not word.strip(";&|\n"):
            commands.append([word])
        elif not re.match(r"\d?[<>]", word):
            commands[-1] += sorted(glob.glob(word)) or [word]
    for joint, *words in commands:
        if joint == "|" or joint.strip() == ("&&" if code else "||"):
            continue
        while words and re.match(r"\w+=|export$", words[0]):
            name, _, env[name] = words.pop(0).partition("=")
        if words[:1] == ["cd"]:
            os.chdir(words[-1])
        elif words:
            code, said = _run(words, env)
            output += said
    return code, output


@contextlib.contextmanager
def _within(folder: Any) -> Iterator[None]:
    before = os.getcwd()
    os.chdir(folder or before)
    try:
        yield
    finally:
        os.chdir(before)


class Popen:
    def __init__(self, args: Any, *_: Any, **options: Any) -> None:
        words = [str(args)] if isinstance(args, (str, os.PathLike)) else list(map(str, args))
        self.args, env, is_shell = args, options.get("env") or os.environ, options.get("shell")
        if _is_absent(Path(words[0]).name) and not is_shell:
            raise FileNotFoundError(2, "No such file or directory", words[0])
        with _within(options.get("cwd")):
            self.returncode, said = _shell(words[0], env) if is_shell else _run(words, env)
        is_text = any(options.get(key) for key in ("text", "universal_newlines", "encoding"))
        self.stdout: Any = io.StringIO(said) if is_text else io.BytesIO(said.encode())
        self.stderr = type(self.stdout)()

    def communicate(self, *_: Any, **__: Any) -> tuple[Any, Any]:
        return self.stdout.read(), self.stderr.read()

    def wait(self, *_: Any, **__: Any) -> int:
        return self.returncode

    def __enter__(self) -> "Popen":
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def __class_getitem__(cls, _: Any) -> type:
        return cls

    poll = kill = wait


def install() -> None:
    vars(subprocess)["Popen"], vars(shutil)["which"] = Popen, which
    vars(os)["system"] = lambda command: subprocess.call(command, shell=True)
    vars(os)["popen"] = lambda command, *_: Popen(command, shell=True, text=True).stdout
