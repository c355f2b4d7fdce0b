"""Reads a preprocessed file as a list of declarations, each with its namespace and its origin."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ..origins import PROJECT, SYSTEM, TORCH, TRIMMED
from . import kinds, syntax
from .classify import Names
from .header_cache import HeaderCache
from .usage import Usage, find_usage

# `change` is 1 where a file is entered, and 2 where one is returned to.
LINE_MARKER = re.compile(
    r'\n# (?P<line>\d+) "(?P<file>[^\n]*)"(?: (?P<change>[12]))?(?P<flags>[ \d]*)'
)
_FILE_CHANGE = re.compile(r'\n# \d+ "[^\n]*" [12]')
_MAX_STRETCHES = 200  # in one region, which has several if a declaration includes headers
_TORCH_NAMESPACES = ("torch", "at", "c10", "caffe2")


class Declaration(NamedTuple):
    """One piece of a file. See `classify.Meaning` for its kind, names and types."""

    region: str  # the text that `start` and `end` refer to
    start: int
    end: int
    kind: str
    names: Names
    types: Names
    is_inline_namespace: bool
    scope: Names  # the namespaces around it, without the inline ones
    origin: int
    cached_usages: dict[int, Any]  # of its region, from the header cache

    @property
    def text(self) -> str:
        return self.region[self.start : self.end]

    @property
    def code(self) -> str:
        """Its text, masked."""
        return syntax.mask("\n" + self.text)[1:]

    @property
    def usage(self) -> Usage:
        if self.start in self.cached_usages:
            return Usage.from_plain(self.cached_usages[self.start])
        usage = find_usage(self.code, separate_bodies=self.is_optional)
        self.cached_usages[self.start] = usage.to_plain()
        return usage

    @property
    def is_optional(self) -> bool:
        """Whether it may be left out."""
        return self.origin in TRIMMED

    @property
    def namespace(self) -> str:
        """The innermost one."""
        return self.scope[-1] if self.scope else ""

    @property
    def is_in_torch_namespace(self) -> bool:
        return bool(self.scope) and self.scope[0] in _TORCH_NAMESPACES

    @property
    def full_name(self) -> str:
        return "::".join(("", *self.scope, *self.names[:1]))


class _Region(NamedTuple):
    """A run of whole declarations. It is most often the text between two #includes."""

    text: str
    origin: int
    pieces: list[Any]
    usages: dict[int, Any]


def _stretches(text: str, file_origins: Mapping[str, int]) -> Iterator[tuple[int, int]]:
    """The end and the origin of each stretch between two changes of file."""
    starts = [0, *(change.start() for change in _FILE_CHANGE.finditer(text))]
    include_stack, is_after_kernel = [PROJECT], False
    for start, end in zip(starts, [*starts[1:], len(text)]):  # noqa: B905
        marker = LINE_MARKER.match(text, start)
        change = marker["change"] if marker else None
        if marker and change == "1":
            origin = file_origins.get(marker["file"].strip('"'), PROJECT)
            # A system header that torch or Python is the first to include counts as torch's.
            is_torchs = origin == SYSTEM and include_stack[-1] in TRIMMED
            include_stack.append(TORCH if is_torchs else origin)
        elif change == "2" and len(include_stack) > 1:
            include_stack.pop()
        origin = include_stack[-1]
        # Code that nothing calls may still instantiate a header's kernel, as cub's does.
        if not is_after_kernel and origin == TORCH and "((global))" in text[start:end]:
            is_after_kernel = True
        yield end, (min(origin, SYSTEM) if is_after_kernel else origin)


def _regions(text: str, file_origins: Mapping[str, int], cache: HeaderCache) -> Iterator[_Region]:
    """A stretch that ends within a declaration is joined to the next."""
    region_start = 0
    joined_origins: list[int] = []
    for end, stretch_origin in _stretches(text, file_origins):
        joined_origins.append(stretch_origin)
        region, origin = text[region_start:end], min(joined_origins)
        pieces, usages = cache.scan(region, origin)
        if pieces is not None:
            yield _Region(region, origin, pieces, usages)
            region_start, joined_origins = end, []
        elif len(joined_origins) > _MAX_STRETCHES:
            break
    if joined_origins:
        raise SystemExit("error: a declaration has no end")


class _Namespaces:
    """Follows the namespaces of a file as they open and close."""

    def __init__(self) -> None:
        self.stack: list[Names] = [()]
        self._known: set[Names] = set()
        self._inline_names: set[str] = set()

    def open(self, names: Names, is_inline: bool) -> None:
        if is_inline:
            self._inline_names.update(names[-1:])
        scope = self.stack[-1]
        for name in names:
            if name not in self._inline_names:
                scope = (*scope, name)
            self._known.add(scope)
        self.stack.append(scope)

    def close(self) -> None:
        if len(self.stack) > 1:
            self.stack.pop()

    def resolve(self, qualifiers: Names) -> tuple[Names, str | None]:
        """The namespace that qualifiers lead to, and the first of them that is a class, if any."""
        scope = self.stack[-1]
        for name in qualifiers:
            if name in self._inline_names:
                continue
            namespace = self._find(name, scope)
            if namespace is None:
                return scope, name
            scope = namespace
        return scope, None

    def _find(self, name: str, scope: Names) -> Names | None:
        for depth in range(len(scope), -1, -1):
            if (namespace := (*scope[:depth], name)) in self._known:
                return namespace
        return None


def read(text: str, file_origins: Mapping[str, int], cache: HeaderCache) -> list[Declaration]:
    """`file_origins` has each file by its name in the text's line markers."""
    declarations, namespaces = [], _Namespaces()
    for region, origin, pieces, usages in _regions("\n" + text, file_origins, cache):
        for start, end, kind, names, types, qualifiers, is_inline in pieces:
            if kind == kinds.OPEN:
                namespaces.open(names, is_inline)
            scope = namespaces.stack[-1]
            if kind == kinds.CLOSE:
                namespaces.close()
            elif qualifiers:
                scope, owner = namespaces.resolve(qualifiers)
                if owner is not None:
                    types = types if kind == kinds.SPECIALIZATION else ()
                    kind, names = kinds.MEMBER, (owner,)
            declarations.append(
                Declaration(
                    region, start, end, kind, names, types, is_inline, scope, origin, usages
                )
            )
    return declarations
