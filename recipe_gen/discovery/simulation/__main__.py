"""With no arguments, performs each world on stdin and prints its outcome. With some, is Python."""

import builtins
import importlib
import json
import os
import runpy
import sys
import traceback
from typing import Any, NoReturn, TextIO

from . import (
    WORLD_VARIABLE,
    is_own,
    machine,
    modules,
    products,
    programs,
    record,
    seen,
    wishes,
    world,
)
from .products import Finished


def _note_imports() -> None:
    real = builtins.__import__

    def noting(name: str, scope: Any = None, *rest: Any, **options: Any) -> Any:
        module, top = real(name, scope, *rest, **options), name.partition(".")[0]
        is_outside = top in ("torch", "setuptools", "wheel", "packaging", *world["stand_ins"])
        if is_outside and is_own((scope or {}).get("__file__", "<")):
            record("imports", top)
        return module

    vars(builtins)["__import__"] = noting


def _build() -> None:
    from . import backends, commands

    commands.install()
    sys.path.insert(0, world["root"])
    sys.argv = ["setup.py", "bdist_wheel"]
    if world["backend"] in backends.BACKENDS:
        backends.BACKENDS[world["backend"]](world["tool"])
    elif os.path.exists("setup.py"):
        runpy.run_path(os.path.abspath("setup.py"), run_name="__main__")
    else:
        commands.setup()
    raise RuntimeError("setup() was never called")


def _perform(results: TextIO) -> NoReturn:
    def finish() -> NoReturn:
        """At once: what follows setup() may clean up, and the next run needs the files."""
        files = (
            vars(module).get("__file__", "<") for module in list(sys.modules.values()) if module
        )
        own = (os.path.relpath(file, world["root"]) for file in files if file and is_own(file))
        record("scripts", *sorted(own), *filter(os.path.exists, [f"{world['root']}/setup.py"]))
        seen["scripts"] = sorted({os.path.relpath(s, world["root"]) for s in seen["scripts"]})
        products.reset()
        print(json.dumps(seen), file=results, flush=True)
        os._exit(0)

    Finished.action = finish
    machine.install()
    sys.addaudithook(products.keep_deleted)
    modules.install()
    wishes.install()
    _note_imports()
    try:
        _build()
    except BaseException as failure:
        frames = [f for f in traceback.extract_tb(failure.__traceback__) if is_own(f.filename)]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "setup.py"
        error = f"{place}: {type(failure).__name__}: {failure}".replace(world["root"] + os.sep, "")
        for cause in (failure.__context__, failure):
            if isinstance(cause, ModuleNotFoundError) and cause.name:
                seen["missing"] = cause.name.partition(".")[0]
        seen["error"] = " ".join(error.split())[:300]
    os.chdir(world["root"])
    finish()


def _serve() -> None:
    # Imported once here, not once in each run.
    for name in (".commands", ".backends", "ast", "pkgutil", "tempfile", "urllib.request"):
        importlib.import_module(name, __package__)
    requests, results = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    while line := requests.readline():
        world.update(json.loads(line))
        if not os.fork():
            try:
                _perform(results)
            finally:
                os._exit(0)
        os.wait()
        print(file=results, flush=True)  # also after a run that ended its own process


def _be_python(arguments: list[str]) -> int:
    """For CMake and meson, which ask Python about itself and its packages."""
    world.update(json.loads(os.environ[WORLD_VARIABLE]))
    modules.install()
    return programs.python(arguments)


importlib.import_module("_distutils_hack").add_shim()
if sys.argv[1:]:
    sys.exit(_be_python(sys.argv[1:]))
_serve()
