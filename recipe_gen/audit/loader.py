"""Works out what glibc's loader would load, in its order of search, by reading files only."""

import enum
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from recipe_gen.audit import libraries
from recipe_gen.audit.binaries.linking import Linking
from recipe_gen.audit.environment import Environment


class Way(enum.Enum):
    """How a library was found."""

    ON_PATH = enum.auto()
    SYSTEM = enum.auto()  # only the system's folders have it
    OFF_PATH = enum.auto()  # no search finds it, so it must have been loaded before


@dataclass(frozen=True, eq=False)
class Loaded:
    path: str  # as it was found, which is what $ORIGIN goes by
    real: str
    linking: Linking
    rpath: list[str]  # its own, and that of each file on the way to it
    way: Way
    needs: dict[str, "Loaded | None"] = field(default_factory=dict)


@dataclass(frozen=True)
class Process:
    """What is in memory. `spare` has, by name, the files that code could load by their paths."""

    environment: Environment
    spare: Mapping[str, Sequence[str]]
    known: dict[str, Loaded] = field(default_factory=dict)  # by name and by real path
    shared: list[Loaded] = field(default_factory=list)  # those whose symbols all others see

    def fork(self) -> "Process":
        return Process(self.environment, self.spare, dict(self.known), list(self.shared))

    def open(self, path: str) -> list[Loaded]:
        """Loads a file and all that it needs, breadth first. Gives them all, with it first."""
        root = self._map(path, Way.ON_PATH, None)
        found = [root] if root else []
        for loaded in found:
            for name in loaded.linking.needed:
                if name not in loaded.needs:
                    loaded.needs[name] = self.known.get(name) or self._search(name, loaded)
                if (other := loaded.needs[name]) and other not in found:
                    found.append(other)
        return found

    def _candidates(self, name: str, user: Loaded) -> Iterator[tuple[str, Way]]:
        expand, runpath = self.environment.expand, user.linking.runpath
        if "/" in name:
            yield expand(name, user.path), Way.ON_PATH
            return
        # A RUNPATH serves only the file that has it, and turns off every RPATH for that file.
        for folder in [expand(folder, user.path) for folder in runpath] or user.rpath:
            yield os.path.join(folder, name), Way.ON_PATH
        for path in self.environment.system_paths(name, user.linking.machine):
            yield path, Way.SYSTEM
        for path in self.spare.get(name, ()):
            yield path, Way.OFF_PATH

    def _search(self, name: str, user: Loaded) -> Loaded | None:
        if libraries.is_the_drivers(name):
            return None  # whether this machine has a driver must not matter
        for path, way in self._candidates(name, user):
            if loaded := self._map(path, way, user):
                self.known[name] = loaded
                return loaded
        return None

    def _map(self, path: str, way: Way, user: Loaded | None) -> Loaded | None:
        real = self.environment.resolve(path)
        linking = self.environment.read(real) if real else None
        if not (real and linking) or (user and linking.machine != user.linking.machine):
            return None
        if real not in self.known:
            own = [] if linking.runpath else linking.rpath
            above = user or next(iter(self.shared), None)  # the program, for what it opens
            rpath = [self.environment.expand(folder, path) for folder in own]
            loaded = Loaded(path, real, linking, rpath + (above.rpath if above else []), way)
            self.known[real] = loaded
            if linking.soname:
                self.known.setdefault(linking.soname, loaded)
        return self.known[real]
