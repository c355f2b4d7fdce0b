"""A conda recipe's batch file for Windows. build_script.py writes its twin for bash."""

import re
from collections.abc import Iterable

from recipe_gen.files.output import NOTICE
from recipe_gen.formats import cuda_license
from recipe_gen.formats.conda import batch_text
from recipe_gen.formats.conda.batch_text import append, argument, assign, fail_if, guarded
from recipe_gen.model import environment, requirements
from recipe_gen.model.conditions import Entry
from recipe_gen.model.plan import Plan, Script
from recipe_gen.model.runtime_package import DATA_FILE, FOLDER
from recipe_gen.model.variant import Variant

_HEADER = ("@echo off", f"rem {NOTICE}", "setlocal DisableDelayedExpansion", "")
# A crash gives a negative code, which `if errorlevel 1` would let pass.
_STOP_ON_ERROR = "if %ERRORLEVEL% neq 0 exit /b %ERRORLEVEL%"
_RENDER_AGAIN = "in recipe-gen.toml, and run 'recipe-gen render'."


def _python(script: Script) -> str:
    return '"%PYTHON%"' if script.build.python else "python"


def _runtime_command(plan: Plan, script: Script) -> str:
    """The start of a command that runs recipe-gen-runtime."""
    parent = "%RECIPE_DIR%" if plan.runtime.is_carried else "%BUILD_PREFIX%\\share"
    return f'{_python(script)} -B "{parent}\\{FOLDER}"'


def _checks(plan: Plan) -> list[str]:
    message = "This recipe has no variant for %target_platform%."
    lines = [fail_if('not "%target_platform%" == "win-64"', message)]
    if version := plan.only_version:
        message = f"The source is that of {version}, and does not follow the version. Change both"
        lines.append(fail_if(f'not "%PKG_VERSION%" == "{version}"', f"{message} {_RENDER_AGAIN}"))
    lines.append(fail_if("not defined cuda_compiler_version", "cuda_compiler_version is not set."))
    return lines


def _choose_variant(plan: Plan) -> list[str]:
    """Sets %variant% to the variant's label, and %cuda_release% to a number like 1209."""
    lines = [
        "rem The variant decides what is built. Nothing here asks the machine about its GPU.",
        'set "variant="',
        'set "cuda_release=%cuda_compiler_version:None=0.0%"',
        'set /a "cuda_release=%cuda_release:.=*100+%"',
    ]
    for label, variant in plan.variants.items():
        first, end = 0, 1
        if variant.toolkit:
            first, end = map(batch_text.release_number, variant.span)
        is_served = f"if %cuda_release% geq {first} if %cuda_release% lss {end}"
        lines.append(f'{is_served} set "variant={label}"')
    message = "This recipe has no variant for CUDA %cuda_compiler_version%. Add to matrix.cuda"
    lines.append(fail_if("not defined variant", f"{message} {_RENDER_AGAIN}"))
    return lines


def _shared_environment(plan: Plan, script: Script) -> list[str]:
    lines = [
        "rem conda has activated MSVC, and setuptools must not pick another.",
        'set "DISTUTILS_USE_SDK=1"',
        'if not defined MAX_JOBS set "MAX_JOBS=%CPU_COUNT%"',
    ]
    tools = {requirements.name_of(entry) for entry in script.build_requirements}
    if "cmake" in tools and "ninja" in tools:
        lines += [
            "rem Visual Studio's generator needs files that conda's CUDA toolkit lacks.",
            'set "CMAKE_GENERATOR=Ninja"',
            'set "CMAKE_GENERATOR_PLATFORM="',
            'set "CMAKE_GENERATOR_TOOLSET="',
        ]
    switches = plan.manifest.switches
    if switches.cxx_flags:
        # cl appends this variable to its arguments, and in it a definition is -DNAME#VALUE.
        flags = [re.sub(r"^([-/]D\w+)=", r"\1#", flag) for flag in switches.cxx_flags]
        lines += append("_CL_", " ".join(flags))
    for name, value in environment.shared(switches).items():
        lines += assign(name, value)
    return lines


def _follow_torch_archs(plan: Plan, script: Script) -> list[str]:
    """Sets the arch lists from torch's own, and records that list for the op test."""
    record = _runtime_command(plan, script)
    record += f' record-archs {script.package} "%CF_TORCH_CUDA_ARCH_LIST%" --batch'
    if plan.manifest.floors.arch:
        record += f" --floor {argument(plan.manifest.floors.arch)}"
    for name, sample in plan.manifest.switches.arch_lists.items():
        record += f' --like {name} "{sample}"'
    assignments = '"%SRC_DIR%\\arch-lists.bat"'
    message = "This libtorch sets no CF_TORCH_CUDA_ARCH_LIST."
    return [
        fail_if("not defined CF_TORCH_CUDA_ARCH_LIST", message),
        f"{record} >{assignments}",
        _STOP_ON_ERROR,
        f"call {assignments}",
    ]


