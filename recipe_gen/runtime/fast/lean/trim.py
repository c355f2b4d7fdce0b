"""Leaves out of a preprocessed file the declarations of torch and Python that it cannot reach.

The preprocessor has seen the real headers, so every macro, pasted name and #if is as it was.
origins.py says which headers are torch's and Python's.
"""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Dict, List, Optional, Tuple  # noqa: UP035

from ...toolchain.context import digest, folder
from .. import jobs
from ..origins import PROJECT, SYSTEM, TORCH
from . import declarations as d
from . import reach, usage
from .declarations import Names, Piece
from .lookup import MEMBER, Item
from .usage import Usage

_ENTRY = re.compile(r'\n# \d+ "[^\n]*" [12]')
_MARKER = re.compile(r'\n# (\d+) ("[^\n]*")( [12])?([ \d]*)')
_USES_PYTHON = re.compile(r"\b(?:_?Py[A-Z_]|THP[A-Z]|pybind11\b|py\s*::|python\s*::)")
_ON_GPU = re.compile(r"__attribute__\(\((?:global|device|constant|managed)\)\)")
_FUNCTIONS_AND_VARIABLES = (d.FUNCTION, d.PROTOTYPE, d.VARIABLE, d.ALWAYS)
_STRUCTURE = (d.OPEN, d.CLOSE, d.PRAGMA, d.DIRECTIVE)
# In place of a body that nothing uses. If the compiler emits it after all, the assembler stops.
_HOLLOW = r"""{ __asm__(".error \"left out '%s'\""); __builtin_unreachable(); }"""
Reading = Tuple[Optional[List[Piece]], Dict[int, Usage]]  # noqa: UP006, UP045
_FEW_MISSES, _MANY_MISSES, _MAX_REGIONS = 50, 500, 40_000
_MAX_JOINED = 200  # headers that one declaration includes


class _Memo:
    """What each header declares and uses. To read that takes longer than all the rest."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        code = [Path(str(module.__file__)).read_bytes() for module in (d, usage)]
        self.path, self.stack = folder().with_name(f"headers-{digest(code)}"), stack
        self.known, self.misses = self._load(), 0
        self.used: dict[bytes, Reading] = {}
        self.size = 0

    def _load(self) -> dict[bytes, Reading]:
        return marshal.loads(self.path.read_bytes()) if self.path.exists() else {}

    def read(self, region: str, origin: int) -> Reading:
        key = hashlib.sha1(os.fsencode(region)).digest() + bytes([min(origin, TORCH)])
        if key not in self.known:
            self.misses += 1
            if self.misses == _MANY_MISSES:  # other jobs would read the same headers now
                self.stack.enter_context(jobs.locked(self.path.with_suffix(".lock")))
                self.known = self._load()
        if key not in self.used:
            self.used[key] = self.known.get(key) or (d.pieces(region, origin == PROJECT), {})
            self.size += len(self.used[key][1]) + (key in self.known)
        return self.used[key]

    def save(self) -> None:
        if sum(1 + len(usages) for _, usages in self.used.values()) > self.size + _FEW_MISSES:
            kept = {**self.known, **self.used} if len(self.known) < _MAX_REGIONS else self.used
            draft = self.path.with_suffix(f".{os.getpid()}")
            draft.write_bytes(marshal.dumps(kept, 4))  # the format that every Python reads
            draft.replace(self.path)


def _origin(file: str, includer: int, origins: Mapping[str, int]) -> int:
    """A system header that only torch or Python has asked for counts as torch's."""
    origin = origins.get(file.strip('"'), PROJECT)
    return TORCH if origin == SYSTEM and includer >= TORCH else origin


