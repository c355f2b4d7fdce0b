"""conda-forge's names for packages: from its mapping, and checked against the channel's index."""

import contextlib
import functools
import os
import re
import select
import subprocess
import sys
from collections.abc import Iterator
from importlib import resources
from typing import NamedTuple

import tomli
from packaging.utils import canonicalize_name

TIME_LIMIT = 30  # seconds
_LIST = """\
import asyncio, sys, rattler
names = asyncio.run(rattler.Gateway().names([sys.argv[1]], ["linux-64", "noarch"]))
print(*(name.normalized for name in names))
"""


class Name(NamedTuple):
    text: str  # perhaps with a bound
    is_absent: bool  # from the channel


@functools.cache
def table(name: str) -> dict[str, str]:
    """`pypi` and `imports` are conda-forge's mapping. The others are in names.toml."""
    files = (resources.files(__package__) / file for file in ("mapping.toml", "names.toml"))
    return {
        k: v for file in files for k, v in _tables(file.read_text("utf-8")).get(name, {}).items()
    }


_tables = functools.cache(tomli.loads)


class Channel:
    def __init__(self, listing: int) -> None:
        self._listing = listing

    def _listed(self) -> list[str]:
        with open(self._listing, encoding="utf-8", closefd=False) as pipe:
            poll = select.poll()
            poll.register(pipe, select.POLLIN)
            text = pipe.read() if poll.poll(TIME_LIMIT * 1000) else ""
        return text.split() if text.endswith("\n") else []

    @functools.cached_property
    def names(self) -> dict[str, set[str]]:
        """By their normal form. There are none if the channel could not be asked."""
        found: dict[str, set[str]] = {}
        for name in self._listed():
            found.setdefault(canonicalize_name(name), set()).add(name)
        return found

    def spelt(self, *choices: str) -> Name:
        """The first of them that the channel has, in its spelling."""
        for choice in choices:
            name, space, bound = choice.partition(" ")
            if own := self.names.get(canonicalize_name(name)):
                return Name((name if name in own else min(own)) + space + bound, False)
        return Name(choices[0], bool(self.names))

    def of_pypi(self, name: str) -> Name:
        """The channel's package of the same name is another, if the mapping has a different one."""
        normal = canonicalize_name(name)
        for_any_cuda = re.sub(r"-cu(da)?1\dx?$", "", normal)  # cupy-cuda12x is cupy
        return self.spelt(*(table("pypi").get(own, own) for own in (normal, for_any_cuda)))

    def of_nvidia(self, name: str) -> Name | None:
        """For a wheel that holds a part of the toolkit, like nvidia-cublas-cu12."""
        part = re.fullmatch(
            r"nvidia-((?:cu|nccl|nv)[\w-]+?|nccl)(-cu\d+)?", canonicalize_name(name)
        )
        if not part:
            return None
        own = self.spelt(
            *(start + part[1].replace("runtime", "cudart") for start in ("lib", "", "cuda-"))
        )
        return None if own.is_absent or not self.names else own

    def of_import(self, name: str) -> Name:
        own = self.of_pypi(name)
        is_preferred = own.is_absent or not self.names or name in table("import-fixes")
        mapped = table("import-fixes").get(name) or table("imports").get(name)
        return self.spelt(mapped) if mapped and is_preferred else own

    def of_header(self, name: str) -> Name | None:
        known = table("headers").get(name.partition("/")[0])
        return self.spelt(known) if known else None

    def of_library(self, name: str) -> Name:
        """For a name in find_package(), in dependency() or after -l."""
        name = name.lower()
        if known := table("libraries").get(name) or table("libraries").get(name.partition("_")[0]):
            return self.spelt(known)
        return self.spelt(name, f"lib{name}-devel", f"lib{name}-dev", f"lib{name}")


@contextlib.contextmanager
def listing() -> Iterator[int]:
    """A pipe for a Channel. The index is downloaded outside the sandbox, beside the other work."""
    url = "/".join(
        filter(None, [os.environ.get("CONDA_CHANNEL_ALIAS", "").rstrip("/"), "conda-forge"])
    )
    command = [sys.executable, "-c", _LIST, url]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd="/"
    ) as process:
        assert process.stdout
        try:
            yield process.stdout.fileno()
        finally:
            process.kill()
