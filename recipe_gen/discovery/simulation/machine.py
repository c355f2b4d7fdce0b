"""The simulated machine's environment, network and clock."""

import os
import socket
import sys
import time
import urllib.error
from pathlib import Path
from typing import Any, NoReturn

from . import cuda_number, is_own, place, programs, record, seen, world


class _Environment(dict[str, str]):
    """Records the variables that the project's own code reads."""

    def get(self, name: str, default: Any = None) -> Any:
        caller: Any = sys._getframe(1)
        while caller.f_globals.get("__name__") in ("os", __name__):
            caller = caller.f_back
        if is_own(caller.f_code.co_filename):
            note_variable(name, default if isinstance(default, str) else None)
        return super().get(name, default)

    def __contains__(self, name: Any) -> bool:
        return self.get(name) is not None

    def __getitem__(self, name: str) -> str:
        self.get(name)
        return super().__getitem__(name)

    def keys(self) -> Any:
        return self

    def copy(self) -> "_Environment":
        return _Environment(self.items())


def note_variable(name: str, default: str | None = None) -> None:
    seen.setdefault("variables", {}).setdefault(name, default)


def download(url: object, *_: Any, **__: Any) -> NoReturn:
    record("downloads", f"{place()} {url}")
    raise urllib.error.URLError("downloads are off while recipe-gen reads the build")


def _refuse_the_outside(event: str, arguments: Any) -> None:
    if event == "urllib.Request" and not arguments[0].startswith(("file:", "data:")):
        download(arguments[0])
    is_new_socket = event == "socket.__new__" and arguments[1] != socket.AF_UNIX
    if is_new_socket or event in ("socket.connect", "socket.getaddrinfo"):
        download("a connection")
    if event.startswith(("os.exec", "os.posix_spawn", "os.spawn")):
        raise OSError(f"{event} is off while recipe-gen reads the build")


def _write_version() -> None:
    """Where conda-forge's toolkit has it. That has no version.json."""
    for name, macro in (("cuda.h", "CUDA_VERSION"), ("cuda_runtime_api.h", "CUDART_VERSION")):
        Path(world["home"], "include", name).write_text(f"#define {macro} {cuda_number()}\n")


def install() -> None:
    home = world["home"]
    if world["cuda"]:
        _write_version()
    toolkit = dict.fromkeys(("CUDA_HOME", "CUDA_PATH"), home) if world["cuda"] else {}
    path = f"{home}/bin" if world["cuda"] else f"{home}/no-nvcc"
    own = {"PATH": path, "HOME": home, "TMPDIR": home}
    vars(os)["environ"] = _Environment(own | toolkit | world["env"])
    vars(time)["sleep"] = lambda _: None
    sys.executable = f"{home}/bin/python"
    programs.install()
    sys.addaudithook(_refuse_the_outside)
