"""The files of an environment as they would be with the package installed. Nothing is written."""

import contextlib
import importlib.metadata
import json
import os
import re
from pathlib import Path, PurePosixPath

from packaging.utils import canonicalize_name

from recipe_gen.audit.binaries import linking
from recipe_gen.audit.binaries.facts import Package
from recipe_gen.audit.binaries.linking import Linking
from recipe_gen.errors import InputError

_MOST_LINKS = 40  # as in Linux
_WHEEL_DATA = re.compile(r"[^/]+\.data/(\w+)/(.*)")
_PLACEHOLDER = re.compile(r".*_placehold[^/]*|/opt/anaconda1anaconda2anaconda3")
_SYSTEM_CACHE = Path("/etc/ld.so.cache")
_SYSTEM_FOLDERS = [
    *("/lib/{}-linux-gnu", "/usr/lib/{}-linux-gnu"),
    *("/lib64", "/usr/lib64", "/lib", "/usr/lib"),
]
_NOWHERE = "/package"  # where a package goes when there is no environment


def _sites(root: Path) -> list[Path]:
    found = [*root.glob("lib*/python3*/site-packages"), *root.glob("lib/python3/dist-packages")]
    return sorted({path.resolve() for path in found})


def _python(root: Path) -> Path | None:
    named = (root / "bin" / name for name in ("python3", "python"))
    return next((path.resolve() for path in named if path.is_file()), None)


def python_release(root: Path) -> str:
    """Like 3.12 or 3.13t, or nothing if the environment does not show it."""
    names = [site.parent.name for site in _sites(root)]
    if len(names) != 1 and (python := _python(root)):
        names = [python.name]
    release = re.fullmatch(r"python(3\.\d+t?)", " ".join(names))
    return release[1] if release else ""


def _base_sites(root: Path) -> list[Path]:
    """Those of the Python behind a venv, if the venv sees them."""
    settings = root / "pyvenv.cfg"
    text = settings.read_text(errors="replace") if settings.is_file() else ""
    home = re.search(r"^home *= *(.+)", text, re.MULTILINE)
    if home and re.search(r"(?im)^include-system-site-packages *= *true", text):
        return _sites(Path(home[1].strip()).parent)
    return []


def _installed_files(package: Package, root: Path) -> set[str]:
    """Those of the package's installed release, which an installer would remove first."""
    about, paths = package.metadata, []
    if about and about.kind == "conda":
        for record in root.glob("conda-meta/*.json"):
            if record.stem.rsplit("-", 2)[0] == about.name:
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    paths += [root / name for name in json.loads(record.read_bytes())["files"]]
    elif about and about.kind == "wheel":
        for info in (info for site in _sites(root) for info in site.glob("*.dist-info")):
            if canonicalize_name(info.name.partition("-")[0]) == about.name:
                files = importlib.metadata.PathDistribution(info).files or ()
                paths += [info.parent / file for file in files]
    return set(map(os.path.normpath, paths))


class Environment:
    """With no root, it holds the package and nothing else."""

    def __init__(self, package: Package, root: Path | None) -> None:
        self.is_real = root is not None
        self.root = str(root.resolve()) if root else _NOWHERE
        self.python: str | None = None  # the interpreter's real file
        self.sites = [f"{self.root}/lib/python3/site-packages"]
        self._cached: list[str] = []
        self._replaced = _installed_files(package, Path(self.root)) if root else set()
        if root:
            self._survey(Path(self.root))
        # With no Python to say where libraries are, the environment is taken for a system's root.
        is_debian = package.metadata is not None and package.metadata.kind == "debian"
        self._is_system = is_debian or not self.python
        self.places = {name: self._place(package, name) for name in package.files}
        self.names = {place: name for name, place in self.places.items()}
        self._links = {self.places[name]: target for name, target in package.links.items()}
        self._folders = {str(up) for place in self.names for up in PurePosixPath(place).parents}
        self._read: dict[str, Linking | None] = dict.fromkeys(self.names)
        self._read |= {self.places[binary.name]: binary.linking for binary in package.binaries}

    def _survey(self, root: Path) -> None:
        self.python = str(python) if (python := _python(root)) else None
        own = f"python{python_release(root)}"
        sites = sorted(_sites(root), key=lambda site: site.parent.name != own)
        self.sites = list(map(str, sites + _base_sites(root))) or self.sites
        if _SYSTEM_CACHE.is_file():
            paths = re.findall(rb"(?<=\0)/[ -~]+\.so[ -~]*", _SYSTEM_CACHE.read_bytes())
            self._cached = [path.decode() for path in paths]

    def _place(self, package: Package, name: str) -> str:
        """Where a file is installed. A library or a folder with no metadata stays where it is."""
        if not package.metadata:
            path = package.path.resolve()
            return str(path if package.is_library else path / name)
        site = self.sites[0]
        if package.metadata.kind == "wheel":
            scheme, rest = data.groups() if (data := _WHEEL_DATA.fullmatch(name)) else ("", name)
            folder = {"data": self.root, "scripts": f"{self.root}/bin"}.get(scheme, site)
        elif name.startswith("site-packages/"):  # conda's place for what suits any Python
            folder, rest = site, name.removeprefix("site-packages/")
        else:
            folder, rest = self.root, name
        parent, _, last = os.path.join(folder, rest).rstrip("/").rpartition("/")
        return os.path.normpath(f"{os.path.realpath(parent) if self.is_real else parent}/{last}")

    def expand(self, folder: str, path: str) -> str:
        """An entry of the search path of the file at `path`."""
        folder = _PLACEHOLDER.sub(lambda _: self.root, folder, count=1)
        return re.sub(r"\$(ORIGIN\b|\{ORIGIN\})", lambda _: os.path.dirname(path), folder)

    def system_paths(self, name: str, machine: str) -> list[str]:
        """Where the loader looks last: in its cache, and in the folders that it is built with."""
        if not self.is_real:
            return []
        usual = [folder.format(machine) for folder in _SYSTEM_FOLDERS]
        folders = [self.root + folder for folder in usual if self._is_system]
        cached = [path for path in self._cached if path.endswith(f"/{name}")]
        return [*(f"{f}/{name}" for f in folders), *cached, *(f"{f}/{name}" for f in usual)]

    def resolve(self, path: str) -> str | None:
        """The real file behind a path, through the links of the package and the environment."""
        if not path.startswith("/"):  # it depends on the user's working directory
            return None
        done, waiting, followed = "/", path.split("/")[::-1], 0
        while waiting and followed <= _MOST_LINKS:
            here = os.path.normpath(os.path.join(done, waiting.pop()))
            is_own = here in self.names or here in self._folders
            if here in self._replaced and not is_own:
                return None
            if here in self._links or (not is_own and self.is_real and os.path.islink(here)):
                target = self._links.get(here) or os.readlink(here)
                done = "/" if target.startswith("/") else done
                waiting += target.split("/")[::-1]
                followed += 1
            elif is_own or (self.is_real and os.path.exists(here)):
                done = here
            else:
                return None
        return None if waiting else done

    def read(self, real: str) -> Linking | None:
        if real not in self._read:
            try:
                is_there = self.is_real and os.path.isfile(real)
                self._read[real] = linking.read(Path(real)) if is_there else None
            except ValueError as error:
                raise InputError(f"{real}, in the environment, is damaged: {error}.") from None
        return self._read[real]

    def in_sites(self, pattern: str) -> list[str]:
        sites = map(Path, self.sites if self.is_real else ())
        return [str(path) for site in sites for path in sorted(site.glob(pattern))]
