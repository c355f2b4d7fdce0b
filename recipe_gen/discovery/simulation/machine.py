"""The simulated machine's environment variables, network and clock."""

import os
import socket
import sys
import time
import urllib.error
from pathlib import Path
from typing import Any, NoReturn

from . import processes, state


class _RecordingEnvironment(dict[str, str]):
    """Replaces os.environ, and records the variables that the project's own code reads."""

    def get(self, name: str, default: Any = None) -> Any:
        caller: Any = sys._getframe(1)
        while caller.f_globals.get("__name__") in ("os", __name__):
            caller = caller.f_back
        if state.is_in_project(caller.f_code.co_filename):
            state.record_variable(name, default if isinstance(default, str) else None)
        return super().get(name, default)

    def __contains__(self, name: Any) -> bool:
        return self.get(name) is not None

    def __getitem__(self, name: str) -> str:
        self.get(name)
        return super().__getitem__(name)

    def keys(self) -> Any:
        return self  # so that `name in os.environ.keys()` is recorded too

    def copy(self) -> "_RecordingEnvironment":
        return _RecordingEnvironment(self.items())


def refuse_download(url: object, *_: Any, **__: Any) -> NoReturn:
    state.add_once(state.report.downloads, f"{state.current_location()} {url}")
    raise urllib.error.URLError("downloads are off while recipe-gen reads the build")


def _refuse_network_and_exec(event: str, arguments: Any) -> None:
    """An audit hook."""
    if event == "urllib.Request" and not arguments[0].startswith(("file:", "data:")):
        refuse_download(arguments[0])
    opens_network_socket = event == "socket.__new__" and arguments[1] != socket.AF_UNIX
    if opens_network_socket or event in ("socket.connect", "socket.getaddrinfo"):
        refuse_download("a connection")
    if event.startswith(("os.exec", "os.posix_spawn", "os.spawn")):
        raise OSError(f"{event} is off while recipe-gen reads the build")


def _write_version_headers() -> None:
    """conda-forge's toolkit has no version.json, so these are where a script finds the version."""
    include = Path(state.request.toolkit_folder, "include")
    version = state.cuda_version_macro()
    (include / "cuda.h").write_text(f"#define CUDA_VERSION {version}\n")
    (include / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION {version}\n")


def install() -> None:
    toolkit = state.request.toolkit_folder
    env = {"PATH": f"{toolkit}/no-nvcc", "HOME": toolkit, "TMPDIR": toolkit}
    if state.request.cuda:
        env |= {"PATH": f"{toolkit}/bin", "CUDA_HOME": toolkit, "CUDA_PATH": toolkit}
        _write_version_headers()
    vars(os)["environ"] = _RecordingEnvironment(env | state.request.env)
    vars(time)["sleep"] = lambda _: None
    sys.executable = f"{toolkit}/bin/python"
    processes.install()
    sys.addaudithook(_refuse_network_and_exec)