def _regions(
    text: str, origins: Mapping[str, int], memo: _Memo
) -> Iterator[tuple[str, list[Piece], dict[int, Usage], int]]:
    """Runs of whole declarations, each with its origin."""
    starts = [0, *(match.start() for match in _ENTRY.finditer(text)), len(text)]
    stack, joined, has_kernel = [PROJECT], [], False
    for start, end in zip(starts, starts[1:]):  # noqa: B905, RUF007
        if (marker := _MARKER.match(text, start)) and marker[3] == " 1":
            stack.append(_origin(marker[2], stack[-1], origins))
        elif marker and marker[3] and stack[1:]:
            stack.pop()
        # Code that nothing calls may still instantiate a header's kernel, as cub's does.
        has_kernel = has_kernel or (stack[-1] == TORCH and "((global))" in text[start:end])
        joined.append((start, min(stack[-1], SYSTEM) if has_kernel else stack[-1]))
        region, origin = text[joined[0][0] : end], min(origin for _, origin in joined)
        pieces, usages = memo.read(region, origin)
        if pieces is not None:
            yield region, pieces, usages, origin
            joined = []
        elif len(joined) > _MAX_JOINED:
            break
    if joined:
        raise SystemExit("error: a declaration has no end")


def _items(text: str, origins: Mapping[str, int], memo: _Memo) -> Iterator[Item]:
    scopes: list[Names] = [()]
    inline: set[str] = set()
    namespaces: set[Names] = set()
    for region, pieces, usages, origin in _regions(text, origins, memo):
        for start, end, kind, names, needs, owners in pieces:
            scope = scopes[-1]
            if kind == d.OPEN:
                inline.update(needs)
                for name in names:
                    namespaces.add(scope := scope + (name,) * (name not in inline))
                scopes.append(scope)
            elif kind == d.CLOSE and scopes[1:]:
                scopes.pop()
            for owner in (name for name in owners if name not in inline) if owners else ():
                nested = ((*scope[:size], owner) for size in range(len(scope), -1, -1))
                if not (path := next(filter(namespaces.__contains__, nested), None)):
                    kind, names, needs = MEMBER, (owner,), needs * (kind == d.SPECIAL)
                    break
                scope = path
            yield Item(region, start, end, kind, names, needs, scope, origin, usages)


def _is_named_only_in(name: str, part: str, text: str) -> bool:
    if part.count(name) == text.count(name):
        return True
    word = re.compile(rf"{name}\b(?<!\w{name})")
    return len(word.findall(part)) == len(word.findall(text))


def _bindings(items: Sequence[Item], text: str) -> set[int]:
    """The project's code that uses Python, if a device pass is known to have no use for it.

    That is so for plain functions and variables that nothing else in the file names, and that name
    no kernel, GPU variable or template of the project's. The host pass compiles them.
    """
    facts = {
        index: usage.Facts(*item.usage[0])
        for index, item in enumerate(items)
        if item.origin == PROJECT and item.kind not in _STRUCTURE
    }
    bindings = callers = {index for index in facts if _USES_PYTHON.search(facts[index].mentions)}
    if not bindings:
        return set()
    used = {index: set(facts[index].words.split()) for index in facts}
    while callers:
        names = {name for index in callers for name in items[index].names}
        callers = {index for index in facts.keys() - bindings if names & used[index]}
        bindings = bindings | callers

    may_be_on_gpu = {
        name
        for index in facts
        if "template" in used[index] or _ON_GPU.search(items[index].text.partition("{")[0])
        for name in items[index].names
    }
    code = "\n".join(items[index].text for index in bindings)
    if "<<<" in code or _ON_GPU.search(code):
        return set()
    for index in bindings:
        item = items[index]
        if item.kind not in _FUNCTIONS_AND_VARIABLES or used[index] & may_be_on_gpu:
            return set()
        if not item.names or reach.IMPLIED_CALLS.intersection(item.names):
            return set()
        if not all(_is_named_only_in(name, code, text) for name in item.names):
            return set()
    return bindings


def _opens_python(item: Item) -> bool:
    """Whether it is the project's `using namespace` for one of pybind11's, or an alias of that."""
    is_using = item.origin == PROJECT and item.kind == d.DIRECTIVE and not item.names[0]
    return is_using and item.names[-1] in ("py", "pybind11", "python")


def _place(item: Item) -> str:
    """The line marker for where an item starts."""
    marker = _MARKER.search(item.region, max(item.region.rfind("\n# ", 0, item.start), 0))
    if not marker:
        return "\n"
    line = int(marker[1]) + item.region.count("\n", marker.end(), item.start) - 1
    return f"\n# {max(line, 1)} {marker[2]}{marker[4]}\n"


