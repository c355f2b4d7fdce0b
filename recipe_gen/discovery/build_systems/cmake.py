"""Configures a project with the real CMake.

Nothing that the project needs is installed, and its downloads are off, so commands fail. Each that
does is passed over in the scratch copy, and recorded.
"""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from recipe_gen.discovery.build_systems import cmake_reply, cmake_trace
from recipe_gen.discovery.build_systems.cmake_trace import Command
from recipe_gen.discovery.build_systems.toolchain import Toolchain, Unavailable
from recipe_gen.discovery.findings import SURROUNDINGS, Call, Configured, Settings
from recipe_gen.discovery.static import scan
from recipe_gen.model import toolkits

_OLDEST = (3, 24)  # for a dependency provider
_MAX_ROUNDS = 40
_PLACE = r"(.+?):(\d+) \((\w+)\)"
# The script's own compilers are stand-ins.
_TOOL_OPTION = re.compile(
    r"-D(CMAKE_\w+_(COMPILER|LAUNCHER)|CMAKE_MAKE_PROGRAM|(?i:CUDA\w*_ROOT\w*)|CUDA_NVCC_EXECUTABLE)\b"
)
# What the next configure may take over, so that it need not try the compilers again.
_LASTING = re.compile(
    r"CMAKE_(PLATFORM_INFO_INITIALIZED|CUDA_ARCHITECTURES|MAKE_PROGRAM|EXECUTABLE_FORMAT|\w+_COMPILER):"
    r"|\w*(HAVE|HAS|SUPPORT|WORKS|COMPILES)\w*:INTERNAL"
)
_SEARCHES = ("CMAKE_SYSTEM_PATH", "SYSTEM_ENVIRONMENT_PATH", "PACKAGE_REGISTRY")
_ESSENTIAL = ("project", "enable_language", "cmake_minimum_required")
_WITHOUT_A_MANAGER = re.compile(r"(DISABLE|NO|SKIP)_(CONAN|VCPKG)")
_NOT_FOUND = re.compile(r"\s(\w+)(?: \(ADVANCED\))? (?:linked by|used as)")


class _Error(NamedTuple):
    file: Path | None  # the innermost of the project's
    line: int
    command: str
    message: str


def _errors(log: str, source: Path, root: Path) -> Iterator[_Error]:
    for text in re.findall(r"(?s)CMake Error(.*?)(?=\nCMake \w|\n-- |\Z)", log):
        places = re.findall(rf"(?m)^(?: at |  ){_PLACE}:?$", text)
        own = [
            (source / name, int(line), command)
            for name, line, command in places
            if (source / name).is_relative_to(root) and (source / name).is_file()
        ]
        message = " ".join(re.sub(rf"^ at {_PLACE}:|(?s:Call Stack.*)", "", text).split())
        file, line, command = own[0] if own else (None, 0, "")
        yield _Error(file, line, command, message.lstrip(": "))


def _runaway(trace: Path, root: Path) -> list[_Error]:
    """The call that was running when the trace grew too long."""
    calls = [
        (row["file"], row["line"], row["cmd"])
        for row in cmake_trace.rows(trace, root)
        if row["frame"] == 1
    ]
    return [_Error(Path(file), line, name, "too long to trace") for file, line, name in calls[-1:]]


