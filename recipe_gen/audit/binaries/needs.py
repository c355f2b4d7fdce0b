"""A package's requirements in one form, from conda's, a wheel's or Debian's."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

_PYTHONS = [f"3.{minor}" for minor in range(8, 20)]
_LINUX = {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
_WINDOWS = {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"}
_OF_WINDOWS = {"win-x86_64": "AMD64", "win-aarch64": "ARM64"}
_LAST = 999  # stands for the end of a series
_DEBIAN_OPERATORS = {"<<": "<", ">>": ">", "=": "=="}
_MATCH_SPEC = re.compile(r"(?:.*::)?([\w.+-]+)\s*([^\[]*)(?:\[(.*)\])?")


class Need(NamedTuple):
    name: str
    versions: str = ""  # as PEP 440 spells them, with | between alternatives
    build: str = ""  # conda's build string, or a wheel's local version
    is_optional: bool = False  # only an extra asks for it
    is_one_file: bool = False  # it gives an address in place of versions


def _conda_clause(clause: str) -> str:
    operator = clause[: len(clause) - len(clause.lstrip("<>=!~"))]
    version = clause.removeprefix(operator).rstrip(".*")
    if not version:
        return ""
    is_series = operator == "=" or (clause.endswith("*") and operator in ("", "==", "!="))
    return ("==" if operator in ("", "=") else operator) + version + ".*" * is_series


def of_conda(spec: str) -> Need:
    if not (parts := _MATCH_SPEC.fullmatch(spec.strip())):
        raise ValueError(f"{spec!r} is not a match spec")
    name, rest, brackets = parts.groups("")
    rest = re.sub(r"\s*([,|])\s*|([<>=])\s+", r"\1\2", rest)
    fields = dict(zip(("version", "build"), re.split(r"\s+|(?<=[\w*])=", rest), strict=False))
    fields |= re.findall(r"""(\w+)=["']([^"']*)""", brackets)
    choices = (choice.split(",") for choice in fields["version"].split("|"))
    versions = "|".join(",".join(map(_conda_clause, clauses)) for clauses in choices)
    return Need(name.lower(), versions, fields.get("build", ""))


def of_wheel(line: str, machine: str, python: str) -> Need | None:
    """None if its marker holds nowhere with this machine and Python. The default is any Linux."""
    need = Requirement(line)

    def holds(extra: str) -> bool:
        targets = itertools.product(
            [machine] if machine else ["x86_64", "aarch64"], [python] if python else _PYTHONS
        )
        return not need.marker or any(
            need.marker.evaluate(
                (_WINDOWS if processor in _OF_WINDOWS else _LINUX)
                | {"extra": extra, "platform_machine": _OF_WINDOWS.get(processor, processor)}
                | {"python_version": release, "python_full_version": f"{release}.0"}
            )
            for processor, release in targets
        )

    is_optional = not holds("")
    if is_optional and not any(map(holds, re.findall(r'extra == "([^"]*)', str(need.marker)))):
        return None
    bounds = str(need.specifier)
    local = re.search(r"(?:\+|%2B)([\w.]+)", need.url or bounds)
    versions = re.sub(r"\+[\w.]+", "", bounds).replace("===", "==")
    name = canonicalize_name(need.name)
    return Need(name, versions, local[1] if local else "", is_optional, bool(need.url))


def of_debian(name: str, relation: tuple[str, str] | None) -> Need:
    operator, version = relation or ("", "")
    upstream = re.match(r"(?:\d+:)?(\d+(?:\.\d+)*)", version)
    return Need(name, _DEBIAN_OPERATORS.get(operator, operator) + upstream[1] if upstream else "")


def _admits(need: Need, version: str) -> bool:
    try:
        return any(version in SpecifierSet(choice) for choice in need.versions.split("|"))
    except InvalidSpecifier:  # conda allows versions that PEP 440 does not
        return True


def series(needs: Sequence[Need]) -> list[tuple[int, int]]:
    """The (major, minor) that all of them admit, sampled at each bound and on both sides of it."""
    samples: set[tuple[int, ...]] = {(0, 0, 0), (_LAST, 0, 0)}
    for named in re.findall(r"\d+(?:\.\d+)*", " ".join(need.versions for need in needs)):
        numbers = (*map(int, named.split(".")), 0)
        major, minor = numbers[:2]
        near = [(major, minor + step) for step in (-1, 0, 1)]
        near += [(major + step, end) for step in (-1, 0, 1) for end in (0, _LAST)]
        samples |= {numbers, *((*two, end) for two in near for end in (0, _LAST) if min(two) >= 0)}
    admitted = (s for s in samples if all(_admits(need, ".".join(map(str, s))) for need in needs))
    return sorted({(sample[0], sample[1]) for sample in admitted})


def majors(needs: Sequence[Need]) -> set[int]:
    """The major versions that they admit, or none if they have no upper bound."""
    found = {major for major, _ in series(needs)}
    return set() if _LAST in found else found
