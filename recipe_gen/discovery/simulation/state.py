"""The request and the report of the current run. Each run is a process of its own."""

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import NoReturn, TypeVar, cast

from .protocol import Report, Request

_Item = TypeVar("_Item")

report = Report()
# __main__.py sets these two before any of the project's code runs.
request = cast("Request", None)
finish: Callable[[], NoReturn]  # sends the report and exits, past any `except` or `finally`


def add_once(items: list[_Item], item: _Item) -> None:
    if item not in items:
        items.append(item)


def record_variable(name: str, default: str | None = None) -> None:
    report.variables.setdefault(name, default)


def cuda_version_macro() -> int:
    """The value of CUDA_VERSION, such as 12090."""
    major, minor = map(int, str(request.cuda).split("."))
    return major * 1000 + minor * 10


def is_in_project(file: object) -> bool:
    path = str(file)
    if path.startswith("<"):  # like <string> or <frozen os>
        return False
    return os.path.abspath(path).startswith(request.root + os.sep)


def current_location() -> str:
    """FILE:LINE of the project's code that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_in_project(frame.f_code.co_filename):
        frame = frame.f_back
    if not frame:
        return "setup.py"
    return f"{os.path.relpath(frame.f_code.co_filename, request.root)}:{frame.f_lineno}"
