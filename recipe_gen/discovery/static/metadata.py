"""A project's name, version, licence and declared requirements."""

import email
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import tomli
from packaging.requirements import InvalidRequirement, Requirement

from recipe_gen.discovery.simulation.protocol import SetupArguments
from recipe_gen.discovery.static import licences
from recipe_gen.discovery.static.scan import read_if_present
from recipe_gen.errors import InputError

# scikit-build-core asks pip for the package of each metadata provider that a project uses.
_PROVIDER_PACKAGES = {
    "setuptools_scm": "setuptools-scm",
    "fancy_pypi_readme": "hatch-fancy-pypi-readme",
}


@dataclass(frozen=True)
class Metadata:
    name: str | None
    version: str | None
    summary: str | None
    homepage: str | None
    license: str | None
    license_files: list[str]
    requires_python: str
    build_requires: list[str]
    requires: list[str]

    @property
    def python_floor(self) -> str | None:
        match = re.search(r"(?:>=|~=)\s*(3\.\d+)", self.requires_python)
        return match[1] if match else None


class ParsedRequirements(NamedTuple):
    valid: list[Requirement]  # only those that apply on Linux
    invalid: list[str]


def parse_requirements(lines: Iterable[str], python: str) -> ParsedRequirements:
    environment = {
        "python_version": python,
        "python_full_version": f"{python}.0",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": "x86_64",
        "extra": "",
    }
    valid, invalid = [], []
    for line in lines:
        text = line.partition("#")[0].strip()
        if not text:
            continue
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            invalid.append(text)
            continue
        if not requirement.marker or requirement.marker.evaluate(environment):
            valid.append(requirement)
    return ParsedRequirements(valid, invalid)


def read_pyproject(root: Path) -> dict[str, Any]:
    try:
        return tomli.loads(read_if_present(root / "pyproject.toml"))
    except tomli.TOMLDecodeError as error:
        raise InputError(f"the project's pyproject.toml is not valid TOML: {error}") from None


def _first_known(*values: Any) -> Any:
    """Old versions of setuptools write UNKNOWN for a field that has no value."""
    return next((value for value in values if value and value != "UNKNOWN"), None)


def _build_requires(pyproject: Mapping[str, Any], setup: SetupArguments) -> list[str]:
    scikit_build = pyproject.get("tool", {}).get("scikit-build", {})
    providers = " ".join(str(table) for table in scikit_build.get("metadata", {}).values())
    return [
        *pyproject.get("build-system", {}).get("requires", ["setuptools"]),
        *scikit_build.get("build", {}).get("requires", ()),
        *(package for name, package in _PROVIDER_PACKAGES.items() if name in providers),
        *setup.get("setup_requires", ()),
    ]


def load(root: Path, setup: SetupArguments) -> Metadata:
    """Prefers PKG-INFO, then pyproject.toml, then what setup() was given."""
    info = email.message_from_string(read_if_present(root / "PKG-INFO"))
    pyproject = read_pyproject(root)
    project = pyproject.get("project", {})

    urls = [line.partition(",")[2].strip() for line in info.get_all("Project-URL", [])]
    urls += [*project.get("urls", {}).values(), *setup.get("project_urls", ())]

    licence = _first_known(info["License-Expression"], project.get("license"), setup.get("license"))
    licence = licence or info["License"] or ""
    if isinstance(licence, dict):  # the older form in pyproject.toml
        licence = licence.get("text", "")
    licence_files = licences.find_files(root, info.get_all("License-File", []))
    classifiers = _first_known(
        info.get_all("Classifier"), project.get("classifiers"), setup.get("classifiers")
    )

    requires_python = _first_known(
        info["Requires-Python"], project.get("requires-python"), setup.get("python_requires")
    )
    # PKG-INFO comes last here, since it lists what the machine that made the sdist required.
    requires = _first_known(
        project.get("dependencies"), setup.get("install_requires"), info.get_all("Requires-Dist")
    )
    return Metadata(
        name=_first_known(info["Name"], project.get("name"), setup.get("name")),
        version=_first_known(info["Version"], project.get("version"), setup.get("version")),
        summary=_first_known(info["Summary"], project.get("description"), setup.get("description")),
        homepage=_first_known(info["Home-page"], project.get("url"), setup.get("url"), *urls),
        license=licences.identify(root, licence_files, str(licence), classifiers or []),
        license_files=licence_files,
        requires_python=requires_python or "",
        build_requires=_build_requires(pyproject, setup),
        requires=requires or [],
    )
