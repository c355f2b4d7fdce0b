"""Runs a project's build in a made-up world, where nothing is compiled or fetched.

This package runs only in the subprocess that trials.py starts. There it can import the standard
library, setuptools, `packaging` and stand-ins, so the result does not depend on what is installed.
The stand-ins only record what a script asks for. It is the sandbox that keeps it from doing harm.
"""

import os
import sys
from typing import Any

WORLD_VARIABLE = "RECIPE_GEN_WORLD"
# Each run is a process of its own.
world: dict[str, Any] = {}  # a World of trials.py, and its Stage's settings
seen: dict[str, Any] = {}  # becomes an Outcome


def record(key: str, *values: Any) -> None:
    own = seen.setdefault(key, [])
    own += [value for value in values if value not in own]


def cuda_number() -> int:
    """As CUDA_VERSION has it."""
    major, minor = map(int, world["cuda"].split("."))
    return major * 1000 + minor * 10


def is_own(file: object) -> bool:
    return os.path.abspath(str(file)).startswith(world["root"] + os.sep) and str(file)[:1] != "<"


def place() -> str:
    """The file and line of the project's code that is running."""
    frame: Any = sys._getframe()
    while frame and not is_own(frame.f_code.co_filename):
        frame = frame.f_back
    if not frame:
        return "setup.py"
    return f"{os.path.relpath(frame.f_code.co_filename, world['root'])}:{frame.f_lineno}"
