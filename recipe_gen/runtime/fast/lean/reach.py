"""Finds the declarations that a file's own code can reach.

A declaration stays if later code that stays has its name and can see its namespace, so a name keeps
every overload that could be called. What applies without being named, such as an operator or a
specialization, stays whenever the classes that it is for do. A function's body stays if its name
is used anywhere.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterator, Sequence

from ..origins import PROJECT, PYTHON, SYSTEM, TORCH
from . import declarations as d
from .declarations import Names, words
from .lookup import MEMBER, NO_NAMES, Index, Item
from .usage import BRACED, Body, Facts

_RESULT = re.compile(r"\b(\w+)[\s&*>]+(\w+)\(")
# Each Python includes these in another order. The C++ library has their names only by chance.
_POSIX = re.compile(r'\n# \d+ "[^"]*/(?:unistd|sys/time|sys/stat)\.h"')
IMPLIED_CALLS = {"begin", "end", "get", "swap", d.OPERATOR}
_CONVERSION_TEMPLATE = re.compile(r"\btemplate\s*<[^;{}]*\boperator\s+[A-Za-z_]")
_USING = re.compile(r"using\s+(?:[\w:]*::)??(\w*)::(\w+)\s*;")
_NEVER = " "  # the name of no function
_FUNCTIONS = (d.FUNCTION, d.PROTOTYPE)


def _is_chance(user: Item, found: Item, is_call: bool) -> bool:
    """Whether a bare name that matches is known to be a variable's or a member's."""
    if found.scope == ("at",):  # torch's variables have the names of its ops, such as `index`
        return found.kind in _FUNCTIONS and user.origin == TORCH and not is_call
    is_system = user.origin != PROJECT and user.scope[:1] in ((), ("std",))
    return is_system and bool(_POSIX.match(found.region)) and not _POSIX.match(user.region)


class _Choice:
    """Grows from what must stay, until nothing more can be reached."""

    def __init__(self, index: Index, own_words: set[str], is_device: bool) -> None:
        self.index, self.items = index, index.items
        self.own_words, self.is_device = own_words, is_device
        self.converts_to_anything = any(
            item.origin == PROJECT and _CONVERSION_TEMPLATE.search(item.text) for item in self.items
        )
        self.kept: set[int] = set()
        self.asked: set[int] = set()  # overloads that are named, and wait for their classes
        # Those, and all else that may come to apply.
        self.waiting = {i for i, item in enumerate(self.items) if item.kind in (MEMBER, d.SPECIAL)}
        self.usings: list[tuple[int, str, str]] = []  # each with its namespace and its name
        self.called: set[str] = set()
        self.used = {"", *IMPLIED_CALLS}  # the names of functions that need their bodies
        self.hollow: dict[str, list[tuple[int, Body]]] = collections.defaultdict(list)
        self.types: dict[Names, set[str]] = {(): set()}  # of each scope where something stays
        self.opened = index.visible(set(own_words))  # namespaces whose operators are in sight
        self.behind = index.behind_aliases()
        self.unreached = {
            name: optional
            for name, found in index.declared.items()
            if name not in NO_NAMES and name != d.OPERATOR
            if (optional := [i for i in found if self.items[i].origin >= TORCH])
        }
        self._call(IMPLIED_CALLS)

    def _call(self, names: set[str]) -> None:
        for name in names - self.called:
            self.waiting.update(self.index.named(name, *_FUNCTIONS))
        self.called |= names

    def _whole(self, item: Item, named: set[str], body: Body | None) -> set[str]:
        """Classes that are defined only later, and whose members may be used through this."""
        is_mere = item.kind in (d.ALIAS, d.FORWARD, d.PROTOTYPE) and item.origin == SYSTEM
        if not (item.is_torchs or is_mere):
            return named
        if body:
            return named if body.is_template else set()
        is_own_use = self.own_words.intersection(item.names)
        if item.kind == d.ALIAS:
            return named if is_own_use else set(words(" ".join(item.needs)))
        results = _RESULT.findall(item.text) if item.kind == d.CLASS or is_own_use else []
        return {result for result, name in results if name in self.own_words}

    def _lookups(
        self, item: Item, facts: Facts, named: set[str]
    ) -> Iterator[tuple[str, set[str], bool]]:
        """Each name that may find something new, where it is looked for, and whether it is bare."""
        is_loose = "namespace" in named  # it has a using-directive or an alias of its own
        around = self.index.searched("", *item.scope, *(named if is_loose else ()))
        for mention in facts.mentions.split():
            searched = around
            for name in mention.split("::"):
                if name in self.unreached:
                    yield name, searched, name == mention
                searched = around if is_loose else self.index.searched("", name)

    def _reached(self, position: int, facts: Facts, body: Body | None) -> Iterator[int]:
        item, named, calls = (
            self.items[position],
            set(facts.words.split()),
            set(facts.calls.split()),
        )
        self._call(calls)
        self.used |= named
        if "namespace" in named or (d.OPERATOR in named and item.text.startswith("using")):
            self.opened |= self.index.searched(*named)
        for name in self.behind.keys() & named if body or item.origin < TORCH else ():
            yield from (i for i in self.behind[name] if i < position or (body and body.is_template))
        if self.unreached.keys().isdisjoint(named):
            return
        whole, visible = self._whole(item, named, body), self.index.visible({*named, *item.scope})
        for name, searched, is_bare in self._lookups(item, facts, named):
            rest = []
            for other in self.unreached.pop(name):
                found = self.items[other]
                is_found = (
                    (other < position or (name in whole and found.kind == d.CLASS))
                    and found.namespace in searched
                    and visible.issuperset(found.scope)
                    and not (is_bare and _is_chance(item, found, name in calls))
                )
                if not is_found:
                    rest.append(other)
                elif found.kind in _FUNCTIONS and found.needs and self.index.declared[name][1:]:
                    self.asked.add(other)
                    self.waiting.add(other)
                else:
                    yield other
            if rest:
                self.unreached[name] = rest

    def _add(self, position: int) -> Iterator[int]:
        item = self.items[position]
        self.kept.add(position)
        if item.kind != d.FORWARD:
            if item.scope not in self.types:
                self.opened |= self.index.searched("", *item.scope)
            self.types.setdefault(item.scope, set()).update(item.names[:1] * (item.kind == d.CLASS))
        if item.kind == d.NAMED and (using := _USING.match(item.text)):
            self.usings.append((position, using[1], using[2]))
        yield from self.index.definitions(position)
        facts, bodies = item.usage
        for body in (Body(*fields) for fields in bodies):
            # A device pass needs a host function only for the kernels that it may instantiate.
            is_idle = self.is_device and not body.is_template
            self.hollow[_NEVER if is_idle else body.name].append((position, body))
        yield from self._reached(position, Facts(*facts), None)

    def keep(self, positions: list[int], has_python: bool) -> None:
        while positions:
            while positions:
                self.waiting.discard(position := positions.pop())
                is_allowed = has_python or self.items[position].origin != PYTHON
                if is_allowed and position not in self.kept:
                    positions += self._add(position)
            while not positions and (names := self.used.intersection(self.hollow)):
                for position, body in (pair for name in names for pair in self.hollow.pop(name)):
                    positions += self._reached(position, Facts(*body.facts), body)
        self.waiting -= self.kept

    def targets_of_usings(self) -> list[int]:
        """One overload for each `using a::f;` that would otherwise name nothing."""
        overloads = []
        while self.usings:
            position, namespace, name = self.usings.pop()
            targets = [
                other
                for other in self.index.declared[name]
                if other < position
                and self.items[other].namespace in self.index.searched(namespace)
            ]
            if self.kept.isdisjoint(targets):
                overloads += [other for other in targets if other in self.asked][:1]
        return overloads

    def _can_have(self, need: str, position: int) -> bool:
        """Whether code that stays could give an item an argument of a class."""
        item, classes = self.items[position], self.index.classes(need, self.items[position].scope)
        if classes is None or self.kept.intersection(classes):
            return True
        if position < max(classes):  # then to have declared the class is enough
            name = self.items[classes[0]].names[0]
            if self.kept.intersection(self.index.named(name, d.FORWARD)):
                return True
        is_called_by_project = (
            item.names[0] in self.own_words and item.names[0] not in IMPLIED_CALLS
        )
        if position not in self.asked and not (item.kind in _FUNCTIONS and is_called_by_project):
            return False
        if self.converts_to_anything:
            return True
        is_deduced = item.text.startswith("template")
        return BRACED + item.names[0] in self.called or any(
            not (is_deduced and own.text.startswith("template")) and own.converts()
            for own in map(self.items.__getitem__, classes)
        )

    def applies(self, position: int) -> bool:
        """Whether code that stays could use it, where its name alone does not say."""
        item = self.items[position]
        if item.kind in (MEMBER, d.SPECIAL):
            owners = self.index.owners(item)
            is_found = not owners or bool(self.kept.intersection(owners))
        elif position in self.asked:
            is_found = True
        elif item.names[0] == d.OPERATOR:
            is_found = item.scope in self.types or self.opened.issuperset(item.scope)
        elif not item.is_torchs or item.names[0] in self.own_words:
            is_found = bool(self.types.get(item.scope))
        else:  # a header's call finds a function of torch's only if that is for its own types
            is_found = bool(self.types.get(item.scope, set()).intersection(words(item.text)))
        return is_found and all(self._can_have(need, position) for need in item.needs)


def needed(
    items: Sequence[Item],
    roots: list[int],
    used: Collection[str],
    has_python: bool,
    is_device: bool,
) -> dict[int, list[Body]]:
    """The items that stay, each with the function bodies that it can do without."""
    own = (Facts(*items[i].usage[0]).words for i in roots if items[i].origin == PROJECT)
    choice = _Choice(Index(items), {*" ".join(own).split(), *IMPLIED_CALLS}, is_device)
    choice.used.update(used)
    while roots:
        choice.keep(roots, has_python)
        roots = list(filter(choice.applies, choice.waiting)) or choice.targets_of_usings()
    kept: dict[int, list[Body]] = {position: [] for position in choice.kept}
    for position, body in (pair for pairs in choice.hollow.values() for pair in pairs):
        kept[position].append(body)
    return kept
