"""Finds the Python distributions that a command installed, or was asked to install."""

import importlib.metadata
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from recipe_gen.audit.libraries import TORCH_PACKAGE
from recipe_gen.building.exec.command_line import CommandLine
from recipe_gen.building.exec.outputs import LIBRARY

BUNDLED = re.compile(r"[^/]+\.libs/")  # other people's libraries, which auditwheel has copied in
_DESTINATION_VARIABLES = (
    "PIP_TARGET",
    "PIP_PREFIX",
    "PIP_PYTHON",
    "UV_PROJECT_ENVIRONMENT",
    "UV_PYTHON",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
)
# Looser than packaging's parser, as a requirements file also has comments and hashes.
_REQUIREMENT_NAME = re.compile(r"\s*([A-Za-z0-9][\w.-]*)\s*(?:$|[\[<>=!~@;(#])")
_ARCHIVE_NAME = re.compile(r"([\w.-]+?)-\d.*\.(whl|tar\.gz|zip)")


@dataclass(frozen=True)
class Install:
    name: str
    version: str
    libraries: list[Path]
    is_new: bool  # the command installed it, and did not just find it there
    is_prebuilt: bool  # it comes as a wheel from an index, and was not built here

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"


@dataclass(frozen=True)
class Installed:
    requested: list[Install]  # not those that came only as dependencies
    new_files: set[Path]  # of every distribution that the command installed


def required_names(requirements: Iterable[str]) -> set[str]:
    matches = map(_REQUIREMENT_NAME.match, requirements)
    return {canonicalize_name(match[1]) for match in matches if match}


@dataclass(frozen=True)
class _DistInfo:
    path: Path

    @property
    def name(self) -> str:
        return canonicalize_name(self.path.name.partition("-")[0])

    @property
    def _distribution(self) -> importlib.metadata.Distribution:
        return importlib.metadata.PathDistribution(self.path)

    def is_written_since(self, start_ns: int) -> bool:
        return (self.path / "RECORD").stat().st_mtime_ns >= start_ns

    def origin(self) -> str | None:
        """The URL of the folder or archive that it was installed from. None for an index."""
        try:
            return str(json.loads((self.path / "direct_url.json").read_bytes())["url"]).rstrip("/")
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def dependencies(self) -> set[str]:
        return required_names(self._distribution.requires or ()) - {self.name}

    def files(self) -> list[Path]:
        site = self.path.parent
        return [Path(os.path.normpath(site / file)) for file in self._distribution.files or ()]

    def libraries(self) -> list[Path]:
        libraries = [p for p in self.files() if LIBRARY.fullmatch(p.name) and p.is_file()]
        return [p for p in libraries if not BUNDLED.match(os.path.relpath(p, self.path.parent))]

    def is_prebuilt(self) -> bool:
        """A build makes a linux_x86_64 wheel. Torch's own index has had such wheels too."""
        return bool(
            "manylinux" in (self._distribution.read_text("WHEEL") or "")
            or "conda" in (self._distribution.read_text("INSTALLER") or "")
            or self.name.startswith("nvidia-")
            or TORCH_PACKAGE.fullmatch(self.name)
        )


def _sites_at(place: Path) -> list[Path]:
    """A place may be a program in an environment, an environment, or pip's --target."""
    root = place.parent.parent if place.parent.name == "bin" else place
    try:
        return [root, *root.glob("lib*/python3*/site-packages")]
    except OSError:
        return []


def _site_folders(command: CommandLine) -> list[Path]:
    """Wherever it may have installed, with the likeliest first."""
    from_variables = [Path(os.environ[v]) for v in _DESTINATION_VARIABLES if os.environ.get(v)]
    on_path = [Path(path) for path in map(shutil.which, ("pip", "python")) if path]
    uv_environments = [folder / ".venv" for folder in (Path.cwd(), *Path.cwd().parents)]
    if Path(command.words[0]).name == "uv":
        places = [*command.paths, *from_variables, *uv_environments, *on_path]
    else:
        places = [*command.paths, *on_path, *from_variables, *uv_environments]
    folders = [site for place in places for site in _sites_at(place)]
    folders += map(Path, command.python_path())
    return list(dict.fromkeys(folder.resolve() for folder in folders if os.path.isdir(folder)))


def _requested_names(arguments: list[str]) -> set[str]:
    requirements = list(arguments)
    for flag, value in itertools.pairwise(arguments):
        if flag in ("-r", "--requirement", "--requirements") and os.path.isfile(value):
            requirements += Path(value).read_text("utf-8-sig", errors="replace").splitlines()
    for argument in arguments:
        if archive := _ARCHIVE_NAME.fullmatch(argument.rpartition("/")[2]):
            requirements.append(archive[1])
    return required_names(requirements)


def _named_by(command: CommandLine, candidates: list[_DistInfo]) -> list[_DistInfo]:
    """For each distribution that the command names, by name or by path, the first of its copies."""
    arguments = command.install_arguments
    names = _requested_names(arguments)
    paths = (argument.partition("[")[0] for argument in arguments)  # without extras
    origins = {Path(path).resolve().as_uri() for path in paths if os.path.exists(path)}
    first_copies: dict[str, _DistInfo] = {}
    for info in candidates:
        if info.name in names or (origins and info.origin() in origins):
            first_copies.setdefault(info.name, info)
    return list(first_copies.values())


def find(command: CommandLine, start_ns: int) -> Installed:
    """`start_ns` is the file time at which the command started."""
    infos = []
    for folder in _site_folders(command):
        infos += [_DistInfo(record.parent) for record in sorted(folder.glob("*.dist-info/RECORD"))]
    new = [info for info in infos if info.is_written_since(start_ns)]
    requested = _named_by(command, new + infos)
    dependencies = {name for info in {*new, *requested} for name in info.dependencies()}
    # A new one counts as requested too, unless it came from an index as another's dependency.
    for info in new:
        if info not in requested and (info.origin() or info.name not in dependencies):
            requested.append(info)
    installs = [
        Install(
            name=info.name,
            version=info.path.stem.partition("-")[2],
            libraries=info.libraries(),
            is_new=info in new,
            is_prebuilt=info.is_prebuilt(),
        )
        for info in requested
    ]
    return Installed(installs, new_files={path for info in new for path in info.files()})