class _Repairs:
    """What has been changed, so that the configure reaches its end."""

    def __init__(self, toolchain: Toolchain, found: Configured, has_cuda: bool) -> None:
        self.toolchain, self.found, self.has_cuda = toolchain, found, has_cuda
        self.originals: dict[Path, bytes | None] = {}
        self.targets: set[str] = set()
        self.defines: dict[str, str] = {}

    def _pass_over(self, error: _Error, is_told: bool = True) -> bool:
        if not error.file or error.command.lower() in _ESSENTIAL:
            return False
        lines = error.file.read_bytes().split(b"\n")
        key = f"{error.file} {lines[error.line - 1].strip()!r}"
        if self.has_cuda:
            self.toolchain.passed_over.add(key)
        elif is_told and key not in self.toolchain.passed_over:
            return False  # it is CUDA that this one needs
        is_test = error.command.lower() in ("if", "elseif", "while")
        start = f"{error.command}(FALSE)\n" * is_test + f"_skipped({error.command} "
        call = rf"(?<![\w(]){error.command}\s*\(".encode()
        lines[error.line - 1], count = re.subn(call, start.encode(), lines[error.line - 1], count=1)
        self.originals.setdefault(error.file, error.file.read_bytes())
        error.file.chmod(0o644)
        error.file.write_bytes(b"\n".join(lines))
        if is_told and not re.search(r"UseCython|cython_cmake", error.message):
            place = f"{self.toolchain.relative(error.file)}:{error.line}"
            self.found.skipped.setdefault(place, error.message[:160])
        return bool(count)

    def _may_be_supplied(self, source: Path) -> bool:
        """Not a file of the repository around the project, whose absence has to be told."""
        root, scratch = self.toolchain.root, self.toolchain.scratch
        if source.is_relative_to(scratch / SURROUNDINGS):
            return source.is_relative_to(root)
        return source.is_relative_to(scratch)

    def _supply(self, error: _Error, commands: list[Command]) -> bool:
        """What is known to be lacking."""
        if re.search(r"links to:|link interface of target", error.message):
            links = (word for name, words, _ in commands if "link" in name for word in words)
            self.targets |= set(
                re.findall(r"[\w.+-]+::[\w.+:-]*\w", " ".join([*links, error.message]))
            )
        elif "set to NOTFOUND" in error.message:
            for name in _NOT_FOUND.findall(error.message):
                library = re.sub(r"(?i)^CUDA_|_(LIB|INC)\w*$", "", name).lower()
                is_folder, prefix = "INC" in name.upper(), self.toolchain.prefix
                self.defines[name] = (
                    f"{prefix}/include" if is_folder else f"{prefix}/lib/lib{library}.so"
                )
        elif error.file and (source := re.search(r"Cannot find source file: (\S+)", error.message)):
            path = Path(os.path.normpath(error.file.parent / source[1]))
            if not self._may_be_supplied(path):
                return False
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            self.originals.setdefault(path, None)
            self.found.missing.append(self.toolchain.relative(path))
        elif re.search(r"(?i)export", error.message):  # of targets, for use from C++
            exports = [
                (n, p)
                for n, words, p in commands
                if n == "export" or (n, words[:1]) == ("install", ["EXPORT"])
            ]
            places = ((name, *place.rsplit(":", 1)) for name, place in exports)
            errors = [_Error(self.toolchain.root / f, int(n), name, "") for name, f, n in places]
            return any([self._pass_over(own, is_told=False) for own in errors])  # noqa: C419
        else:
            return False
        return True

    def _state(self) -> str:
        edited = [scan.read(path) for path in self.originals]
        return repr((self.targets, self.defines, self.found.missing, edited))

    def make(self, errors: list[_Error], commands: list[Command]) -> bool:
        """Whether anything has changed."""
        before = self._state()
        has_no_file = any("Cannot find source file" in error.message for error in errors)
        # From the last, since a repair may add a line.
        for error in sorted(set(errors), key=lambda error: -error.line):
            if not (
                self._supply(error, commands) or (has_no_file and "No SOURCES" in error.message)
            ):
                self._pass_over(error)
        return before != self._state()

    def undo(self) -> None:
        for path, content in self.originals.items():
            path.unlink() if content is None else path.write_bytes(content)


def _clear(folder: Path) -> None:
    cache = folder / "CMakeCache.txt"
    if cache.exists():
        lines = filter(_LASTING.match, scan.read(cache).splitlines())
        cache.write_text("".join(f"{line}\n" for line in lines))
    query = folder / ".cmake/api/v1/query"
    query.mkdir(parents=True, exist_ok=True)
    for name in cmake_reply.QUERIES:
        (query / name).touch()


