"""Asks the user before a project's code runs without a sandbox."""

import functools
import sys

from recipe_gen.errors import InputError


class NoSandboxError(InputError):
    """No sandbox is available, and the user has not agreed to do without."""


def _explanation(reason: str) -> str:
    return (
        f"the project's build scripts have to be run, and no sandbox is available: {reason}.\n"
        "Without one, they can read and change your files, and use the network."
    )


@functools.cache
def _user_agrees(reason: str) -> bool:
    """Cached, because `update` reads several releases."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    question = f"recipe-gen: {_explanation(reason)}\nRun them anyway? [y/N] "
    print(question, end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def require(reason: str) -> None:
    if not _user_agrees(reason):
        raise NoSandboxError(
            f"{_explanation(reason)}\nNothing was run. If you trust the project, pass --no-sandbox."
        )
