"""A file's declarations by name, and C++'s rules for finding them. In doubt, it finds more."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..origins import TORCH
from . import declarations as d
from . import usage
from .declarations import Names, words

MEMBER = "member"  # a kind: defined outside the class that it names
NO_NAMES = {"", "struct", "union", "enum"}

_FRIEND = re.compile(r"\bfriend\b[^;({]*\b(\w+)\s*\(")
_TORCH_SCOPES = [("torch",), ("at",), ("c10",), ("caffe2",)]
_ALIAS_DEPTH = 4


class Item(NamedTuple):
    region: str
    start: int
    end: int
    kind: str
    names: Names
    needs: Names
    scope: Names
    origin: int
    usages: dict[int, usage.Usage]  # of its region's items, by start, as far as they are known

    @property
    def text(self) -> str:
        return self.region[self.start : self.end]

    @property
    def code(self) -> str:
        return d.masked("\n" + self.text)[1:]

    @property
    def usage(self) -> usage.Usage:
        if self.start not in self.usages:
            self.usages[self.start] = usage.of(self.code, is_divided=self.origin >= TORCH)
        return self.usages[self.start]

    @property
    def namespace(self) -> str:
        return self.scope[-1] if self.scope else ""

    @property
    def is_torchs(self) -> bool:
        return self.scope[:1] in _TORCH_SCOPES

    @property
    def signature(self) -> Names:
        return (*self.scope, *(need.rpartition(":")[2] for need in self.needs))

    def converts(self) -> bool:
        """Whether a class has, or may inherit, an implicit constructor for one argument."""
        name, code = self.names[0], self.code
        for before, arguments in re.findall(rf"[;{{}}:]([^;{{}}:]*)\b{name}\s*\(([^;{{)]*)", code):
            first, *rest = d.flattened(arguments).split(",")
            is_unary = first.strip() and all("=" in other or "..." in other for other in rest)
            if is_unary and name not in words(first) and not re.search("explicit|return|~", before):
                return True
        return bool(re.search(r"\busing\s[^=;]*\b(\w+)(?:<[^;]*>)?::\1\s*;", code))


class Index:
    """Items are known by their position, and namespaces by their last name."""

    def __init__(self, items: Sequence[Item]) -> None:
        self.items = items
        self.declared: dict[str, list[int]] = collections.defaultdict(list)
        self._directives = []
        self._nominated: dict[str, set[str]] = collections.defaultdict(set)
        for index, item in enumerate(items):
            if item.kind == d.DIRECTIVE:
                alias, *target = item.names
                self._directives.append(({*item.scope, alias} - {""}, target))
                self._nominated[alias or item.namespace].add(target[-1])
            elif item.kind == d.OPEN:
                for name in item.needs:  # it is inline
                    self._nominated[name].add(item.namespace)
            elif item.kind not in (MEMBER, d.SPECIAL):
                for name in item.names:
                    self.declared[name].append(index)
        self.named = functools.lru_cache(None)(self._named)
        self.searched = functools.lru_cache(None)(self._searched)
        self.classes = functools.lru_cache(None)(self._classes)
        self._operators = collections.defaultdict(list)
        for index in self.named(d.OPERATOR, d.FUNCTION):
            self._operators[items[index].signature].append(index)

    def _named(self, name: str, *kinds: str) -> list[int]:
        return [index for index in self.declared.get(name, ()) if self.items[index].kind in kinds]

    def _searched(self, *namespaces: str) -> set[str]:
        """All that a lookup in these looks in."""
        found = more = set(namespaces)
        while more := {name for own in more for name in self._nominated.get(own, ())} - found:
            found = found | more
        return found

    def visible(self, seen: set[str]) -> set[str]:
        """With the namespaces that code gets without a word, once it has these words."""
        size = -1
        while size < (size := len(seen)):
            seen.update(name for key, target in self._directives if key <= seen for name in target)
        return seen

    def _classes(self, need: str, scope: Names, depth: int = _ALIAS_DEPTH) -> list[int] | None:
        """The definitions that a type's name may stand for. None if it may be anything else."""
        *qualifiers, name = need.split("::")
        searched = self.searched(*(qualifiers[-1:] or ("", *scope)))
        types = self.named(name, d.CLASS, d.ALIAS, d.NAMED)
        near = [index for index in types if self.items[index].namespace in searched]
        if any(self.items[index].kind == d.NAMED for index in near):  # a using-declaration
            near = [index for index in types if self.items[index].kind != d.NAMED]
        if qualifiers and not near:  # it may be a class within a class
            owners = self.named(qualifiers[-1], d.CLASS)
            return owners if owners and not self.named(qualifiers[-1], d.ALIAS) else None
        found = []
        for index in near:
            if (item := self.items[index]).kind == d.CLASS:
                found.append(index)
            elif (
                depth and item.needs and (own := self.classes(item.needs[0], item.scope, depth - 1))
            ):
                found += own
            else:
                return None
        return found or None

    def owners(self, item: Item) -> list[int]:
        """The class of a member, or the template of a specialization."""
        return [
            index
            for index in self.declared.get(item.names[0], ())
            if self.items[index].scope[: len(item.scope)] == item.scope
            and (item.kind == d.SPECIAL or self.items[index].kind == d.CLASS)
        ]

    def behind_aliases(self) -> dict[str, list[int]]:
        """torch's classes that are defined only after an alias or a using has named them."""
        found = collections.defaultdict(list)
        for index, item in enumerate(self.items):
            is_alias = item.kind in (d.ALIAS, d.NAMED) and item.text.startswith(
                ("using", "typedef")
            )
            named = words(item.text) if is_alias and item.is_torchs and item.names else []
            for other in (i for name in named for i in self.named(name, d.CLASS) if i > index):
                if self.items[other].namespace in (*named, item.namespace):
                    found[item.names[0]].append(other)
        return found

    def _may_repeat(self, definition: Item, declaration: Item) -> bool:
        """False if one has a parameter of a class that the other has by no name."""
        if definition.needs == declaration.needs:
            return True
        names = set(words(declaration.text))
        for _ in range(_ALIAS_DEPTH):
            aliases = (index for name in names for index in self.named(name, d.ALIAS))
            names = names.union(*(words(self.items[index].text) for index in aliases))
        return not any(
            self.items[index].names[0] == need.rpartition(":")[2] not in names
            for need in definition.needs
            for index in self.classes(need, definition.scope) or ()
        )

    def definitions(self, index: int) -> Iterator[int]:
        """Of what an item only declares. A shared library would link without them."""
        item, promised = self.items[index], set()
        if item.kind in (d.PROTOTYPE, d.NAMED, d.VARIABLE) and not item.text.startswith("using"):
            promised = set(item.names) - NO_NAMES
        elif item.kind in (d.CLASS, d.SPECIAL, MEMBER) and "friend" in item.text:
            promised = set(_FRIEND.findall(item.text))
        if d.OPERATOR in promised:
            yield from self._operators.get(item.signature, ())
        for name in promised - {d.OPERATOR}:
            for other in self.named(name, d.FUNCTION, d.NAMED):
                found = self.items[other]
                is_later = other > index and found.origin >= TORCH and found.scope == item.scope
                if is_later and self._may_repeat(found, item):
                    yield other