def _options(toolchain: Toolchain, env: Settings, has_cuda: bool) -> Settings:
    options = {
        "CMAKE_PROJECT_TOP_LEVEL_INCLUDES": str(Path(__file__).with_name("stand_ins.cmake")),
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        "CMAKE_POLICY_DEFAULT_CMP0146": "OLD",  # keeps FindCUDA, unless the project gives it up
        "CMAKE_PREFIX_PATH": str(toolchain.prefix),
        "CMAKE_LIBRARY_PATH": str(toolchain.prefix / "libc"),
        "CMAKE_PROGRAM_PATH": env["PATH"].replace(os.pathsep, ";"),
        **{f"CMAKE_FIND_USE_{search}": "OFF" for search in _SEARCHES},
        "FETCHCONTENT_FULLY_DISCONNECTED": "ON",
        "STAND_IN_PREFIX": str(toolchain.prefix),
        "STAND_IN_PYTHON": toolkits.DRAFT_PYTHON,
        "STAND_IN_CUDA": toolkits.DEFAULT_CUDAS[0] * has_cuda,
        "CMAKE_CUDA_COMPILER": env["CUDACXX"] if has_cuda else "NOTFOUND",
    }
    absent = () if has_cuda else ("CUDA", "CUDAToolkit")
    return options | {f"CMAKE_DISABLE_FIND_PACKAGE_{name}": "ON" for name in absent}


def configure(call: Call, toolchain: Toolchain, has_cuda: bool, more: Settings) -> Configured:
    toolchain.require("cmake")
    env = toolchain.environment(call.env | more, has_cuda)
    version = re.findall(r"version (\d+)\.(\d+)", toolchain.versions["cmake"])
    if tuple(map(int, [*version, ()][0])) < _OLDEST:
        raise Unavailable("With CMake {}.{} or later, `init` would ask it.".format(*_OLDEST))
    source, trace = Path(call.source), toolchain.trace
    # If a folder's CUDA compiler changed, CMake would start again without any of our options.
    builds = toolchain.scratch / ("cmake" if has_cuda else "cmake-cpu")
    folder = builds / re.sub(r"\W", "_", toolchain.relative(source))
    command = ["cmake", "-S", call.source, "-B", str(folder), "-Wno-dev", "--no-warn-unused-cli"]
    command += ["-GNinja"] * bool(shutil.which("ninja"))
    command += ["--trace-expand", "--trace-format=json-v1", f"--trace-redirect={trace}"]
    command += [option for option in call.options if not _TOOL_OPTION.match(option)]
    found = Configured()
    repairs = _Repairs(toolchain, found, has_cuda)
    packages: set[str] = set()  # optional ones that are pretended to be there
    _clear(folder)
    try:
        for _ in range(_MAX_ROUNDS):
            options = _options(toolchain, env, has_cuda) | repairs.defines
            options["STAND_IN_TARGETS"] = ";".join(sorted(repairs.targets))
            options["STAND_IN_PACKAGES"] = ";".join(sorted(packages))
            status, log = toolchain.run(
                [*command, *(f"-D{k}={v}" for k, v in options.items())], env
            )
            commands = list(cmake_trace.commands(trace, toolchain.root))
            errors = list(_errors(log, source, toolchain.root))
            if toolchain.is_trace_full():
                errors += _runaway(trace, toolchain.root)
            found.scripts = sorted({p.rpartition(":")[0] for *_, p in commands if p[:2] != ".."})
            found.options = cmake_reply.options(folder, [toolchain.root / s for s in found.scripts])
            if more_packages := cmake_trace.fetched_instead(commands) - packages:
                packages |= more_packages
                continue
            # It is of no use to repair a package manager that can be turned off.
            is_futile = any(map(_WITHOUT_A_MANAGER.search, found.options))
            if not status or is_futile or not repairs.make(errors, commands):
                break
    finally:
        repairs.undo()
    cmake_trace.note(found, commands)
    if status:
        reason = errors[0].message if errors else log.strip().rpartition("\n")[2]
        found.error = f"CMake failed: {reason[:200]}".replace(f"{toolchain.root}/", "")
    else:
        found.targets = cmake_reply.targets(folder, source, toolchain)
    return found
