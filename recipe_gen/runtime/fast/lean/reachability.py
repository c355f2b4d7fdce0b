"""Finds the declarations that a file's own code can reach.

A declaration stays if later code that stays has its name and can see its namespace, so a name keeps
every overload that could be called. What applies without being named, such as an operator or a
specialization, stays whenever the classes that it is for do. A function's body stays if its name
is used anywhere.

A declaration is known by its position in the file's list.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..origins import PROJECT, PYTHON, SYSTEM, TORCH
from . import kinds
from .classify import Names
from .declarations import Declaration
from .lookup import NOT_NAMES, Index, has_converting_constructor
from .syntax import OPERATOR, words
from .usage import WITH_BRACES, Body, Uses

# The compiler calls these where the code does not, as in a range-based for.
IMPLICITLY_CALLED = {"begin", "end", "get", "swap", OPERATOR}

_RESULT_AND_FUNCTION = re.compile(r"\b(\w+)[\s&*>]+(\w+)\(")
# Each Python includes these in another order. The C++ library has their names only by chance.
_POSIX_HEADER = re.compile(r'\n# \d+ "[^"]*/(?:unistd|sys/time|sys/stat)\.h"')
_CONVERSION_TEMPLATE = re.compile(r"\btemplate\s*<[^;{}]*\boperator\s+[A-Za-z_]")
_USING_DECLARATION = re.compile(r"using\s+(?:[\w:]*::)??(?P<namespace>\w*)::(?P<name>\w+)\s*;")
_FUNCTION_HEAD = re.compile(r"[^=()]+\([^()]*\)\s*")  # of the simplest form, up to its body
# Code with one of these may ask whether a call is valid, and go on without an error if it is not.
_TESTS_CALLS = re.compile(r"\b(?:template|requires)\b|->\s*decltype")
_ONE_PARAMETER = re.compile(r"\((?:[^(),<>]|<[^()]*>)*\)")
_NEVER_USED = " "  # the name of no function


class _Using(NamedTuple):
    """`using namespace::name;`"""

    position: int
    namespace: str
    name: str


def _is_coincidence(user: Declaration, match: Declaration, is_called: bool) -> bool:
    """Whether an unqualified name that matches is known to be a variable's or a member's."""
    if match.scope == ("at",):  # torch's variables have the names of its ops, such as `index`
        return match.kind in kinds.FUNCTIONS and user.origin == TORCH and not is_called
    is_standard_library = user.origin != PROJECT and user.scope[:1] in ((), ("std",))
    return (
        is_standard_library
        and bool(_POSIX_HEADER.match(match.region))
        and not _POSIX_HEADER.match(user.region)
    )


def _words_in_tested_calls(declarations: Sequence[Declaration]) -> set[str]:
    """The project's words, but for those in plain functions, where an invalid call is an error."""
    tested: set[str] = set()
    for declaration in declarations:
        if declaration.origin != PROJECT or declaration.kind in kinds.STRUCTURE:
            continue
        head, brace, _ = declaration.code.partition("{")
        is_function = brace and _FUNCTION_HEAD.fullmatch(head)
        if not is_function or _TESTS_CALLS.search(declaration.text):
            tested.update(declaration.usage.uses.words.split())
    return tested


def _optional_by_name(index: Index) -> dict[str, list[int]]:
    by_name = {}
    for name, positions in index.by_name.items():
        if name not in NOT_NAMES and name != OPERATOR:
            optional = [p for p in positions if index.declarations[p].is_optional]
            if optional:
                by_name[name] = optional
    return by_name


