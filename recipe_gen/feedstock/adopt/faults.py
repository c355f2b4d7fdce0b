"""Faults that CUDA recipes are known for, as far as their text shows them."""

import re
from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

import tomli

from recipe_gen.feedstock.adopt import document, scripts
from recipe_gen.feedstock.adopt.document import File, Recipe, child, items, pairs
from recipe_gen.feedstock.adopt.scripts import Line
from recipe_gen.feedstock.adopt.testing import NVCC
from recipe_gen.model import toolkits
from recipe_gen.runtime import archs
from recipe_gen.runtime.cmdline.flags import find_native_flags

_ZIPPED = {
    "c_stdlib_version",
    *(f"{name}_compiler_version" for name in ("c", "cxx", "fortran", "cuda")),
}
_ARCH = r"\d{1,2}\.?\d[af]?(?:-real|-virtual|\+PTX)?"
_LIST = re.compile(rf"(?<![\w.;]){_ARCH}(?:[; ]{_ARCH})+")  # not what is appended to one
_ABOUT_ARCHS = re.compile(r"ARCH_LIST|CUDAARCHS|CUDA_ARCH|COMPUTE_CAP|NVCC_ARCH|gencode")
_SKIPS_CPU = re.compile(
    r"""cuda_compiler_version *(== *["']None|in \(.*None|not in \((?!.*None))"""
)


class Fault(NamedTuple):
    kind: str
    file: File
    at: int
    detail: str = ""

    @property
    def text(self) -> str:
        texts = tomli.loads(resources.files(__package__).joinpath("faults.toml").read_text("utf-8"))
        return str(texts[self.kind].format(self.detail))


def _matches(file: File, pattern: str) -> Iterator[re.Match[str]]:
    """Outside comments, though not outside selectors."""
    for match in re.finditer(pattern, file.text, re.MULTILINE):
        before = file.text[file.line_start(match.start()) : match.start()]
        if not re.search(r"(^|\s)#(?! *\[)", before):
            yield match


def _has(file: File, pattern: str) -> bool:
    return any(_matches(file, pattern))


def _texts(recipe: Recipe, package: Any, *keys: str) -> str:
    return "\n".join(map(recipe.source_of, items(child(package, *keys))))


def _yaml_traps(file: File) -> Iterator[Fault]:
    has_selectors = file.path.name in ("meta.yaml", "conda_build_config.yaml")
    if has_selectors:
        for match in _matches(file, r"^ *[\w-]+: +\[[^#\n]*\]\r?$"):
            yield Fault("flow-list", file, match.start())
        unquoted_version = r"set +\w*version *= *\d+\.\d*0 "
    else:
        unquoted_version = r"^ *(\w*version: +|- +)\d+\.\d+0\s*$"
    for match in _matches(file, unquoted_version):
        yield Fault("number-for-version", file, match.start())


def _zipped_keys(file: File) -> Iterator[Fault]:
    overridden = [
        key
        for key in _matches(file, rf"^({'|'.join(_ZIPPED)}):")
        if scripts.is_for_linux(scripts.selector(file, key.start()))
    ]
    missing = _ZIPPED - {key[1] for key in overridden}
    if overridden and missing:
        yield Fault("zipped-keys", file, overridden[0].start(), ", ".join(sorted(missing)))


def _structure(recipe: Recipe) -> Iterator[Fault]:
    file, source = recipe.file, next(items(child(recipe.root, "source")), None)
    if not _has(file, NVCC.pattern):
        yield Fault("no-cuda-jobs", file, 0)
    places = (child(source, key) for key in ("url", "tag", "rev", "git_rev", "git_tag"))
    place = next(filter(None, places), None)
    if place and not re.search(r"\{\{[^}]*(version|tag)", recipe.source_of(place)):
        yield Fault("fixed-source", file, place.start_mark.index)
    for package in recipe.packages() if recipe.is_v1 else ():
        script = child(package, "build", "script")
        if pairs(script, "env") and not (pairs(script, "file") or pairs(script, "content")):
            yield Fault("empty-package", file, script.start_mark.index)


def _solver(recipe: Recipe) -> Iterator[Fault]:
    file = recipe.file
    skips = "\n".join(
        recipe.source_of(rules) + scripts.selector(file, rules.start_mark.index)
        for _, rules in pairs(child(recipe.root, "build"), "skip")
    )
    if any(_SKIPS_CPU.search(rule) and " and " not in rule for rule in skips.splitlines()):
        return
    number = next((match.start() for match in _matches(file, r"^ +number:")), 0)
    ranked = r"(\+ *|number.*cuda.*)[1-9]00\b|track_features|down_prioritize_variant.*cuda"
    if not _has(file, ranked):
        yield Fault("cpu-build-wins", file, number)
    if not _has(file, r"\b__cuda\b|pytorch.*(cuda|proc_type)"):
        yield Fault("no-driver-check", file, number)


