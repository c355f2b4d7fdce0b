"""What a project's build scripts show without being run."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

_PROBES = {
    "asks about the GPU": (
        r"torch\.cuda\.(is_available|device_count|get_device_\w+|is_bf16_supported)"
        r"|nvidia-smi|pynvml|CUDA_ARCHITECTURES\W+native|-arch=native"
    ),
    "looks for nvcc": (
        r"""(which|call|find_executable)\(\[?["']nvcc\W{,3}"""
        r"|check_language\(CUDA|find_package\(CUDA(Toolkit)?(?![\w .]*REQUIRED)\b"
    ),
    "asks about the processor": r"-m(arch|cpu)=native|/proc/cpuinfo|get_cpu_info\(|['\"]lscpu",
    "downloads": r"urlretrieve\(|urlopen\(|requests\.get\(",
}
_SOURCE_BUILD = re.compile(r"FORCE_(SOURCE|BUILD|COMPILE)|FROM_SOURCE|NO_(PREBUILT|DOWNLOAD|WHEEL)")


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def probes(root: Path, files: Iterable[str]) -> Iterator[tuple[str, int, str, str]]:
    """(file, line, kind, evidence) for each place where a script looks at the machine."""
    for name in files:
        for number, line in enumerate(read(root / name).splitlines(), 1):
            for kind, pattern in _PROBES.items():
                if match := re.search(pattern, line.partition("#")[0]):
                    yield name, number, kind, match[0].rstrip("(")


def _strings(node: ast.AST) -> list[str]:
    return [
        n.value for n in ast.walk(node) if isinstance(n, ast.Constant) and isinstance(n.value, str)
    ]


def compared_values(path: Path) -> dict[str, list[str]]:
    """For each environment variable, the texts that a script compares it with."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(read(path))
    except (SyntaxError, ValueError, FileNotFoundError):
        return {}
    found: dict[str, list[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare):
            variable = re.search(
                r"(?:getenv\(|environ(?:\.get\(|\[))'(\w+)'", ast.unparse(node.left)
            )
            if variable:
                found.setdefault(variable[1], []).extend(_strings(node.comparators[0]))
    return found


def download_switches(setup: Path) -> dict[str, str]:
    """The variables, with their exact values, that stop setup.py from fetching a built wheel."""
    text, values = read(setup) if setup.is_file() else "", compared_values(setup)
    if not re.search(_PROBES["downloads"], text):
        return {}
    names = re.findall(r"""(?:getenv\(|environ(?:\.get\(|\[))\s*["'](\w+)""", text)
    on = re.compile(r"1|true|yes|on", re.IGNORECASE)
    return {
        name: next(filter(on.fullmatch, values.get(name, ())), "1")
        for name in names
        if _SOURCE_BUILD.search(name)
    }
