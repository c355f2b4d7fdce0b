"""What a package says about itself, in conda's, a wheel's or Debian's words."""

import email
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packaging.utils import canonicalize_name

from recipe_gen.audit.binaries import needs
from recipe_gen.audit.binaries.needs import Need
from recipe_gen.files.output import MARK

FILES = re.compile(
    r"info/(index|hash_input|(recipe(/parent)?|test)/(runtime|op_test/expected))\.json"
    r"|share/recipe-gen/[^/]+\.archs"
    r"|[^/]+\.dist-info/(METADATA|WHEEL)|DEBIAN/control"
)
_GPU_NEEDS = re.compile(
    r"__cuda|cuda-version|cudatoolkit|(cuda-|lib)cudart.*|nvidia-cuda-runtime.*|libamdhip64.*"
)
# As conda, wheels and Debian end a platform's name.
_MACHINES = {
    "x86_64": r"linux-64|.*linux.*_x86_64|amd64",
    "aarch64": r".*linux.*aarch64|arm64",
    "ppc64le": r".*linux.*ppc64le|ppc64el",
    "win-x86_64": r"win-64|win_amd64",
    "win-aarch64": r"win.arm64",
}
_OLD_MANYLINUX = {"manylinux1": (2, 5), "manylinux2010": (2, 12), "manylinux2014": (2, 17)}
ABI3 = "abi3"
ANY_PYTHON = "every Python 3"
Needs = Mapping[str, list[Need]]  # by name
Floor = tuple[tuple[int, int], str]  # a release of glibc, and the words that promise it


@dataclass(frozen=True)
class Metadata:
    kind: str  # conda, wheel or debian
    title: str
    depends: Needs
    gpu_claim: str | None  # the words in which it claims GPU code
    cuda: str | None = None  # the CUDA version that it was built with, or "None"
    expected: Mapping[str, Any] = field(default_factory=dict)  # the data of its recipe's op test
    is_split: bool = False  # one package for each backend, which its name and needs give away
    extras: Needs = field(default_factory=dict)  # what a wheel installs only on request
    machines: frozenset[str] = frozenset()  # the processors that it is for, if it says
    glibc: Floor | None = None  # the oldest that it may be installed with
    python: str = (
        ""  # the one Python that it is for, like 3.12 or 3.13t, or else ABI3 or ANY_PYTHON
    )
    name: str = ""
    version: str = ""
    is_pure: bool = False  # it says that it installs on every platform
    has_abi_tag: bool = False  # a wheel whose tag says that it holds extension modules
    # Only of conda packages:
    platform: str = ""
    is_for_jetson: bool = False
    recorded: str = ""  # the targets that its build wrote into it

    @property
    def is_for_windows(self) -> bool:
        return any(machine.startswith("win-") for machine in self.machines)


def _by_name(listed: Iterable[Need]) -> dict[str, list[Need]]:
    found: dict[str, list[Need]] = {}
    for need in listed:
        found.setdefault(need.name, []).append(need)
    return found


def _machines(*platforms: str) -> frozenset[str]:
    return frozenset(
        machine
        for machine, pattern in _MACHINES.items()
        if any(re.fullmatch(pattern, platform) for platform in platforms)
    )


def _needed_glibc(depends: Needs, name: str) -> Floor | None:
    oldest = min(needs.series(depends.get(name, [])), default=(0, 0))
    return (oldest, f"its need of {name}") if oldest >= (2, 0) else None


def _tagged_glibc(platform: str) -> Floor | None:
    named = re.match(r"manylinux_(\d+)_(\d+)_", platform)
    old = _OLD_MANYLINUX.get(platform.partition("_")[0])
    release = (int(named[1]), int(named[2])) if named else old
    return (release, f"its tag {platform}") if release else None


def _python(abis: Iterable[str]) -> str:
    """From tags like cp312, cp313t and abi3."""
    found = {re.sub(r"^(?:\*_)?cp3(\d+t?)m?$", r"3.\1", abi) for abi in abis}
    return found.pop() if len(found) == 1 and re.match(r"3\.|abi3$", min(found)) else ""


def _only_python(requirements: list[Need]) -> str:
    """Like 3.12, if they admit no other."""
    admitted = needs.series(requirements)
    return "{}.{}".format(*admitted[0]) if len(admitted) == 1 else ""


def _conda_python(index: Mapping[str, Any], depends: Needs) -> str:
    pinned = _python(need.build for need in depends.get("python_abi", []))
    pinned = pinned or _only_python(depends.get("python", []))
    if pinned:
        return pinned
    # CEP 20: an abi3 package is `noarch: python`, in a platform's subdir.
    if index.get("noarch") == "python" or "_python_abi3_support" in depends:
        return ANY_PYTHON if index.get("subdir") == "noarch" else ABI3
    return ""


