"""Finds everything besides its arguments that a module's forward, or a function, can read.

It follows globals, closures, methods, attributes and children by the names in the bytecode. What it
cannot watch for changes, such as a buffer or the environment, makes the module unsuitable.
"""

import copy
import dis
import enum
import functools
import inspect
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from dsops._patch.probe import Unsuitable
from dsops._patch.state import Attributes, Missing, State, computes_as

_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)
_CONTAINERS = (tuple, list, set, frozenset, dict)
_CHANGING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "clear"}
_STATELESS_MODULES = {"torch", "math", "operator", "functools", "typing", "warnings", "logging"}
# The probes run in both training and evaluation, and hooks and children have checks of their own.
_MODULE_BOOKKEEPING = frozenset(vars(Module()))


class _Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    dotted: frozenset[str]  # the attributes of globals, as in torch.nn.functional.silu
    strings: frozenset[str]  # which getattr or hasattr may take for names
    imports: frozenset[str]
    assigns_globals: bool
    assigns_attributes: bool


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> _Names:
    instructions, pending = [], [code]
    while pending:
        current = pending.pop()
        instructions += list(dis.get_instructions(current))
        pending += [value for value in current.co_consts if isinstance(value, types.CodeType)]

    def operands(*opnames: str) -> frozenset[str]:
        values = (each.argval for each in instructions if each.opname in opnames)
        return frozenset(value for value in values if isinstance(value, str))

    dotted, is_after_global = set(), False
    for instruction in instructions:
        if is_after_global and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            dotted.add(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_after_global = instruction.opname == "LOAD_GLOBAL"

    return _Names(
        globals=operands("LOAD_GLOBAL"),
        attributes=operands("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"),
        dotted=frozenset(dotted),
        strings=operands("LOAD_CONST"),
        imports=operands("IMPORT_NAME"),
        assigns_globals=bool(operands("STORE_GLOBAL", "DELETE_GLOBAL")),
        assigns_attributes=bool(operands("STORE_ATTR", "DELETE_ATTR")),
    )


class _Namespace:
    """Shows a dict's entries as attributes."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Namespace) and vars(other) is vars(self)

    def __hash__(self) -> int:
        return id(vars(self))


def globals_of(function: Any) -> Any:
    source = sys.modules.get(function.__globals__.get("__name__"))
    if source is not None and vars(source) is function.__globals__:
        return source
    return _Namespace(function.__globals__)


def _package_of(value: Any) -> str:
    if isinstance(value, types.FunctionType):  # a decorator copies __module__
        name = value.__globals__.get("__name__")
    elif isinstance(value, types.ModuleType):
        name = value.__name__
    else:
        name = (value if isinstance(value, type) else type(value)).__module__
    return str(name).partition(".")[0]


def _is_library(value: Any) -> bool:
    """Code of torch and Python is watched for being replaced, and is not read further."""
    package = _package_of(value)
    return package == "torch" or package in sys.stdlib_module_names


def _is_code(value: Any) -> bool:
    if isinstance(value, types.FunctionType | types.ModuleType | type):
        return True
    if isinstance(value, Module | functools.partial | types.MethodType):
        return False
    return callable(value) and _is_library(value)


def _check_stateless(package: str) -> None:
    if package not in _STATELESS_MODULES:
        raise Unsuitable(f"it uses {package}, whose state dsops cannot watch")


class _Search:
    """One pass over what is reachable by the names that are known so far."""

    def __init__(self, names: set[str], dotted: set[str], strings: set[str]) -> None:
        self.names, self.dotted, self.strings = names, dotted, strings
        self.code: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.shared: dict[tuple[int, str], tuple[Any, Attributes]] = {}
        self.visited: set[int] = set()
        self.parents: list[int] = []

    def _add_strings(self, strings: Iterable[str]) -> None:
        identifiers = {text for text in strings if text.isidentifier()}
        self.strings |= identifiers
        self.names |= identifiers

    def watch(self, owner: Any, name: str, reads_torchs_code: bool = False) -> None:
        """An attribute of something that all models share: a class, a Python module or a cell."""
        key, value = (id(owner), name), getattr(owner, name, Missing)
        if isinstance(value, types.MethodType) and value.__self__ is owner:  # a class method
            self.read_code(value.__func__)
        elif _is_code(value) or isinstance(value, property | torch.dtype):
            self.code[key] = (owner, name, value)
            self.read_code(value, reads_torchs_code)
        elif key not in self.shared:
            self.shared[key] = (owner, Attributes())
            self.shared[key] = (owner, self._values(owner, [name]))

    def read_code(self, value: Any, reads_torchs_code: bool = False) -> None:
        if id(value) in self.visited:
            return
        self.visited.add(id(value))
        if isinstance(value, property):
            self.read_code(value.fget)
        elif isinstance(value, types.ModuleType):
            self._read_python_module(value)
        elif _is_library(value) and not reads_torchs_code:
            if isinstance(value, types.FunctionType) and hasattr(value, "__wrapped__"):
                self.read_code(value.__wrapped__)
        elif isinstance(value, types.FunctionType):
            self._read_function(value)
        elif isinstance(value, type):
            self._read_class(value)

    def _read_python_module(self, source: types.ModuleType) -> None:
        if _is_library(source):
            _check_stateless(_package_of(source))
        for name in sorted(self.names & vars(source).keys()):
            if source is torch and hasattr(Tensor, name) and name not in self.dotted:
                continue  # x.mean() does not read torch.mean
            if _is_code(vars(source)[name]) or not _is_library(source):
                self.watch(source, name)

    def _read_function(self, function: types.FunctionType) -> None:
        names = names_in(function.__code__)
        if names.assigns_globals or names.assigns_attributes:
            raise Unsuitable(f"{function.__qualname__} stores values, which dsops's op would not")
        for name in names.imports:
            _check_stateless(name.partition(".")[0])
        self.names |= names.attributes
        self.dotted |= names.dotted
        self._add_strings(names.strings)
        self.code[id(function), "__code__"] = (function, "__code__", function.__code__)
        if defaults := function.__defaults__:
            self.code[id(function), "__defaults__"] = (function, "__defaults__", defaults)
            if not all(isinstance(value, _CONSTANTS) for value in defaults):
                self.watch(function, "__defaults__")
        if function.__kwdefaults__:
            self.watch(function, "__kwdefaults__")
        source = globals_of(function)
        for name in sorted(names.globals & function.__globals__.keys()):
            self.watch(source, name)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name != "__class__":  # which super() reads
                self.watch(cell, "cell_contents")

    def _read_class(self, kind: type) -> None:
        is_module = issubclass(kind, Module)
        if is_module:
            self.names.add("forward")
        if issubclass(kind, torch.autograd.Function):
            self.names |= {"forward", "backward"}
        for base in kind.__mro__:
            if base is Module or (_is_library(base) and not (is_module and base is not object)):
                continue
            for name in sorted(self.names & vars(base).keys()):
                if not name.startswith("__") or name == "__call__":
                    self.watch(kind, name, is_module)
                    self.watch(base, name, is_module)

    def _copy_of(self, value: Any, name: str) -> Any:
        """Of a constant, or of a container of constants and code."""
        if type(value) is str:
            self._add_strings([value])
        elif _is_code(value):
            self.read_code(value)
        elif isinstance(value, _CONTAINERS):
            if any(hasattr(value, method) for method in self.names & _CHANGING_METHODS):
                raise Unsuitable(f"it may change {name}, which dsops's op would not")
            for item in dict.values(value) if isinstance(value, dict) else value:
                self._copy_of(item, name)
            return copy.deepcopy(value)
        elif not isinstance(value, _CONSTANTS):
            raise Unsuitable(f"it reads {name}, which dsops cannot watch for changes")
        return value

    def _values(self, owner: Any, names: Iterable[str]) -> Attributes:
        equal, identical, objects = [], [], []
        for name in names:
            value = getattr(owner, name, Missing)
            if _is_code(value):
                identical.append((name, value))
                self.read_code(value)
            elif isinstance(value, _CONSTANTS + _CONTAINERS):
                equal.append((name, type(value), self._copy_of(value, name)))
            elif id(value) not in self.parents:
                objects.append((name, computes_as(value), self._object(value, name)))
        return Attributes(tuple(equal), tuple(identical), objects=tuple(objects))

    def _object(self, value: Any, name: str) -> Attributes:
        if isinstance(value, functools.partial):
            return self._values(value, ("func", "args", "keywords"))
        if isinstance(value, types.MethodType):
            return self._values(value, ("__func__", "__self__"))
        if isinstance(value, Tensor) or not hasattr(value, "__dict__"):
            raise Unsuitable(f"it reads {name}, which dsops cannot watch for changes")
        if callable(value):
            self.names.add("__call__")
        return self.attributes(value)

    def attributes(self, owner: Any, inputs: Collection[str] = ()) -> Attributes:
        kind, is_module = computes_as(owner), isinstance(owner, Module)
        children = owner._modules if is_module else {}
        self.parents.append(id(owner))
        self._read_class(kind)
        inherited, stored = [], []
        for name in sorted(self.names - {*inputs, *children}):
            if name.startswith("__") or (is_module and name in {*_MODULE_BOOKKEEPING, "forward"}):
                continue
            member = inspect.getattr_static(kind, name, Missing)
            if name in vars(owner):
                stored.append(name)
            elif member is Missing:
                if name in self.strings or hasattr(owner, name):
                    stored.append(name)
            elif isinstance(member, _CONSTANTS):
                stored.append(name)
            elif _is_inherited_from_model_code(kind, name, member):
                inherited.append((name, getattr(kind, name)))
        expected = self._values(owner, stored)._replace(inherited=tuple(inherited))
        if is_module:
            skipped = tuple(
                (
                    name,
                    computes_as(child),
                    Attributes() if child is None else self.attributes(child),
                )
                for name, child in children.items()
                if name not in inputs
            )
            called = tuple(name for name in children if name in inputs)
            expected = expected._replace(called=called, skipped=skipped)
        self.parents.pop()
        return expected


def _is_inherited_from_model_code(kind: type, name: str, member: Any) -> bool:
    """A tensor's `to` or `float` has the name of a method that every torch module has."""
    if isinstance(member, classmethod) or not hasattr(kind, name):
        return False
    return member is not vars(Module).get(name)


def _search(visit: Any) -> State:
    """Code that is found late may name attributes of an object that was passed earlier."""
    names: set[str] = set()
    dotted: set[str] = set()
    strings: set[str] = set()
    while True:
        known = len(names) + len(dotted) + len(strings)
        search = _Search(names, dotted, strings)
        attributes = visit(search) or Attributes()
        if len(names) + len(dotted) + len(strings) == known:
            return State(tuple(search.code.values()), tuple(search.shared.values()), attributes)


def of_module(module: Module, inputs: Collection[str] = ()) -> State:
    return _search(lambda search: search.attributes(module, inputs))


def of_function(function: Any) -> State:
    if isinstance(function, types.FunctionType) and not _is_library(function):
        return _search(lambda search: search.read_code(function))
    holder = types.SimpleNamespace(function=function)
    return _search(lambda search: search.watch(holder, "function"))


def check_only_calls_children(module: Module) -> None:
    """A probe replaces the children with stubs, so it cannot show how the real ones are treated."""
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, types.FunctionType):
        raise Unsuitable("its forward is no Python function")
    builtins = names_in(forward.__code__).globals - forward.__globals__.keys()
    if others := builtins - {"super", "range", "len", "sum", "int", "float"}:
        raise Unsuitable(f"it uses {', '.join(sorted(others))}, which the probe cannot vouch for")