def _torch(recipe: Recipe, package: Any) -> Iterator[Fault]:
    host = _texts(recipe, package, "requirements", "host")
    if not re.search(r"(?m)^\W*pytorch\b(?![_-])", host):
        return
    at = child(package, "requirements", "host").start_mark.index
    if not re.search(r"pytorch\b.*(cuda|\{\{.*\}\}\*)", host):
        yield Fault("any-torch", recipe.file, at)
    places = (
        ("build", "ignore_run_exports"),
        ("build", "ignore_run_exports_from"),
        ("requirements", "ignore_run_exports", "by_name"),
        ("requirements", "ignore_run_exports", "from_package"),
    )
    if any("pytorch" in _texts(recipe, package, *keys).splitlines() for keys in places):
        yield Fault("unpinned-torch", recipe.file, at)


def _pinning(recipe: Recipe, lines: list[Line]) -> Iterator[Fault]:
    """What breaks as conda-forge's pinning moves on."""
    newest = toolkits.release(toolkits.releases()[-1])[0]
    one_minor = rf"""cuda_compiler_version\}}?"? *== *"?{newest}\.\d+(?![\d*])|^{newest}\.\d+\)"""
    previous_major = rf"""cuda_compiler_version.*start(s|ing)with\(["']{newest - 1}"""
    whole_major = rf"""(?<![\d.]){newest}(\.?\*|\.?["'])"""
    for file in dict.fromkeys([recipe.file, *(line.file for line in lines)]):
        if _has(file, whole_major):
            continue
        for line in lines:
            if line.file == file and re.search(one_minor, line.text):
                yield Fault("one-minor", file, line.at, str(newest))
        for match in _matches(file, previous_major):
            yield Fault("one-major", file, match.start(), str(newest))


def _lines_about_archs(recipe: Recipe, script_lines: list[Line]) -> list[Line]:
    lines = list(script_lines)
    for match in _matches(recipe.file, r"^[ -]*(TORCH_CUDA_ARCH_LIST|CUDAARCHS) *[:=].*"):
        lines.append(Line(recipe.file, match.start(), match[0]))
    return [
        line for line in lines if _ABOUT_ARCHS.search(line.text) and "/activate.sh" not in line.text
    ]


def _archs(recipe: Recipe, script_lines: list[Line]) -> Iterator[Fault]:
    lines = _lines_about_archs(recipe, script_lines)
    if not lines:
        yield Fault("no-arch-list", recipe.file, 0)
    lists = {}
    for line in lines:
        if match := _LIST.search(line.text):
            lists[line] = archs.parse(match[0])
    for_torch = [line for line in lists if "TORCH" in line.text]
    if for_torch and not any("+PTX" in line.text for line in lines):
        yield Fault("no-ptx", for_torch[0].file, for_torch[0].at)

    # The archs of each list that the newest CUDA cannot compile.
    oldest_supported = min(toolkits.toolkit(toolkits.releases()[-1]).archs)
    dropped = {
        line: sorted(arch for arch in arch_list.native if arch < oldest_supported)
        for line, arch_list in lists.items()
    }
    # conda-forge's torch has code for older GPUs in its CUDA 12 builds, and none in the others.
    following_torch = [line for line in lines if "CF_TORCH" in line.text]
    with_old_archs = following_torch + [line for line in lists if dropped[line]]
    if not with_old_archs:
        return
    if not following_torch and all(dropped.values()):
        line = with_old_archs[-1]
        yield Fault("arch-too-old", line.file, line.at, " ".join(map(str, dropped[line])))
    elif not _has(recipe.file, r"(number|build).*\b[13-9]00\b"):
        yield Fault("newest-cuda-wins", with_old_archs[0].file, with_old_archs[0].at)


def _flags(line: Line) -> Iterator[Fault]:
    flags = re.search(r"\b(NVCC_(?:PRE|AP)PEND_FLAGS)=(.*)", line.text)
    if flags and flags[1] not in flags[2]:
        yield Fault("flags-replaced", line.file, line.at, flags[1])
    is_for_this_gpu = re.search(r"(-arch|ARCHITECTURES|CUDAARCHS)=\W?native", line.text)
    if is_for_this_gpu or find_native_flags(re.sub(r"""["']""", "", line.text)):
        yield Fault("native", line.file, line.at)


def find(recipe: Recipe, lines: list[Line]) -> list[Fault]:
    paths = map(recipe.file.path.with_name, ("conda_build_config.yaml", "variants.yaml"))
    variant_files = [document.read(path) for path in paths if path.is_file()]
    faults: list[Fault] = []
    for file in (recipe.file, *variant_files):
        faults += _yaml_traps(file)
    for file in variant_files:
        faults += _zipped_keys(file)
    faults += _structure(recipe)
    faults += _solver(recipe)
    for package in recipe.packages():
        faults += _torch(recipe, package)
    faults += _pinning(recipe, lines)
    faults += _archs(recipe, lines)
    for line in lines:
        faults += _flags(line)
    return faults
