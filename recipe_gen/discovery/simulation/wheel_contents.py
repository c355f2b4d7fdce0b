"""The folder that stands for the unpacked wheel."""

from pathlib import Path
from typing import NoReturn

from . import products, state
from .protocol import NativeFile


def folder() -> str:
    return f"{state.request.build_folder}/wheel"


def add_package(name: str, source: str, destination: str) -> None:
    """Copies only the libraries that the build has put among the package's sources."""
    package = Path(destination, *name.split("."))
    package.mkdir(parents=True, exist_ok=True)
    state.report.setup.setdefault("packages", []).append(name)
    for path, product in products.shared_libraries(source):
        products.write(package / path, product)


def native_files() -> list[NativeFile]:
    return [NativeFile(product, path=path) for path, product in products.shared_libraries(folder())]


def report_and_finish() -> NoReturn:
    state.report.native_files = native_files()
    state.finish()
