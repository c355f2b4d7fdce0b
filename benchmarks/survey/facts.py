"""What is known of each project: the keys of projects.toml.

In a list, `a{b,c}` stands for the two entries `ab` and `ac`. An entry of `switches`, `archs`,
`tools`, `host`, `libraries` or `run` is a requirement, with `|` between the ways to meet it:

    name          a requirement by conda-forge's name, or a library that the draft lets be missing
    NAME=VALUE    an environment variable
    -DNAME=VALUE  a CMake option, by any route
    part:NAME     a part of the forced toolchain

A name or value may be a shell pattern. A native file is a dotted name or a path from site-packages.
"""

import re
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import tomli


def _expand_braces(entries: list[str]) -> list[str]:
    expanded = []
    for entry in entries:
        if match := re.fullmatch(r"(.*?)\{(.*?)\}(.*)", entry):
            before, choices, after = match.groups()
            expanded += _expand_braces([before + choice + after for choice in choices.split(",")])
        else:
            expanded.append(entry)
    return expanded


def dotted(file: str) -> str:
    """One spelling for a module's name and for any pattern of its file."""
    inside = re.sub(r"^.*(site-packages|SP_DIR\}?)/|^(\*+/)+", "", file)
    return re.sub(r"(\.(cpython|abi3)[^/]*|[.*]*\.so[\d.*]*|\*)$", "", inside).replace("/", ".")


def _pattern(file: str) -> str:
    """Like dotted(), but it keeps a wildcard at the end of the name."""
    if file.removesuffix(".so").endswith("*"):
        return dotted(file) + "*"
    return dotted(file)


Entries = Annotated[list[str], pydantic.AfterValidator(_expand_braces)]
Files = Annotated[Entries, pydantic.AfterValidator(lambda files: list(map(dotted, files)))]
Patterns = Annotated[Entries, pydantic.AfterValidator(lambda files: list(map(_pattern, files)))]


class Project(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, alias_generator=lambda key: key.replace("_", "-")
    )

    pypi: str | None = None  # if that is not the table's name
    version: str
    builder: str
    evidence: Literal["wheel", "conda package", "feedstock", "source"]
    refuse: str | None = None  # why the sdist gives no CUDA package
    conda: str | None = None  # conda-forge's name for it
    torch: str | None = None  # the bounds, or "" for none, if it links torch

    device: Files = []  # the native files of a CUDA build that hold device code,
    plain: Files = []  # those that hold none,
    either: Files = []  # and those that nvcc compiles, but that may have no kernel
    optional: Patterns = []  # those that a draft may leave out
    opt_in: dict[str, str] = {}  # those that a draft must offer, each with its switch
    only_archs: dict[str, list[str]] = {}  # those that are built for some archs alone
    cpu: Patterns | None = None  # the files of a CPU build, if there can be one

    switches: Entries = []
    archs: str | None = None  # if TORCH_CUDA_ARCH_LIST and CUDAARCHS are not enough
    downloads: list[str] = []  # what the build fetches, with no switch against it

    tools: Entries = []
    host: Entries = []
    libraries: Entries = []  # CUDA's
    run: Entries = []
    extra: Entries = []  # requirements that are not needed and do no harm
    unlisted: Entries = []  # those not seen in the channel's index, which a TODO may name

    open: list[Literal["license", "homepage", "summary", "opt-in"]] = []  # only a person can say


def load(path: Path) -> dict[str, Project]:
    tables = tomli.loads(path.read_text(encoding="utf-8"))
    return {name: Project.model_validate(table) for name, table in tables.items()}
