"""Finds the Python distributions that a command installed, or was asked to install."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from recipe_gen.audit.libraries import TORCH_PACKAGE
from recipe_gen.building.exec.command_line import CommandLine
from recipe_gen.building.exec.outputs import LIBRARY

_DESTINATION_VARIABLES = (
    *("PIP_TARGET", "PIP_PREFIX", "PIP_PYTHON", "UV_PROJECT_ENVIRONMENT", "UV_PYTHON"),
    *("VIRTUAL_ENV", "CONDA_PREFIX"),
)
_REQUIREMENT = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:$|[\[<>=!~@;(#])")
_ARCHIVE = re.compile(r"([\w.-]+?)-\d.*\.(whl|tar\.gz|zip)")
BUNDLED = re.compile(r"[^/]+\.libs/")  # other people's libraries, which auditwheel has copied in


class Install(NamedTuple):
    name: str
    version: str
    libraries: list[Path]
    is_new: bool  # the command installed it, and did not just find it there
    is_prebuilt: bool  # it comes as a wheel from an index, and was not built here

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"


class Installed(NamedTuple):
    requested: list[Install]  # not those that came only as dependencies
    new_files: set[Path]  # of every distribution that the command installed


def required_names(requirements: Iterable[str]) -> set[str]:
    matches = map(_REQUIREMENT.match, requirements)
    return {canonicalize_name(match[1]) for match in matches if match}


def _requested_names(command: CommandLine) -> set[str]:
    arguments = command.install_arguments
    requirements = list(arguments)
    for flag, value in itertools.pairwise(arguments):
        if flag in ("-r", "--requirement", "--requirements") and os.path.isfile(value):
            requirements += Path(value).read_text(errors="replace").splitlines()
    archives = (_ARCHIVE.fullmatch(word.rpartition("/")[2]) for word in arguments)
    return required_names([*requirements, *(archive[1] for archive in archives if archive)])


def _sites_at(place: Path) -> list[Path]:
    """A place may be a program in an environment, an environment, or pip's --target."""
    root = place.parent.parent if place.parent.name == "bin" else place
    with contextlib.suppress(OSError):
        return [root, *root.glob("lib*/python3*/site-packages")]
    return []


def _site_folders(command: CommandLine, python_path: Sequence[str]) -> list[Path]:
    """Wherever it may have installed, with the likeliest first."""
    chosen = [Path(os.environ[name]) for name in _DESTINATION_VARIABLES if os.environ.get(name)]
    by_default = [Path(path) for path in map(shutil.which, ("pip", "python")) if path]
    uv_environments = [folder / ".venv" for folder in (Path.cwd(), *Path.cwd().parents)]
    if Path(command.words[0]).name == "uv":
        places = [*command.paths, *chosen, *uv_environments, *by_default]
    else:
        places = [*command.paths, *by_default, *chosen, *uv_environments]
    folders = [*(site for place in places for site in _sites_at(place)), *map(Path, python_path)]
    return list(dict.fromkeys(folder.resolve() for folder in folders if os.path.isdir(folder)))


def _origin(info: Path) -> str | None:
    """The URL of the folder or archive that it was installed from. None if that was an index."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((info / "direct_url.json").read_bytes())["url"]).rstrip("/")
    return None


def _name(info: Path) -> str:
    return canonicalize_name(info.name.partition("-")[0])


def _files(info: Path) -> list[Path]:
    listed = importlib.metadata.PathDistribution(info).files or ()
    return [Path(os.path.normpath(info.parent / file)) for file in listed]


def _libraries(info: Path) -> list[Path]:
    return [
        path
        for path in _files(info)
        if LIBRARY.fullmatch(path.name) and path.is_file()
        if not BUNDLED.match(os.path.relpath(path, info.parent))
    ]


def _is_prebuilt(info: Path) -> bool:
    """A build makes a linux_x86_64 wheel. Torch's own index has had such wheels too."""
    distribution = importlib.metadata.PathDistribution(info)
    return bool(
        "manylinux" in (distribution.read_text("WHEEL") or "")
        or "conda" in (distribution.read_text("INSTALLER") or "")
        or _name(info).startswith("nvidia-")
        or TORCH_PACKAGE.fullmatch(_name(info))
    )


def _requested(command: CommandLine, infos: list[Path]) -> list[Path]:
    """For each distribution that the command names, the first of its copies."""
    names = _requested_names(command)
    paths = (word.partition("[")[0] for word in command.install_arguments)
    origins = {Path(path).resolve().as_uri() for path in paths if os.path.exists(path)}
    first_copies: dict[str, Path] = {}
    for info in infos:
        if _name(info) in names or (origins and _origin(info) in origins):
            first_copies.setdefault(_name(info), info)
    return list(first_copies.values())


def find(command: CommandLine, python_path: Sequence[str], start: int) -> Installed:
    """`start` is a file time, in ns."""
    infos = [
        record.parent
        for folder in _site_folders(command, python_path)
        for record in sorted(folder.glob("*.dist-info/RECORD"))
    ]
    new = [info for info in infos if (info / "RECORD").stat().st_mtime_ns >= start]
    chosen = _requested(command, new + infos)
    dependencies: set[str] = set()
    for info in {*new, *chosen}:
        requirements = importlib.metadata.PathDistribution(info).requires or ()
        dependencies |= required_names(requirements) - {_name(info)}
    for info in new:
        if info not in chosen and (_origin(info) or _name(info) not in dependencies):
            chosen.append(info)
    requested = [
        Install(
            name=_name(info),
            version=info.stem.partition("-")[2],
            libraries=_libraries(info),
            is_new=info in new,
            is_prebuilt=_is_prebuilt(info),
        )
        for info in chosen
    ]
    return Installed(requested, {path for info in new for path in _files(info)})
