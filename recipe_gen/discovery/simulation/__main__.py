"""Answers each request on stdin with a report. If it is given arguments, it acts as Python."""

import builtins
import functools
import importlib
import os
import runpy
import sys
import traceback
from typing import Any, NoReturn, TextIO

from . import machine, modules, optional_dependencies, products, programs, state
from .protocol import REQUEST_VARIABLE, Request

_ALWAYS_IMPORTABLE = ("torch", "setuptools", "wheel", "packaging")
# Imported once by the server, to save each run the time.
_PRELOADED = (".setup_py", ".backends", "ast", "pkgutil", "tempfile", "urllib.request")
_MAX_ERROR_LENGTH = 300


def _record_imports() -> None:
    """Records the third-party packages that the project's own code imports."""
    real_import = builtins.__import__

    def recording_import(name: str, scope: Any = None, *rest: Any, **options: Any) -> Any:
        module = real_import(name, scope, *rest, **options)
        package = name.partition(".")[0]
        is_third_party = package in _ALWAYS_IMPORTABLE or package in state.request.stand_in_modules
        if is_third_party and scope and state.is_in_project(scope.get("__file__", "<unknown>")):
            state.add_once(state.report.imports, package)
        return module

    vars(builtins)["__import__"] = recording_import


def _build() -> None:
    """Does what `pip wheel` would. A build that succeeds ends in state.finish()."""
    from . import backends, setup_py

    setup_py.install()
    sys.path.insert(0, state.request.root)
    sys.argv = ["setup.py", "bdist_wheel"]
    if backend := backends.BACKENDS.get(state.request.backend):
        backend(state.request.backend_settings)
    elif os.path.exists("setup.py"):
        runpy.run_path(os.path.abspath("setup.py"), run_name="__main__")
    else:
        setup_py.setup()
    raise RuntimeError("setup() was never called")


def _record_failure(failure: BaseException) -> None:
    location = "setup.py"
    for frame in traceback.extract_tb(failure.__traceback__):
        if state.is_in_project(frame.filename):
            location = f"{frame.filename}:{frame.lineno}"
    message = f"{location}: {type(failure).__name__}: {failure}"
    message = message.replace(state.request.root + os.sep, "")
    state.report.error = " ".join(message.split())[:_MAX_ERROR_LENGTH]
    for cause in (failure.__context__, failure):
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            state.report.missing_module = cause.name.partition(".")[0]


def _loaded_scripts() -> list[str]:
    """The project's Python files that have run."""
    root = state.request.root
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if module]
    scripts = {os.path.relpath(file, root) for file in files if file and state.is_in_project(file)}
    if os.path.exists(os.path.join(root, "setup.py")):
        scripts.add("setup.py")
    return sorted(scripts)


def _finish(reports: TextIO) -> NoReturn:
    """Exits at once, because the code after setup() may delete files that the next run needs."""
    state.report.scripts = _loaded_scripts()
    products.restore_source_tree()
    print(state.report.to_json(), file=reports, flush=True)
    os._exit(0)


def _simulate(reports: TextIO) -> NoReturn:
    state.finish = functools.partial(_finish, reports)
    machine.install()
    sys.addaudithook(products.back_up_before_deletion)
    modules.install()
    optional_dependencies.install()
    _record_imports()
    try:
        _build()
    except BaseException as failure:
        _record_failure(failure)
    os.chdir(state.request.root)
    _finish(reports)


def _serve() -> None:
    """Forks for each request. An empty line ends each answer, even if the run sent no report."""
    for name in _PRELOADED:
        importlib.import_module(name, __package__)
    requests = os.fdopen(os.dup(0))
    reports = os.fdopen(os.dup(1), "w")
    for stream in (0, 1):  # the script must neither read requests nor print among the reports
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    while line := requests.readline():
        state.request = Request.from_json(line)
        if os.fork() == 0:
            try:
                _simulate(reports)
            finally:
                os._exit(0)
        os.wait()
        print(file=reports, flush=True)


def _act_as_python(arguments: list[str]) -> int:
    """For CMake and meson, which ask Python about itself and its packages."""
    state.request = Request.from_json(os.environ[REQUEST_VARIABLE])
    modules.install()
    return programs.run_python(arguments)


importlib.import_module("_distutils_hack").add_shim()
if sys.argv[1:]:
    sys.exit(_act_as_python(sys.argv[1:]))
_serve()
