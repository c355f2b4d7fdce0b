"""What Python will find in an extension, as far as its sources show for certain."""

import re
from collections.abc import Iterator
from pathlib import Path

from recipe_gen.discovery.findings import Extension
from recipe_gen.discovery.static import native
from recipe_gen.discovery.static.scan import read

_IMPORTABLE = re.compile(
    r"(?m)^(?!\s*(#|//|\*)).*(PYBIND11_MODULE|NB_MODULE|BOOST_PYTHON_MODULE|PyModule_Create|PyModuleDef_Init)\w*\s*\("
)
_REGISTRATION = re.compile(
    r"\b(PYBIND11_MODULE|NB_MODULE|(?:STABLE_)?TORCH_LIBRARY(?:_FRAGMENT)?)\s*\(\s*(\w+)\s*,\s*(\w+)"
)


def _expanded(text: str) -> str:
    """Expands the file's own macros that build function names, as in m.def("gelu_" #dtype, ...)."""
    definition = re.compile(r"^\s*#\s*define\s+(\w+)\(([\w, ]*)\)(.*)$", re.MULTILINE)
    macros, text = definition.findall(text), definition.sub("", text)
    for name, parameters, body in macros:

        def expand(call: re.Match[str], parameters: str = parameters, body: str = body) -> str:
            values = dict(
                zip(parameters.replace(" ", "").split(","), call[1].split(","), strict=False)
            )
            return re.sub(r"(?<!#)#(\w+)", lambda m: f'"{values.get(m[1], "?").strip()}"', body)

        if ".def" in body:
            text = re.sub(rf"\b{name}\(([^()]*)\)", expand, text)
    return re.sub(r'"\s+"', "", text)


def _texts(root: Path, extension: Extension) -> Iterator[str]:
    return (read(root / source) for source in extension.sources if (root / source).is_file())


def _cython_files(root: Path, extension: Extension) -> list[Path]:
    return [file for file in native.reach(root, extension).files if file.suffix == ".pyx"]


def is_importable(root: Path, extension: Extension) -> bool:
    is_generated = any(source.endswith((".pyx", ".i")) for source in extension.sources)
    return bool(
        extension.is_module
        or is_generated
        or any(map(_IMPORTABLE.search, _texts(root, extension)))
        or _cython_files(root, extension)
    )


def _of_cython(file: Path) -> list[str]:
    """A decorator may make anything of a definition, so those with one are left out."""
    text = re.sub(r"""(?s)\"\"\".*?\"\"\"|'''.*?'''""", "", read(file))
    found = re.findall(r"(?m)^(@.*\n+)?(?:def|class|cdef class) ([A-Za-z]\w*)\s*[(:]", text)
    deleted = " ".join(re.findall(r"(?m)^del (.*)", text)).replace(",", " ").split()
    return [name for decorator, name in found if not decorator and name not in deleted]


def of(root: Path, extension: Extension) -> list[str]:
    defined = native.defines(extension)
    names = [name for file in _cython_files(root, extension)[:1] for name in _of_cython(file)]
    for text in _texts(root, extension):
        if not (_REGISTRATION.search(text) or re.search(r"RegisterOperators|PyMethodDef", text)):
            continue
        text = _expanded(native.certain(text, defined))
        names += re.findall(r'\.op\(\s*"(\w+::\w+)', text)
        names += (
            re.findall(r'\{\s*"(\w+)"\s*,[^{}]*METH_', text) if "PyTypeObject" not in text else []
        )
        starts = list(_REGISTRATION.finditer(text))
        for start, end in zip(starts, [*(m.start() for m in starts[1:]), None], strict=False):
            macro, namespace, variable = start.groups()
            if "TORCH_LIBRARY" in macro and namespace.isupper():
                continue  # the namespace is a macro
            prefix = f"{namespace}::" if "TORCH_LIBRARY" in macro else ""
            calls = re.findall(
                rf'(?<![\w.]){variable}\.def\(\s*"(\w+)(?:"\s*[,)]|[.(])', text[start.end() : end]
            )
            calls += re.findall(
                rf'\bclass_<[^;]*?>\s*\w*\(\s*{variable}\s*,\s*"(\w+)"\s*[,)]',
                text[start.end() : end],
            )
            names += [prefix + name for name in calls]
    return list(dict.fromkeys(names))
