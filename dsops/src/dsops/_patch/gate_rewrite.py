"""Finds `self.activation(gate) * up` in a forward, and compiles it again with a call in its place.

Around that product, an expert layer routes its tokens in ways that no probe could vouch for. So all
the rest stays the model's own code.
"""

import ast
import functools
import linecache
import types
from collections.abc import Iterator
from typing import NamedTuple

# The product becomes self._dsops_gate("activation", gate, up).
METHOD_NAME = "_dsops_gate"


class Rewritten(NamedTuple):
    code: types.CodeType
    activations: tuple[str, ...]  # the attributes that the products called


def _is_variable(node: ast.expr) -> bool:
    """`up` or `halves[1]`. It is now read before the activation runs, so it must have no effect."""
    if isinstance(node, ast.Subscript):
        return isinstance(node.value, ast.Name) and isinstance(node.slice, ast.Constant)
    return isinstance(node, ast.Name)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, self_name: str, attributes: frozenset[str]) -> None:
        self.self_name = self_name
        self.attributes = attributes
        self.activations: set[str] = set()

    def _activation_call(self, node: ast.expr) -> tuple[str, ast.expr] | None:
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), name), [gate], []):
                if owner == self.self_name and name in self.attributes and _is_variable(gate):
                    return name, gate
        return None

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Mult):
            return node
        for activated, up in ((node.left, node.right), (node.right, node.left)):
            if (call := self._activation_call(activated)) and _is_variable(up):
                name, gate = call
                self.activations.add(name)
                method = ast.Attribute(
                    ast.Name(self.self_name, ast.Load()), METHOD_NAME, ast.Load()
                )
                return ast.copy_location(ast.Call(method, [ast.Constant(name), gate, up], []), node)
        return node


def _nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested_code(constant)


def _compile_again(tree: ast.Module, code: types.CodeType) -> types.CodeType | None:
    """The whole file is compiled, as a function's code depends on what surrounds it."""
    compiled = compile(tree, code.co_filename, "exec", dont_inherit=True)
    for candidate in _nested_code(compiled):
        if (candidate.co_name, candidate.co_firstlineno) == (code.co_name, code.co_firstlineno):
            return candidate
    return None


def _find_definition(tree: ast.Module, code: types.CodeType) -> ast.FunctionDef | None:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first_line == code.co_firstlineno:
                return node
    return None


def _binds_again(definition: ast.FunctionDef, name: str) -> bool:
    """Whether the name of the first parameter also stands for something else."""
    bindings = 0
    for node in ast.walk(definition):
        match node:
            case ast.arg(bound) | ast.Name(bound, ast.Store()) if bound == name:
                bindings += 1
    return bindings > 1


@functools.lru_cache(maxsize=256)
def rewrite(code: types.CodeType, filename: str, attributes: frozenset[str]) -> Rewritten | None:
    """None if no product calls one of the attributes, or if the file does not hold this code.

    `filename` is the code's. It is an argument because code from two files can compare equal.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
        if _compile_again(tree, code) != code:
            return None
    except SyntaxError:
        return None
    definition = _find_definition(tree, code)
    if definition is None or code.co_argcount == 0 or _binds_again(definition, code.co_varnames[0]):
        return None
    rewriter = _Rewriter(code.co_varnames[0], attributes)
    rewriter.visit(definition)
    if not rewriter.activations:
        return None
    new_code = _compile_again(ast.fix_missing_locations(tree), code)
    assert new_code is not None
    return Rewritten(new_code, tuple(sorted(rewriter.activations)))