def _variant_environment(plan: Plan, script: Script, variant: Variant) -> list[str]:
    lines = []
    if variant.follows_torch:
        lines += _follow_torch_archs(plan, script)
    for name, entry in variant.env:
        lines += guarded(entry.when, assign(name, entry.value))
    nvcc_flags = plan.manifest.switches.nvcc_flags
    wrappers_add_flags = "compilers" in plan.manifest.forcing.parts
    if variant.toolkit and nvcc_flags and not wrappers_add_flags:
        lines += append("NVCC_APPEND_FLAGS", " ".join(nvcc_flags))
    return lines


def _preamble(plan: Plan, script: Script) -> list[str]:
    """All that comes before the project's own build."""
    lines = [*_checks(plan), "", *_choose_variant(plan), "", *_shared_environment(plan, script), ""]
    for label, variant in plan.variants.items():
        assignments = _variant_environment(plan, script, variant)
        if assignments:
            lines += [f'if "%variant%" == "{label}" {line}' for line in assignments]
            lines.append("")
    if plan.has_cuda:
        lines += [
            "rem nvcc links the CUDA runtime statically, so license_file includes its licence.",
            cuda_license.batch_line(_python(script)),
            "",
        ]
    return lines


def _user_steps(steps: Iterable[Entry]) -> list[str]:
    """cmd has no `set -e`, so a check follows each line."""
    lines = []
    for step in steps:
        step_lines = []
        for line in step.value.splitlines():
            if line.strip():
                step_lines += [line.strip(), _STOP_ON_ERROR]
        lines += guarded(step.when, step_lines)
    return lines


def _pip_install(script: Script) -> list[str]:
    folder = "." if script.subdirectory == "." else argument(script.subdirectory, prefix="./")
    pip = f'"%PYTHON%" -m pip install {folder} -vv --no-deps --no-build-isolation'
    lines = []
    for number, setting in enumerate(script.build.config_settings, 1):
        guard = batch_text.guard(setting.when)
        if guard is None:
            continue
        lines += guard.around(batch_text.preparations(setting.value))
        option = argument(setting.value, prefix="--config-settings=")
        if guard.prefix:
            # The option goes through a variable, which stays empty unless the condition holds.
            lines += [f'set "setting_{number}="', f"{guard.prefix}set setting_{number}={option}"]
            option = f"%setting_{number}%"
        pip += f" {option}"
    return [*lines, pip, _STOP_ON_ERROR]


def _build_steps(script: Script) -> list[str]:
    build = script.build
    lines = [f'set "{name}=%LIBRARY_PREFIX%"' for name in script.prefix_variables]
    for entry in build.cmake_args:
        lines += guarded(entry.when, append("CMAKE_ARGS", entry.value))
    lines += _user_steps(build.before)
    lines += _user_steps(build.install) if build.install else _pip_install(script)
    lines += _user_steps(build.after)
    return lines


def _forced(plan: Plan, script: Script, command: str) -> list[str]:
    force = f'{_runtime_command(plan, script)} force "%RECIPE_DIR%\\{DATA_FILE}" %variant%'
    return [
        "rem The project's own build would not follow these settings, so they are forced on it.",
        f"{force} {command}",
        _STOP_ON_ERROR,
    ]


def _text(lines: list[str]) -> str:
    for line in lines:
        batch_text.check_line(line)
    return "\n".join([*_HEADER, *lines]) + "\n"


def files(plan: Plan, script: Script, name: str) -> dict[str, str]:
    """The batch file called `name`, and any file that it calls, as {name: text}."""
    plan = plan.only(is_windows=True)
    preamble, steps = _preamble(plan, script), _build_steps(script)
    if not plan.is_forced:
        return {name: _text(preamble + steps)}
    is_only_pip = not script.build.install and steps[1:] == [_STOP_ON_ERROR]
    if is_only_pip:
        return {name: _text(preamble + _forced(plan, script, steps[0]))}

    # The forced toolchain runs one command, so several steps get a file of their own.
    steps_file = f"{script.name}-steps.bat"
    call = f'cmd /d /c call "%RECIPE_DIR%\\{steps_file}"'
    return {name: _text(preamble + _forced(plan, script, call)), steps_file: _text(steps)}
