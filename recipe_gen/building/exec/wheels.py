"""CUDA's libraries from NVIDIA's wheels, for a toolkit that has little but the compiler."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from recipe_gen.model import toolkits
from recipe_gen.runtime.toolchain import launch
from recipe_gen.runtime.toolchain.compilers import toolkit_home
from recipe_gen.runtime.toolchain.context import digest

_INCLUDE_VARIABLES = ("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")  # searched after a build's own -I
_SYSTEM_FOLDERS = ("/usr/include", f"/usr/include/{os.uname().machine}-linux-gnu")
_PRINT_PATH = "import sys; print(*sys.path, sep='\\n')"


def python_path(command: Sequence[str]) -> list[str]:
    """Where the command's Python finds its packages, and then where ours does."""
    program = Path(shutil.which(command[0]) or "")
    is_script = re.fullmatch(r"pip[\d.]*|pyproject-build", program.name)
    if not re.fullmatch(r"python[\d.]*t?", program.name):
        program = Path(shutil.which("python3", path=program.parent if is_script else None) or "")
    if not program.is_file():
        return sys.path
    said = subprocess.run([program, "-c", _PRINT_PATH], capture_output=True, text=True, check=False)
    return [*filter(None, said.stdout.splitlines()), *sys.path]


def _folders(path: Sequence[str], major: str) -> Iterator[Path]:
    """CUDA 13's libraries share one. Before that, each has its own."""
    for site in map(Path, path):
        for folder in sorted(site.glob("nvidia/*/")):
            if folder.name == f"cu{major}" or any(site.glob(f"nvidia_{folder.name}_cu{major}-*")):
                yield folder


def _libraries_in(folder: Path) -> set[str]:
    headers = [path.name for path in folder.glob("*.h")]
    return {
        library.name
        for library in toolkits.libraries()
        if library.links and any(re.fullmatch(library.headers, name) for name in headers)
    }


def _link_folder(folders: Sequence[Path]) -> Path:
    """A wheel has libcublas.so.13, and -lcublas looks for libcublas.so."""
    files = [path for folder in folders for path in sorted(folder.glob("lib/lib*.so.*"))]
    links = launch.home() / f"links-{digest(files)}"
    links.mkdir(exist_ok=True)
    for file in files:
        link = links / re.sub(r"\.so\..*", ".so", file.name)
        if not link.is_symlink():
            link.symlink_to(file)
    return links


def lent(
    nvcc: str, cuda: str, path: Sequence[str], env: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The libraries that only wheels have, and the variables with which compilers find them."""
    home = toolkit_home(nvcc)
    given = (f for v in ("CPATH", *_INCLUDE_VARIABLES) for f in env.get(v, "").split(os.pathsep))
    places = [*map(Path, filter(None, (*given, *_SYSTEM_FOLDERS))), home / "include"]
    found = set().union(*map(_libraries_in, [*places, *home.glob("targets/*/include")]))
    names: list[str] = []
    folders: list[Path] = []
    for folder in _folders(path, cuda.partition(".")[0]):
        if new := sorted(_libraries_in(folder / "include") - found):
            names, folders, found = names + new, [*folders, folder], found.union(new)
    if not folders:
        return [], {}
    added = {name: [str(folder / "include") for folder in folders] for name in _INCLUDE_VARIABLES}
    added["LIBRARY_PATH"] = [str(_link_folder(folders))]
    return names, {v: os.pathsep.join(filter(None, [env.get(v), *own])) for v, own in added.items()}