def _wheel_python(tags: list[str], requires_python: str) -> str:
    """From tags like cp312-cp312-linux_x86_64."""
    parts = [tag.strip().split("-") for tag in tags if tag.count("-") == 2]
    if {abi for _, abi, _ in parts} != {"none"}:
        return _python(abi for _, abi, _ in parts)
    interpreters = [name for names, _, _ in parts for name in names.split(".")]
    if "py3" not in interpreters:
        return _python(interpreters)
    return _only_python([Need("python", requires_python)]) or ANY_PYTHON


def _claim(label: str, depends: Needs) -> str | None:
    if re.search(r"(?<![a-z])(cuda|cu\d\d|rocm)", label):
        return f'its name, "{label}"'
    return next((f"its need of {name}" for name in depends if _GPU_NEEDS.fullmatch(name)), None)


def _op_test_expectations(texts: Mapping[str, str]) -> Any:
    """What the recipe's op test requires, if recipe-gen rendered the recipe."""
    for name, text in texts.items():
        if name.endswith("/runtime.json") and MARK in text:
            return dict(json.loads(text)).get("op_test", {})
        if name.endswith("/expected.json"):  # as packages from before runtime.json have it
            return json.loads(text)
    return {}


def _conda(texts: Mapping[str, str]) -> Metadata:
    index = json.loads(texts["info/index.json"])
    depends = _by_name(map(needs.of_conda, index.get("depends", [])))
    for limit in map(needs.of_conda, index.get("constrains") or []):
        if limit.name in depends:
            depends[limit.name].append(limit)
    title = f"{index['name']} {index['version']} {index['build']}"
    cuda = json.loads(texts.get("info/hash_input.json", "{}")).get("cuda_compiler_version")
    claim = f"its variant, CUDA {cuda}" if cuda not in (None, "None") else None
    claim = claim or _claim(index["build"], depends)
    return Metadata(
        "conda",
        title,
        depends,
        claim,
        cuda and str(cuda),
        _op_test_expectations(texts),
        machines=_machines(str(index.get("subdir", ""))),
        glibc=_needed_glibc(depends, "__glibc"),
        python=_conda_python(index, depends),
        name=index["name"],
        version=str(index["version"]),
        is_pure=index.get("subdir") == "noarch",
        platform=str(index.get("subdir", "")),
        is_for_jetson=any("tegra" in need.build for need in depends.get("arm-variant", [])),
        recorded=next((text for name, text in texts.items() if name.endswith(".archs")), ""),
    )


def _wheel(texts: Mapping[str, str], folder: str, file_name: str) -> Metadata:
    fields = email.message_from_string(texts[folder + "METADATA"])
    # Installers go by the file's name, and other tools by WHEEL, so both are promises.
    written = email.message_from_string(texts.get(folder + "WHEEL", "")).get_all("Tag", [])
    named = re.findall(r"-([^-]+-[^-]+-[^-]+)\.whl$", file_name)
    platforms = [p for tag in named + written for p in tag.strip().split("-")[-1].split(".")]
    machines = _machines(*platforms)
    python = _wheel_python(named or written, fields.get("Requires-Python", ""))
    machine = min(machines) if len(machines) == 1 else ""
    release = "" if python in (ABI3, ANY_PYTHON) else python.rstrip("t")
    lines = fields.get_all("Requires-Dist", [])
    listed = [need for line in lines if (need := needs.of_wheel(line, machine, release))]
    depends = _by_name(need for need in listed if not need.is_optional)
    title = f"{fields['Name']} {fields['Version']}"
    return Metadata(
        "wheel",
        title,
        depends,
        _claim(title, depends),
        extras=_by_name(need for need in listed if need.is_optional),
        machines=machines,
        glibc=min(filter(None, map(_tagged_glibc, platforms)), default=None),
        python=python,
        name=canonicalize_name(fields.get("Name", "")),
        version=fields.get("Version", ""),
        is_pure=set(platforms) == {"any"},
        has_abi_tag=any(re.search(r"-(cp3\w+|abi3)-", tag) for tag in named or written),
    )


def _deb(text: str) -> Metadata:
    from debian import deb822

    fields = deb822.Packages(text)
    relations = fields.relations["depends"] or ()
    listed = (need for choices in relations for need in choices)
    depends = _by_name(needs.of_debian(need["name"], need["version"]) for need in listed)
    title = f"{fields['Package']} {fields['Version']}"
    return Metadata(
        "debian",
        title,
        depends,
        _claim(title, depends),
        is_split=True,
        machines=_machines(fields.get("Architecture", "")),
        glibc=_needed_glibc(depends, "libc6"),
        name=fields["Package"],
        version=fields["Version"],
        is_pure=fields.get("Architecture") == "all",
    )


def parse(texts: Mapping[str, str], file_name: str) -> Metadata | None:
    """From those of a package's files that match FILES. A folder of many packages has none."""
    wheels = [name.removesuffix("METADATA") for name in texts if name.endswith("/METADATA")]
    if "info/index.json" in texts:
        return _conda(texts)
    if "DEBIAN/control" in texts:
        return _deb(texts["DEBIAN/control"])
    return _wheel(texts, wheels[0], file_name) if len(wheels) == 1 else None