def _hollowed(text: str, bodies: list[usage.Body]) -> Iterator[str]:
    position = 0
    for name, start, end, *_ in sorted(bodies, key=lambda body: body.start):
        lines = re.findall(r"\n(?:# \d.*)?", text[start:end])  # later lines keep their numbers
        yield from (text[position:start], _HOLLOW % name, *lines)
        position = end
    yield text[position:]


def _written(items: Sequence[Item], kept: Mapping[int, list[usage.Body]]) -> Iterator[str]:
    blocks: list[list[Item]] = []  # those that are open, each emptied once it is written
    known: set[Names] = set()
    for index, item in enumerate(items):
        if item.kind == d.CLOSE:
            yield "" if blocks and blocks.pop() else "\n}"
            continue
        if item.kind == d.OPEN:  # every namespace is declared, with what it first had
            blocks.append([item])
            is_wanted = bool(item.names) and item.scope + item.names not in known
            known.add(item.scope + item.names)
        elif item.kind == d.PRAGMA:
            is_wanted = item.origin < TORCH or not re.search("diag|warning", item.text)
        else:
            is_wanted = index in kept or item.kind == d.DIRECTIVE
        if is_wanted:
            yield from (_place(block[0]) + block.pop().text for block in blocks if block)
            if item.kind != d.OPEN:
                yield from (_place(item), *_hollowed(item.text, kept.get(index, [])))


def _full_name(item: Item) -> str:
    return "::".join(("", *item.scope, *item.names[:1]))


def _unnested(text: str, origins: Mapping[str, int]) -> str:
    """What is left out makes for warnings, so such a header counts as the system's."""

    def flat(marker: re.Match[str]) -> str:
        is_optional = origins.get(marker[2].strip('"'), PROJECT) >= TORCH
        flags = marker[4] or (" 3" if is_optional else "")
        return f"\n# {marker[1]} {marker[2]}{flags}"

    return _MARKER.sub(flat, text)


def _shaken(
    text: str, origins: Mapping[str, int], is_device: bool, wanted: Collection[str], memo: _Memo
) -> tuple[str, bool, list[str]]:
    items = list(_items("\n" + text, origins, memo))
    bindings = _bindings(items, text) if is_device else set()
    items = [item for index, item in enumerate(items) if index not in bindings]
    always = (d.ALWAYS,) if is_device else (d.ALWAYS, d.VARIABLE)
    fixed = {i for i, x in enumerate(items) if x.origin < TORCH and x.kind not in _STRUCTURE}
    is_repair = any(not name.startswith("::") for name in wanted)
    has_python = is_repair or any(_USES_PYTHON.search(items[index].usage[0][0]) for index in fixed)
    has_python = has_python or any(map(_opens_python, items))
    roots = [index for index, item in enumerate(items) if item.kind in always or index in fixed]
    if wanted:  # GPU variables with their namespaces, or plain names
        named = (
            pair for pair in enumerate(items) if pair[1].names and pair[1].kind not in _STRUCTURE
        )
        roots += [i for i, x in named if x.names[0] in wanted or _full_name(x) in wanted]
    kept = reach.needed(items, roots, wanted, has_python, is_device)
    body = "".join(_written(items, kept))
    own = (_full_name(x) for x in items if is_device and x.kind == d.ALWAYS and x.origin == TORCH)
    # The first markers name the file and its folder.
    first = re.findall(r'^# \d+ "[^\n]*"(?:\n# \d+ "[^\n]*//")?|^', text[:9999])[0]
    return first + _unnested(body, origins) + "\n", bool(bindings), sorted(set(own))


def shaken(
    text: str, origins: Mapping[str, int], is_device: bool, wanted: Collection[str]
) -> tuple[str, bool, list[str]]:
    """The lean text, whether it lacks the project's Python bindings, and its GPU variables.

    `origins` has each file by its name in the text's line markers.
    """
    with contextlib.ExitStack() as stack:
        result = _shaken(text, origins, is_device, wanted, memo := _Memo(stack))
        memo.save()
    return result
