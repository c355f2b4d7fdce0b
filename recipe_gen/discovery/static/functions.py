"""What Python will find in an extension, as far as its sources show for certain."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from recipe_gen.discovery.results import Extension, unique
from recipe_gen.discovery.static import includes, preprocessor
from recipe_gen.discovery.static.scan import read, read_if_present

_MODULE_DEFINITION = re.compile(
    r"(?m)^(?!\s*(#|//|\*)).*"
    r"(PYBIND11_MODULE|NB_MODULE|BOOST_PYTHON_MODULE|PyModule_Create|PyModuleDef_Init)\w*\s*\("
)
# The start of a block such as PYBIND11_MODULE(name, m) { m.def(...); }
_BINDING_BLOCK = re.compile(
    r"\b(?P<macro>PYBIND11_MODULE|NB_MODULE|(?:STABLE_)?TORCH_LIBRARY(?:_FRAGMENT)?)"
    r"\s*\(\s*(?P<namespace>\w+)\s*,\s*(?P<variable>\w+)"
)
_FUNCTION_MACRO = re.compile(r"^\s*#\s*define\s+(\w+)\(([\w, ]*)\)(.*)$", re.MULTILINE)
_PYTHON_DOCSTRING = re.compile(r"""(?s)\"\"\".*?\"\"\"|'''.*?'''""")
_CYTHON_DEFINITION = re.compile(r"(?m)^(@.*\n+)?(?:def|class|cdef class) ([A-Za-z]\w*)\s*[(:]")


def _source_texts(root: Path, extension: Extension) -> Iterator[str]:
    return (read_if_present(root / source) for source in extension.sources)


def _cython_files(root: Path, extension: Extension) -> list[Path]:
    return [file for file in includes.closure(root, extension).files if file.suffix == ".pyx"]


def is_importable(root: Path, extension: Extension) -> bool:
    if extension.is_module or any(source.endswith((".pyx", ".i")) for source in extension.sources):
        return True
    if any(map(_MODULE_DEFINITION.search, _source_texts(root, extension))):
        return True
    return bool(_cython_files(root, extension))


def _cython_names(file: Path) -> list[str]:
    """A decorator may make anything of a definition, so those with one are left out."""
    text = _PYTHON_DOCSTRING.sub("", read(file))
    deleted = " ".join(re.findall(r"(?m)^del (.*)", text)).replace(",", " ").split()
    definitions = _CYTHON_DEFINITION.findall(text)
    return [name for decorator, name in definitions if not decorator and name not in deleted]


def _expand_call(parameters: str, body: str, call: re.Match[str]) -> str:
    """Replaces each #parameter in a macro's body with its argument in quotes."""
    names = parameters.replace(" ", "").split(",")
    arguments = dict(zip(names, call[1].split(","), strict=False))
    return re.sub(r"(?<!#)#(\w+)", lambda name: f'"{arguments.get(name[1], "?").strip()}"', body)


def _expand_binding_macros(code: str) -> str:
    """Expands the file's own macros that build function names, as in m.def("gelu_" #dtype, ...)."""
    macros = _FUNCTION_MACRO.findall(code)
    code = _FUNCTION_MACRO.sub("", code)
    for name, parameters, body in macros:
        if ".def" in body:
            expand = functools.partial(_expand_call, parameters, body)
            code = re.sub(rf"\b{name}\(([^()]*)\)", expand, code)
    return re.sub(r'"\s+"', "", code)  # joins adjacent strings


def _names_in_block(start: re.Match[str], body: str) -> list[str]:
    variable = start["variable"]
    functions = re.findall(rf'(?<![\w.]){variable}\.def\(\s*"(\w+)(?:"\s*[,)]|[.(])', body)
    classes = re.findall(rf'\bclass_<[^;]*?>\s*\w*\(\s*{variable}\s*,\s*"(\w+)"\s*[,)]', body)
    if "TORCH_LIBRARY" not in start["macro"]:
        return functions + classes
    if start["namespace"].isupper():  # it is a macro
        return []
    return [f"{start['namespace']}::{name}" for name in functions + classes]


def _cpp_names(code: str) -> list[str]:
    names = re.findall(r'\.op\(\s*"(\w+::\w+)', code)  # with torch's RegisterOperators
    if "PyTypeObject" not in code:  # or a table could hold a class's methods
        names += re.findall(r'\{\s*"(\w+)"\s*,[^{}]*METH_', code)
    for start in _BINDING_BLOCK.finditer(code):
        next_start = _BINDING_BLOCK.search(code, start.end())
        end = next_start.start() if next_start else len(code)
        names += _names_in_block(start, code[start.end() : end])
    return names


def exported_names(root: Path, extension: Extension) -> list[str]:
    """Its functions and classes, and its torch operators as NAMESPACE::NAME."""
    cython_files = _cython_files(root, extension)
    names = _cython_names(cython_files[0]) if cython_files else []
    macros = preprocessor.defined_macros(extension)
    for text in _source_texts(root, extension):
        if _BINDING_BLOCK.search(text) or "RegisterOperators" in text or "PyMethodDef" in text:
            names += _cpp_names(_expand_binding_macros(preprocessor.certain_code(text, macros)))
    return unique(names)
