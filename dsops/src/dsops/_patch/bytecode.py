"""Reads the names that a function's bytecode uses."""

import dis
import functools
import types
from collections.abc import Iterable
from typing import NamedTuple


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    attributes_of_globals: frozenset[str]  # nn, functional and silu in torch.nn.functional.silu
    strings: frozenset[str]  # which getattr or hasattr may take for names
    imports: frozenset[str]
    assigns_globals: bool
    assigns_attributes: bool


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Those of the code, and of the functions and comprehensions inside it."""
    instructions = list(dis.get_instructions(code))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            instructions += _instructions(constant)
    return instructions


def _attributes_of_globals(instructions: Iterable[dis.Instruction]) -> frozenset[str]:
    names = set()
    is_after_global = False
    for instruction in instructions:
        if is_after_global and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            names.add(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            is_after_global = instruction.opname == "LOAD_GLOBAL"
    return frozenset(names)


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    instructions = _instructions(code)

    def operands(*opnames: str) -> frozenset[str]:
        return frozenset(
            instruction.argval
            for instruction in instructions
            if instruction.opname in opnames and isinstance(instruction.argval, str)
        )

    return Names(
        globals=operands("LOAD_GLOBAL"),
        attributes=operands("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"),
        attributes_of_globals=_attributes_of_globals(instructions),
        strings=operands("LOAD_CONST"),
        imports=operands("IMPORT_NAME"),
        assigns_globals=bool(operands("STORE_GLOBAL", "DELETE_GLOBAL")),
        assigns_attributes=bool(operands("STORE_ATTR", "DELETE_ATTR")),
    )
