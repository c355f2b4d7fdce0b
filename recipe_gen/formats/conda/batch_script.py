"""The build scripts for Windows: what build_script.py writes for bash, for cmd."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from recipe_gen.files.output import NOTICE
from recipe_gen.formats import cuda_license
from recipe_gen.formats.conda.batch_text import (
    argument,
    assignment,
    checked,
    guard,
    preparations,
    release_number,
)
from recipe_gen.model import environment, requirements
from recipe_gen.model.conditions import Entry
from recipe_gen.model.plan import Plan, Script
from recipe_gen.model.runtime_package import DATA_FILE, FOLDER
from recipe_gen.model.variant import Variant

# A crash gives a negative code, which `if errorlevel 1` would let pass.
_STOP_ON_ERROR = "if %ERRORLEVEL% neq 0 exit /b %ERRORLEVEL%"
_START = ["@echo off", f"rem {NOTICE}", "setlocal DisableDelayedExpansion", ""]


def _guarded(entries: Iterable[Entry], lines_of: Callable[[Any], list[str]]) -> Iterator[str]:
    for entry in entries:
        settling, start = guard(entry.when)
        if start is not None:
            yield from settling
            yield from (start + line for line in lines_of(entry.value))


def _set(name: str, entries: Iterable[Entry], is_added: bool = False) -> Iterator[str]:
    return _guarded(entries, lambda v: [*preparations(v), assignment(name, v, is_added)])


def _stop(test: str, message: str) -> str:
    return f"if {test} (echo {message}>&2& exit /b 1)"


def _python(script: Script) -> str:
    return '"%PYTHON%"' if script.build.python else "python"


def _guards(plan: Plan) -> Iterator[str]:
    again = "in recipe-gen.toml, and run 'recipe-gen render'."
    yield _stop(
        'not "%target_platform%" == "win-64"', "This recipe has no variant for %target_platform%."
    )
    if version := plan.only_version:
        message = f"The source is that of {version}, and does not follow the version. Change both"
        yield _stop(f'not "%PKG_VERSION%" == "{version}"', f"{message} {again}")
    yield _stop("not defined cuda_compiler_version", "cuda_compiler_version is not set.")
    yield ""
    yield "rem The variant decides what is built. Nothing here asks the machine about its GPU."
    yield 'set "variant="'
    yield 'set "cuda_release=%cuda_compiler_version:None=0.0%"'
    yield 'set /a "cuda_release=%cuda_release:.=*100+%"'
    for label, variant in plan.variants.items():
        first, end = map(release_number, variant.span) if variant.toolkit else (0, 1)
        yield f'if %cuda_release% geq {first} if %cuda_release% lss {end} set "variant={label}"'
    message = "This recipe has no variant for CUDA %cuda_compiler_version%. Add to matrix.cuda"
    yield _stop("not defined variant", f"{message} {again}")


def _runtime(plan: Plan, script: Script) -> str:
    """The start of a command that runs recipe-gen-runtime."""
    parent = "%RECIPE_DIR%" if plan.runtime.is_carried else "%BUILD_PREFIX%\\share"
    return f'{_python(script)} -B "{parent}\\{FOLDER}"'


def _torchs_archs(plan: Plan, script: Script) -> Iterator[str]:
    floor, samples = plan.manifest.floors.arch, plan.manifest.switches.arch_lists
    options = [f"--floor {argument('', floor)}"] if floor else []
    options += [f'--like {name} "{sample}"' for name, sample in samples.items()]
    declare = f'record-archs {script.package} "%CF_TORCH_CUDA_ARCH_LIST%" --batch'
    yield _stop(
        "not defined CF_TORCH_CUDA_ARCH_LIST", "This libtorch sets no CF_TORCH_CUDA_ARCH_LIST."
    )
    yield " ".join([_runtime(plan, script), declare, *options, '>"%SRC_DIR%\\arch-lists.bat"'])
    yield _STOP_ON_ERROR
    yield 'call "%SRC_DIR%\\arch-lists.bat"'


def _branch(plan: Plan, script: Script, variant: Variant) -> Iterator[str]:
    yield from _torchs_archs(plan, script) if variant.follows_torch else ()
    for name, entry in variant.env:
        yield from _set(name, [entry])
    flags = plan.manifest.switches.nvcc_flags
    if variant.toolkit and flags and "compilers" not in plan.manifest.forcing.parts:
        yield assignment("NVCC_APPEND_FLAGS", " ".join(flags), is_added=True)


def _environment(plan: Plan, script: Script) -> Iterator[str]:
    switches = plan.manifest.switches
    yield ""
    yield "rem conda has activated MSVC, and setuptools must not pick another."
    yield 'set "DISTUTILS_USE_SDK=1"'
    yield 'if not defined MAX_JOBS set "MAX_JOBS=%CPU_COUNT%"'
    if {"cmake", "ninja"} <= set(map(requirements.name_of, script.tools)):
        yield "rem Visual Studio's generator needs files that conda's CUDA toolkit lacks."
        yield 'set "CMAKE_GENERATOR=Ninja"'
        yield from (f'set "CMAKE_GENERATOR_{name}="' for name in ("PLATFORM", "TOOLSET"))
    if switches.cxx_flags:
        # cl appends this variable to its arguments, and there takes # for =.
        flags = (re.sub(r"^([-/]D\w+)=", r"\1#", flag) for flag in switches.cxx_flags)
        yield assignment("_CL_", " ".join(flags), is_added=True)
    for name, value in environment.shared(switches).items():
        yield assignment(name, value)
    for label, variant in plan.variants.items():
        lines = [f'if "%variant%" == "{label}" {line}' for line in _branch(plan, script, variant)]
        yield from ["", *lines] if lines else ()
    if plan.has_cuda:
        yield ""
        yield "rem nvcc links the CUDA runtime statically, so license_file includes its licence."
        yield cuda_license.batch_line(_python(script))
    yield ""


def _commands(steps: Iterable[Entry]) -> Iterator[str]:
    def each_checked(text: str) -> list[str]:
        lines = filter(None, map(str.strip, text.splitlines()))
        return [own for line in lines for own in (line, _STOP_ON_ERROR)]

    return _guarded(steps, each_checked)


def _pip(script: Script) -> Iterator[str]:
    folder = "." if script.subdirectory == "." else argument("./", script.subdirectory)
    words = [f'"%PYTHON%" -m pip install {folder} -vv --no-deps --no-build-isolation']
    for number, entry in enumerate(script.build.config_settings, 1):
        settling, start = guard(entry.when)
        if start is None:
            continue
        yield from (*settling, *(start + line for line in preparations(entry.value)))
        word = argument("--config-settings=", entry.value)
        yield from (
            (f'set "setting_{number}="', f"{start}set setting_{number}={word}") if start else ()
        )
        words.append(f"%setting_{number}%" if start else word)
    yield from (" ".join(words), _STOP_ON_ERROR)


def _steps(script: Script) -> Iterator[str]:
    build = script.build
    yield from (f'set "{name}=%LIBRARY_PREFIX%"' for name in script.pointers)
    yield from _set("CMAKE_ARGS", build.cmake_args, is_added=True)
    yield from _commands(build.before)
    yield from _commands(build.install) if build.install else _pip(script)
    yield from _commands(build.after)


def files(plan: Plan, script: Script, name: str) -> dict[str, str]:
    """By name. Steps that the forced toolchain runs as one command get a file of their own."""
    plan, steps, others = plan.only(is_windows=True), list(_steps(script)), {}
    if plan.is_forced:
        note = (
            "rem The project's own build would not follow these settings, so they are forced on it."
        )
        command = steps[0]
        if script.build.install or steps[1:] != [_STOP_ON_ERROR]:
            others[f"{script.name}-steps.bat"] = [*_START, *steps]
            command = f'cmd /d /c call "%RECIPE_DIR%\\{script.name}-steps.bat"'
        launcher = f'{_runtime(plan, script)} force "%RECIPE_DIR%\\{DATA_FILE}" %variant%'
        steps = [note, f"{launcher} {command}", _STOP_ON_ERROR]
    own = [*_START, *_guards(plan), *_environment(plan, script), *steps]
    return {
        file: "".join(f"{checked(line)}\n" for line in lines)
        for file, lines in {name: own, **others}.items()
    }