class _Search:
    """Grows the kept set from what must stay, until nothing more can be reached."""

    def __init__(
        self, index: Index, project_words: set[str], keeps_python: bool, is_device: bool
    ) -> None:
        self.index = index
        self.declarations = index.declarations
        self.project_words = project_words
        self.tested_words = _words_in_tested_calls(self.declarations)
        self.keeps_python = keeps_python
        self.is_device = is_device
        self.late_classes = index.classes_defined_after_alias()
        self.project_converts_to_anything = any(
            declaration.origin == PROJECT and _CONVERSION_TEMPLATE.search(declaration.text)
            for declaration in self.declarations
        )

        self.kept: set[int] = set()
        self.unreached = _optional_by_name(index)  # what no lookup has found yet
        # Overloads that a lookup has found. They stay once their parameters' classes do.
        self.named_overloads: set[int] = set()
        # Those, and all else that may come to apply without being named.
        self.candidates = {
            position
            for position, declaration in enumerate(self.declarations)
            if declaration.kind in (kinds.MEMBER, kinds.SPECIALIZATION)
        }
        # The bodies in kept declarations, by the name whose use would need them.
        self.unused_bodies: dict[str, list[tuple[int, Body]]] = collections.defaultdict(list)
        self.unchecked_usings: list[_Using] = []

        # What the kept code has in it.
        self.used_words = {"", *IMPLICITLY_CALLED}
        self.called: set[str] = set()
        self.kept_classes: dict[Names, set[str]] = {(): set()}  # of each scope with something kept
        self.operator_namespaces = index.with_implied_namespaces(project_words)  # in sight
        self._note_calls(IMPLICITLY_CALLED)

    def run(self, roots: list[int]) -> None:
        pending = list(roots)
        while pending:
            self._follow_names(pending)
            self.candidates -= self.kept
            pending = [position for position in self.candidates if self._applies(position)]
            if not pending:
                pending = self._targets_of_usings()

    # What is reached by its name.

    def _follow_names(self, pending: list[int]) -> None:
        """Keeps these declarations, and all that they and their used bodies name."""
        while pending:
            position = pending.pop()
            self.candidates.discard(position)
            is_allowed = self.keeps_python or self.declarations[position].origin != PYTHON
            if is_allowed and position not in self.kept:
                pending += self._keep(position)
            if not pending:
                pending += self._follow_used_bodies()

    def _follow_used_bodies(self) -> list[int]:
        """Goes on until a body reaches a declaration, or no more bodies are used."""
        reached: list[int] = []
        while not reached and (names := self.used_words.intersection(self.unused_bodies)):
            for name in names:
                for position, body in self.unused_bodies.pop(name):
                    reached += self._follow_uses(position, body.uses, body)
        return reached

    def _keep(self, position: int) -> list[int]:
        """Returns what the declaration reaches."""
        declaration = self.declarations[position]
        self.kept.add(position)
        if declaration.kind != kinds.FORWARD and declaration.scope not in self.kept_classes:
            self.kept_classes[declaration.scope] = set()
            self.operator_namespaces |= self.index.searched("", *declaration.scope)
        if declaration.kind == kinds.CLASS:
            self.kept_classes[declaration.scope].add(declaration.names[0])
        elif declaration.kind == kinds.INERT and (
            using := _USING_DECLARATION.match(declaration.text)
        ):
            self.unchecked_usings.append(_Using(position, using["namespace"], using["name"]))
        uses, bodies = declaration.usage
        for body in bodies:
            # A device pass needs a host function only for the kernels that it may instantiate.
            is_needless = self.is_device and not body.is_template
            self.unused_bodies[_NEVER_USED if is_needless else body.name].append((position, body))
        return [*self.index.definitions(position), *self._follow_uses(position, uses, None)]

    def _note_calls(self, names: set[str]) -> None:
        """A call may find a function of that name by its arguments, in any namespace."""
        for name in names - self.called:
            self.candidates.update(self.index.named(name, *kinds.FUNCTIONS))
        self.called |= names

    def _follow_uses(self, position: int, uses: Uses, body: Body | None) -> list[int]:
        """What is reached from a declaration, or from one body in it."""
        user = self.declarations[position]
        used_words, calls = set(uses.words.split()), set(uses.calls.split())
        self._note_calls(calls)
        self.used_words |= used_words
        if "namespace" in used_words or (OPERATOR in used_words and user.text.startswith("using")):
            self.operator_namespaces |= self.index.searched(*used_words)
        reached: list[int] = []
        if body or not user.is_optional:
            reached += self._classes_behind_aliases(position, used_words, body)
        if self.unreached.keys().isdisjoint(used_words):
            return reached

        later_classes = self._later_classes_needed(user, used_words, body)
        visible = self.index.with_implied_namespaces(used_words.union(user.scope))
        for name, searched, is_unqualified in self._lookups(user, uses, used_words):
            still_unreached = []
            for other in self.unreached.pop(name):
                match = self.declarations[other]
                is_found = (
                    (other < position or (name in later_classes and match.kind == kinds.CLASS))
                    and match.namespace in searched
                    and visible.issuperset(match.scope)
                    and not (is_unqualified and _is_coincidence(user, match, name in calls))
                )
                if not is_found:
                    still_unreached.append(other)
                elif self._is_overload_for_classes(name, match):
                    self.named_overloads.add(other)
                    self.candidates.add(other)
                else:
                    reached.append(other)
            if still_unreached:
                self.unreached[name] = still_unreached
        return reached

    def _is_overload_for_classes(self, name: str, match: Declaration) -> bool:
        is_overloaded = len(self.index.by_name[name]) > 1
        return match.kind in kinds.FUNCTIONS and bool(match.types) and is_overloaded

    def _classes_behind_aliases(
        self, position: int, used_words: set[str], body: Body | None
    ) -> Iterator[int]:
        """The classes that were incomplete at an alias, and are complete where it is used."""
        is_instantiated_later = body is not None and body.is_template
        for alias in self.late_classes.keys() & used_words:
            for other in self.late_classes[alias]:
                if other < position or is_instantiated_later:
                    yield other

    def _later_classes_needed(
        self, user: Declaration, used_words: set[str], body: Body | None
    ) -> set[str]:
        """The classes whose members may be used through `user`, though they are defined later."""
        is_only_declared = user.kind in (kinds.ALIAS, kinds.FORWARD, kinds.PROTOTYPE)
        if not (user.is_in_torch_namespace or (is_only_declared and user.origin == SYSTEM)):
            return used_words
        if body:
            return used_words if body.is_template else set()
        is_named_by_project = not self.project_words.isdisjoint(user.names)
        if user.kind == kinds.ALIAS:
            return used_words if is_named_by_project else set(words(" ".join(user.types)))
        if user.kind == kinds.CLASS or is_named_by_project:
            functions = _RESULT_AND_FUNCTION.findall(user.text)
            return {result for result, name in functions if name in self.project_words}
        return set()

    def _lookups(
        self, user: Declaration, uses: Uses, used_words: set[str]
    ) -> Iterator[tuple[str, set[str], bool]]:
        """Each name that may find something new, where to look, and whether it is unqualified."""
        # With a using-directive or an alias of its own, any of its words may be a namespace.
        has_directive = "namespace" in used_words
        nominated = used_words if has_directive else ()
        enclosing = self.index.searched("", *user.scope, *nominated)
        for mention in uses.mentions.split():
            searched = enclosing
            for name in mention.split("::"):
                if name in self.unreached:
                    yield name, searched, name == mention
                if not has_directive:
                    searched = self.index.searched("", name)

    # What applies without being named.

    def _applies(self, position: int) -> bool:
        """Whether the kept code could use a candidate."""
        types = self.declarations[position].types
        return self._is_in_sight(position) and all(self._can_pass(t, position) for t in types)

    def _is_in_sight(self, position: int) -> bool:
        candidate = self.declarations[position]
        if candidate.kind in (kinds.MEMBER, kinds.SPECIALIZATION):
            owners = self.index.owners(candidate)
            return not owners or not self.kept.isdisjoint(owners)
        if position in self.named_overloads:
            return True
        name, scope = candidate.names[0], candidate.scope
        if name == OPERATOR:
            return scope in self.kept_classes or self.operator_namespaces.issuperset(scope)
        # It can be found only by an argument whose class is from its namespace.
        classes = self.kept_classes.get(scope, set())
        if not candidate.is_in_torch_namespace or name in self.project_words:
            return bool(classes)
        # A header's call finds a function of torch's only if the function names that class.
        return not classes.isdisjoint(words(candidate.text))

    def _can_pass(self, type_name: str, position: int) -> bool:
        """Whether the kept code could give a candidate an argument of this type."""
        candidate = self.declarations[position]
        classes = self.index.classes(type_name, candidate.scope)
        if classes is None or not self.kept.isdisjoint(classes):
            return True
        if position < max(classes):  # then to have declared the class is enough
            class_name = self.declarations[classes[0]].names[0]
            if not self.kept.isdisjoint(self.index.named(class_name, kinds.FORWARD)):
                return True
        return self._is_called_by_name(position) and self._can_convert_to(classes, candidate)

    def _is_called_by_name(self, position: int) -> bool:
        if position in self.named_overloads:
            return True
        candidate = self.declarations[position]
        name = candidate.names[0]
        is_named_by_project = name in self.project_words and name not in IMPLICITLY_CALLED
        is_function = candidate.kind in kinds.FUNCTIONS
        return is_function and is_named_by_project and self._could_be_missed_in_silence(candidate)

    def _could_be_missed_in_silence(self, function: Declaration) -> bool:
        """For an overload that a call could reach only through a converting constructor.

        If it has one parameter, it can beat only a template or an overload that takes `...`.
        With no such rival, a call that needs it fails to compile, and the retry keeps it.
        """
        name = function.names[0]
        if name in self.tested_words or WITH_BRACES + name in self.called:
            return True
        parameters = function.code.partition(f"{name}(")[2]
        if not _ONE_PARAMETER.match(f"({parameters}"):
            return True
        heads = [self.declarations[p].code.partition("{")[0] for p in self.index.by_name[name]]
        return any("..." in head or "template" in words(head) for head in heads)

    def _can_convert_to(self, classes: Sequence[int], function: Declaration) -> bool:
        """Whether a call could make an argument of one of these classes without naming it."""
        if self.project_converts_to_anything or WITH_BRACES + function.names[0] in self.called:
            return True
        for position in classes:
            definition = self.declarations[position]
            # No conversion is tried for an argument from which template arguments are deduced.
            is_deduced = all(d.text.startswith("template") for d in (function, definition))
            if not is_deduced and has_converting_constructor(definition):
                return True
        return False

    def _targets_of_usings(self) -> list[int]:
        """One overload for each kept `using a::f;` that would otherwise name nothing."""
        overloads = []
        while self.unchecked_usings:
            using = self.unchecked_usings.pop()
            searched = self.index.searched(using.namespace)
            targets = [
                other
                for other in self.index.by_name[using.name]
                if other < using.position and self.declarations[other].namespace in searched
            ]
            named_targets = [other for other in targets if other in self.named_overloads]
            if named_targets and self.kept.isdisjoint(targets):
                overloads.append(named_targets[0])
        return overloads


def find_reachable(
    declarations: Sequence[Declaration],
    roots: list[int],
    used_names: Collection[str],
    keeps_python: bool,
    is_device: bool,
) -> dict[int, list[Body]]:
    """The declarations that stay, each with the function bodies that it can do without.

    Functions in `used_names` keep their bodies. Without `keeps_python`, nothing of Python's stays.
    """
    project_words = set(IMPLICITLY_CALLED)
    for position in roots:
        if declarations[position].origin == PROJECT:
            project_words.update(declarations[position].usage.uses.words.split())
    search = _Search(Index(declarations), project_words, keeps_python, is_device)
    search.used_words.update(used_names)
    search.run(roots)
    unused_bodies: dict[int, list[Body]] = {position: [] for position in search.kept}
    for bodies in search.unused_bodies.values():
        for position, body in bodies:
            unused_bodies[position].append(body)
    return unused_bodies
