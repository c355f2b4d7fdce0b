"""What a project says of itself."""

import email
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from recipe_gen.discovery.static import licences
from recipe_gen.discovery.static.scan import read
from recipe_gen.errors import InputError

# What scikit-build-core asks pip for, unseen in build-system.requires.
_PROVIDERS = {"setuptools_scm": "setuptools-scm", "fancy_pypi_readme": "hatch-fancy-pypi-readme"}


@dataclass(frozen=True)
class Metadata:
    name: str | None
    version: str | None
    summary: str | None
    homepage: str | None
    license: str | None
    license_files: list[str]
    pythons: str  # a specifier
    build_requires: list[str]
    requires: list[str]

    @property
    def python_floor(self) -> str | None:
        return next(iter(re.findall(r"(?:>=|~=)\s*(3\.\d+)", self.pythons)), None)


def pyproject_of(root: Path) -> dict[str, Any]:
    path = root / "pyproject.toml"
    try:
        return tomli.loads(read(path)) if path.is_file() else {}
    except tomli.TOMLDecodeError as error:
        raise InputError(f"the project's pyproject.toml is not valid TOML: {error}") from None


def load(root: Path, setup: Mapping[str, Any]) -> Metadata:
    """From PKG-INFO, then pyproject.toml, then what setup() was given."""
    info = email.message_from_string(
        read(root / "PKG-INFO") if (root / "PKG-INFO").is_file() else ""
    )
    pyproject = pyproject_of(root)
    project = pyproject.get("project", {})

    def first(header: str, key: str, setup_key: str | None = None) -> Any:
        found = (info.get(header), project.get(key), setup.get(setup_key or key))
        return next((value for value in found if value and value != "UNKNOWN"), None)

    urls = [line.partition(",")[2].strip() for line in info.get_all("Project-URL", [])]
    urls += project.get("urls", {}).values()
    urls += setup.get("urls", [])
    declared = first("License-Expression", "license") or info.get("License")
    files = licences.files(root, info.get_all("License-File", []))
    classifiers = (
        info.get_all("Classifier") or project.get("classifiers") or setup.get("classifiers")
    )
    requires = (
        project.get("dependencies")
        or setup.get("install_requires")
        or info.get_all("Requires-Dist")
        or []
    )
    build_requires = pyproject.get("build-system", {}).get("requires", ["setuptools"])
    tool = pyproject.get("tool", {}).get("scikit-build", {})
    providers = " ".join(str(table) for table in tool.get("metadata", {}).values())
    build_requires = [
        *build_requires,
        *tool.get("build", {}).get("requires", ()),
        *(package for name, package in _PROVIDERS.items() if name in providers),
    ]
    return Metadata(
        name=first("Name", "name"),
        version=first("Version", "version"),
        summary=first("Summary", "description"),
        homepage=first("Home-page", "url") or next(iter(urls), None),
        license=licences.of(root, files, declared, classifiers or []),
        license_files=files,
        pythons=first("Requires-Python", "requires-python", "python_requires") or "",
        build_requires=[*build_requires, *setup.get("setup_requires", [])],
        requires=requires,
    )
