"""Takes a snapshot of everything besides its arguments that a forward or a function can read.

The walk follows globals, closures, methods, attributes and children by the names in the bytecode.
It does not know which object a name is read from, so it looks for every name on every object. What
cannot be watched for changes, such as a buffer or the environment, makes the module unsuitable.
"""

import copy
import dataclasses
import enum
import functools
import inspect
import logging
import sys
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from dsops._patch.bytecode import names_in
from dsops._patch.probe import Unsuitable
from dsops._patch.snapshot import (
    Attributes,
    Code,
    Member,
    Missing,
    Reference,
    SharedData,
    Snapshot,
    Value,
    effective_class,
)

_CONSTANTS = (type(None), bool, int, float, str, bytes, enum.Enum, torch.dtype, torch.device)
_CONTAINERS = (tuple, list, set, frozenset, dict)
_MUTATING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "clear"}
_STATELESS_PACKAGES = {"torch", "math", "operator", "functools", "typing", "warnings", "logging"}
# The probes run in both training and evaluation, and hooks and children are checked separately.
_MODULE_BOOKKEEPING = frozenset((*vars(Module()), "forward"))
_WAYS_TO_UNNAMED_MEMBERS = {
    *("children", "modules", "parameters", "buffers"),
    *("named_children", "named_modules", "named_parameters", "named_buffers"),
    *("_modules", "_parameters", "_buffers"),
}
# With these, a forward cannot tell a child from the stub that a probe puts in its place.
_HARMLESS_BUILTINS = {"super", "range", "len", "sum", "int", "float"}


class _Namespace:
    """Shows a dict's entries as attributes."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self.__dict__ = entries

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Namespace) and vars(other) is vars(self)

    def __hash__(self) -> int:
        return id(vars(self))


def globals_owner(function: Any) -> Any:
    """An object whose attributes are the function's globals. Usually that is its Python module."""
    python_module = sys.modules.get(function.__globals__.get("__name__"))
    if python_module is not None and vars(python_module) is function.__globals__:
        return python_module
    return _Namespace(function.__globals__)


def _package_name(value: Any) -> str:
    if isinstance(value, types.FunctionType):  # not its __module__, which a decorator copies
        module_name = value.__globals__.get("__name__")
    elif isinstance(value, types.ModuleType):
        module_name = value.__name__
    elif isinstance(value, type):
        module_name = value.__module__
    else:
        module_name = type(value).__module__
    return str(module_name).partition(".")[0]


def _is_from_library(value: Any) -> bool:
    """Code of torch and Python is watched for being replaced, and is not read further."""
    package = _package_name(value)
    return package == "torch" or package in sys.stdlib_module_names


def _is_code(value: Any) -> bool:
    """Whether it is watched by its identity, and holds no data that could differ between models."""
    if isinstance(value, types.FunctionType | types.ModuleType | type | logging.Logger):
        return True
    if isinstance(value, Module | functools.partial | types.MethodType):
        return False
    return callable(value) and _is_from_library(value)


def _check_stateless(package: str) -> None:
    if package not in _STATELESS_PACKAGES:
        raise Unsuitable(f"it uses {package}, whose state dsops cannot watch")


def _cannot_watch(name: str) -> Unsuitable:
    return Unsuitable(f"it reads {name}, which dsops cannot watch for changes")


def _bases_to_read(owner_class: type) -> list[type]:
    """Of library classes, only torch's layers are read: they hold the forward of a child."""
    is_torch_module = issubclass(owner_class, Module)
    return [
        base
        for base in owner_class.__mro__
        if base not in (Module, object) and (is_torch_module or not _is_from_library(base))
    ]


def _is_inherited_from_model_code(owner_class: type, name: str, member: Any) -> bool:
    """A tensor's `to` or `float` has the name of a method that every torch module has."""
    if isinstance(member, classmethod) or not hasattr(owner_class, name):
        return False
    return member is not vars(Module).get(name)


@dataclasses.dataclass
class _KnownNames:
    """The names in all code that has been read so far. The fields are as in bytecode.Names."""

    attributes: set[str] = dataclasses.field(default_factory=set)
    attributes_of_globals: set[str] = dataclasses.field(default_factory=set)
    strings: set[str] = dataclasses.field(default_factory=set)

    def add_strings(self, strings: Iterable[str]) -> None:
        identifiers = {text for text in strings if text.isidentifier()}
        self.strings |= identifiers
        self.attributes |= identifiers

    def count(self) -> int:
        return len(self.attributes) + len(self.attributes_of_globals) + len(self.strings)


