"""Reads a draft: what each variant would get, and what its TODOs are about."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.survey.facts import dotted
from recipe_gen.errors import InputError
from recipe_gen.model import environment, matrix, requirements, review
from recipe_gen.model.conditions import NEVER, Entry
from recipe_gen.model.entries import Expand
from recipe_gen.model.manifest import Manifest, Module
from recipe_gen.model.variant import Variant

# A TODO's subject is the first of these that it fits.
TOPICS = {
    "maintainers": r"^maintainers\b",
    "license": r"\blicen[cs]e",
    "homepage": r"\bhomepage\b",
    "summary": r"^summary\b",
    "functions": r"^functions\b",
    "opt-in": r"turn on|opt-in",
    "downloads": r"download|fetch",
    "modules": r"module|extension|its sources",
    "switches": r"switch|option|variable",
    "archs": r"\barch",
    "torch": r"\b(py)?torch\b",
    "cpu": r"\bcpu\b",
    "requirements": r"requirement|conda|channel",
    "name": r"^name\b",
}
_DEFINE = re.compile(r"(?:-D ?|cmake\.define\.)(\w+)(?::\w+)?=[\"']?([^\s\"']*)")
_BOOLEANS = dict.fromkeys(("1", "TRUE", "YES", "ON"), "ON")
_BOOLEANS |= dict.fromkeys(("0", "FALSE", "NO", "OFF"), "OFF")
_PLACEHOLDER = Module(name="placeholder")


class Todo(NamedTuple):
    text: str  # with the key that it stands beside
    topics: list[str]

    @property
    def main_topic(self) -> str:
        return self.topics[0] if self.topics else "other"

    def mentions(self, name: str) -> bool:
        pattern = "[-_.]".join(map(re.escape, re.split(r"[-_.]", name)))
        return bool(re.search(rf"(?<![\w-]){pattern}(?![\w-])", self.text, re.IGNORECASE))


def topics(text: str) -> list[str]:
    return [topic for topic, words in TOPICS.items() if re.search(words, text, re.IGNORECASE)]


def todos(text: str) -> list[Todo]:
    """Each `TODO:` with its line, and with any lines of comment below that are indented."""
    matches = re.findall(r"^.*#.*\bTODO:.*(?:\n *#  +(?!.*TODO:).*)*", text, re.MULTILINE)
    return [Todo(todo, topics(todo)) for todo in map(str.strip, matches)]


def file_of(module: Module) -> str:
    return dotted(module.file) if module.file else module.name


@dataclass(frozen=True)
class Build:
    """What one variant of the draft would get."""

    variant: Variant
    modules: dict[str, Module]
    at_build: set[str]  # the names of its build and host requirements
    at_run: set[str]
    settings: set[str]  # spelt as facts.py describes

    def meets(self, requirement: str, packages: Iterable[str] = ()) -> bool:
        """Whether one of its settings, or one of these packages, meets a requirement."""
        available = [*self.settings, *packages]
        return any(fnmatch.filter(available, pattern) for pattern in requirement.split("|"))


def _applying(entries: Iterable[Entry], variant: Variant) -> list[Entry]:
    return [entry for entry in entries if variant.remainder(entry.when) != NEVER]


def _text(entry: Entry) -> str:
    return entry.value.template if isinstance(entry.value, Expand) else str(entry.value)


def _package_names(entries: Iterable[Entry], variant: Variant) -> set[str]:
    names = map(requirements.name_of, _applying(entries, variant))
    return {name for name in names if name}


def _settings(manifest: Manifest, variant: Variant) -> set[str]:
    build = manifest.build
    env = environment.shared(manifest.switches)
    env |= {name: _text(entry) for name, entry in variant.env}
    steps = [*build.cmake_args, *build.config_settings, *build.before, *build.install]
    defines = _DEFINE.findall(" ".join([*env.values(), *map(_text, _applying(steps, variant))]))
    defines += re.findall(r"(\w+)=([^;]*)", env.get("SKBUILD_CMAKE_DEFINE", ""))

    settings = {f"{name}={value}" for name, value in env.items()}
    settings |= {f"-D{name}={_BOOLEANS.get(value.upper(), value)}" for name, value in defines}
    settings |= {f"part:{part}" for part in manifest.forcing.parts}
    settings |= set(map(_text, _applying(build.missing_libraries, variant)))
    return settings


def _build(manifest: Manifest, variant: Variant) -> Build:
    package = manifest.every_output()[0]
    resolved = requirements.resolve(manifest, package, package, [variant])
    modules = [module for module in variant.modules if module.name != _PLACEHOLDER.name]
    return Build(
        variant=variant,
        modules={file_of(module): module for module in modules},
        at_build=_package_names([*resolved.build, *resolved.host], variant),
        at_run=_package_names(resolved.run, variant),
        settings=_settings(manifest, variant),
    )


def builds(manifest: Manifest) -> tuple[list[Build], list[str]]:
    """Its variants on linux-64, and why `render` would refuse it."""
    flags = matrix.Flags(platform=["linux-64"])
    variants, refusals = [], []
    try:
        variants = matrix.cpu_and_cuda(manifest, flags)
        review.check(manifest, variants)
    except InputError as error:
        refusals = [line.strip() for line in str(error).splitlines()]
    if not variants:  # if it only lacks a module with device code, the rest can still be judged
        padded = manifest.model_copy(update={"modules": [*manifest.modules, _PLACEHOLDER]})
        variants = matrix.cpu_and_cuda(padded, flags)
    return [_build(manifest, variant) for variant in variants], refusals