class _Walk:
    """One pass over what the known names reach. It adds the names in the code that it reads.

    The `read` and `watch` methods collect what all models share, in `code` and `shared_data`. The
    `describe` methods return what is expected of one object.
    """

    def __init__(self, names: _KnownNames) -> None:
        self.names = names
        # Both by the owner's id and the attribute's name.
        self.code: dict[tuple[int, str], Code] = {}
        self.shared_data: dict[tuple[int, str], SharedData] = {}
        self._ids_read: set[int] = set()
        self._ids_being_described: list[int] = []

    def watch(self, owner: Any, name: str, read_library_code: bool = False) -> None:
        """Records an attribute of a class, a Python module, a function or a cell."""
        key = (id(owner), name)
        value = getattr(owner, name, Missing)
        if isinstance(value, types.MethodType) and value.__self__ is owner:  # a class method
            self.read_code(value.__func__)
        elif _is_code(value) or isinstance(value, property | torch.dtype):
            self.code[key] = Code(owner, name, value)
            self.read_code(value, read_library_code)
        elif key not in self.shared_data:
            self.shared_data[key] = SharedData(owner, Attributes())  # in case it leads back here
            self.shared_data[key] = SharedData(owner, self._describe_attributes(owner, [name]))

    def read_code(self, code: Any, read_library_code: bool = False) -> None:
        if id(code) in self._ids_read:
            return
        self._ids_read.add(id(code))
        if isinstance(code, property):
            self.read_code(code.fget)
        elif isinstance(code, types.ModuleType):
            self._read_python_module(code)
        elif _is_from_library(code) and not read_library_code:
            if isinstance(code, types.FunctionType) and hasattr(code, "__wrapped__"):
                self.read_code(code.__wrapped__)  # a library's decorator around the model's code
        elif isinstance(code, types.FunctionType):
            self._read_function(code)
        elif isinstance(code, type):
            self._read_class(code)

    def _read_python_module(self, python_module: types.ModuleType) -> None:
        is_library = _is_from_library(python_module)
        if is_library:
            _check_stateless(_package_name(python_module))
        for name in sorted(self.names.attributes & vars(python_module).keys()):
            is_only_a_method = (
                hasattr(Tensor, name) and name not in self.names.attributes_of_globals
            )
            if python_module is torch and is_only_a_method:
                continue  # x.mean() does not read torch.mean
            if _is_code(vars(python_module)[name]) or not is_library:
                self.watch(python_module, name)

    def _read_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        names = names_in(code)
        if names.assigns_globals or names.assigns_attributes:
            raise Unsuitable(f"{function.__qualname__} stores values, which dsops's op would not")
        for name in names.imports:
            _check_stateless(name.partition(".")[0])
        self.names.attributes |= names.attributes
        self.names.attributes_of_globals |= names.attributes_of_globals
        self.names.add_strings(names.strings)

        self.code[id(function), "__code__"] = Code(function, "__code__", code)
        self._watch_defaults(function)
        owner = globals_owner(function)
        for name in sorted(names.globals & function.__globals__.keys()):
            self.watch(owner, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":  # which super() reads
                self.watch(cell, "cell_contents")

    def _watch_defaults(self, function: types.FunctionType) -> None:
        if defaults := function.__defaults__:
            self.code[id(function), "__defaults__"] = Code(function, "__defaults__", defaults)
            if not all(isinstance(value, _CONSTANTS) for value in defaults):
                self.watch(function, "__defaults__")
        if function.__kwdefaults__:
            self.watch(function, "__kwdefaults__")

    def _read_class(self, owner_class: type, unread: Collection[str] = ()) -> None:
        is_torch_module = issubclass(owner_class, Module)
        if is_torch_module:
            self.names.attributes.add("forward")
        if issubclass(owner_class, torch.autograd.Function):
            self.names.attributes |= {"forward", "backward"}
        for base in _bases_to_read(owner_class):
            for name in sorted(self.names.attributes & vars(base).keys()):
                if name in unread:
                    continue
                if not name.startswith("__") or name == "__call__":
                    self.watch(owner_class, name, read_library_code=is_torch_module)
                    self.watch(base, name, read_library_code=is_torch_module)

    def _read_data(self, value: Any, name: str) -> None:
        """Reads a constant, or a container of constants and code."""
        if type(value) is str:
            self.names.add_strings([value])
        elif _is_code(value):
            self.read_code(value)
        elif isinstance(value, _CONTAINERS):
            if any(hasattr(value, method) for method in self.names.attributes & _MUTATING_METHODS):
                raise Unsuitable(f"it may change {name}, which dsops's op would not")
            items = dict.values(value) if isinstance(value, dict) else value
            for item in items:
                self._read_data(item, name)
        elif not isinstance(value, _CONSTANTS):
            raise _cannot_watch(name)

    def _describe_attributes(self, owner: Any, names: Iterable[str]) -> Attributes:
        values, references, members = [], [], []
        for name in names:
            value = getattr(owner, name, Missing)
            if _is_code(value):
                references.append(Reference(name, value))
                self.read_code(value)
            elif isinstance(value, _CONSTANTS + _CONTAINERS):
                self._read_data(value, name)
                expected = copy.deepcopy(value) if isinstance(value, _CONTAINERS) else value
                values.append(Value(name, type(value), expected))
            elif id(value) not in self._ids_being_described:
                attributes = self._describe_member(value, name)
                members.append(Member(name, effective_class(value), attributes))
        return Attributes(tuple(values), tuple(references), members=tuple(members))

    def _describe_member(self, member: Any, name: str) -> Attributes:
        if isinstance(member, functools.partial):
            return self._describe_attributes(member, ("func", "args", "keywords"))
        if isinstance(member, types.MethodType):
            return self._describe_attributes(member, ("__func__", "__self__"))
        if isinstance(member, Tensor) or not hasattr(member, "__dict__"):
            raise _cannot_watch(name)
        if callable(member):
            self.names.attributes.add("__call__")
        return self.describe_object(member)

    def _split_names(self, owner: Any, ignored: set[str]) -> tuple[list[str], list[Reference]]:
        """Of the known names, those that are data of this object, and those that it inherits."""
        owner_class = effective_class(owner)
        data_names, inherited = [], []
        for name in sorted(self.names.attributes - ignored):
            if name.startswith("__"):
                continue
            class_member = inspect.getattr_static(owner_class, name, Missing)
            if name in vars(owner):
                data_names.append(name)
            elif class_member is Missing:
                # getattr with a default may read a name that does not exist yet.
                if name in self.names.strings or hasattr(owner, name):
                    data_names.append(name)
            elif isinstance(class_member, _CONSTANTS):
                data_names.append(name)
            elif _is_inherited_from_model_code(owner_class, name, class_member):
                inherited.append(Reference(name, getattr(owner_class, name)))
        return data_names, inherited

    def _describe_child(self, name: str, child: Module | None) -> Member:
        attributes = Attributes() if child is None else self.describe_object(child)
        return Member(name, effective_class(child), attributes)

    def describe_object(self, owner: Any, inputs: Collection[str] = ()) -> Attributes:
        """`inputs` are left out, because the fast path reads them itself on each call."""
        self._ids_being_described.append(id(owner))
        self._read_class(effective_class(owner))
        ignored = set(inputs)
        if isinstance(owner, Module):
            ignored |= owner._modules.keys() | _MODULE_BOOKKEEPING
        data_names, inherited = self._split_names(owner, ignored)
        attributes = self._describe_attributes(owner, data_names)._replace(
            inherited=tuple(inherited)
        )
        if isinstance(owner, Module):
            called = [name for name in owner._modules if name in inputs]
            skipped = [
                self._describe_child(name, child)
                for name, child in owner._modules.items()
                if name not in inputs
            ]
            attributes = attributes._replace(
                called_children=tuple(called), skipped_children=tuple(skipped)
            )
        self._ids_being_described.pop()
        return attributes

    def describe_members(self, module: Module, names: Collection[str]) -> Attributes:
        """Only what these members reach: not the module's forward, nor its other children."""
        self.names.attributes.update(names)
        if unnamed := self.names.attributes & _WAYS_TO_UNNAMED_MEMBERS:
            raise _cannot_watch(min(unnamed))
        self._ids_being_described.append(id(module))
        self._read_class(effective_class(module), unread=("forward",))
        data_names, inherited = self._split_names(module, set(_MODULE_BOOKKEEPING))
        attributes = self._describe_attributes(module, data_names)
        self._ids_being_described.pop()
        # The patched class overrides the methods among `names`.
        return attributes._replace(inherited=tuple(i for i in inherited if i.name not in names))


def _walk_until_complete(start: Callable[[_Walk], Attributes | None]) -> Snapshot:
    """Code that is found late may name attributes of an object that was passed earlier."""
    names = _KnownNames()
    while True:
        count_before = names.count()
        walk = _Walk(names)
        attributes = start(walk) or Attributes()
        if names.count() == count_before:
            return Snapshot(tuple(walk.code.values()), tuple(walk.shared_data.values()), attributes)


def module_snapshot(module: Module, inputs: Collection[str] = ()) -> Snapshot:
    return _walk_until_complete(lambda walk: walk.describe_object(module, inputs))


def members_snapshot(module: Module, names: Collection[str]) -> Snapshot:
    return _walk_until_complete(lambda walk: walk.describe_members(module, names))


def function_snapshot(function: Any) -> Snapshot:
    if isinstance(function, types.FunctionType) and not _is_from_library(function):
        return _walk_until_complete(lambda walk: walk.read_code(function))
    holder = types.SimpleNamespace(function=function)
    return _walk_until_complete(lambda walk: walk.watch(holder, "function"))


def check_only_calls_children(module: Module) -> None:
    """A probe replaces the children with stubs, so it cannot show how the real ones are treated."""
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, types.FunctionType):
        raise Unsuitable("its forward is no Python function")
    builtins = names_in(forward.__code__).globals - forward.__globals__.keys()
    if others := builtins - _HARMLESS_BUILTINS:
        raise Unsuitable(f"it uses {', '.join(sorted(others))}, which the probe cannot vouch for")
