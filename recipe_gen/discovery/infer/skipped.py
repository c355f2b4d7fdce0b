"""Finds the opt-in extensions that a script passes over for lack of a package or a header."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from recipe_gen.discovery.build_systems.trials import GPU, Stage, World
from recipe_gen.discovery.findings import Extension, Findings, Outcome, Settings, Wish, joined
from recipe_gen.discovery.static import scan

_MAX_WISHES, _MAX_VERSIONS = 20, 6
_VERSION = re.compile(r"""(?<=["'])\d+\.\d+(?=["'])|\b\d+\.\d+\.\d+\b""")


def _forms(wish: str, files: Sequence[str]) -> Iterator[Wish]:
    """In any version, and then in each that the files which want it spell out."""
    kind, name = wish.split(" ", 1)
    yield Wish(kind, name, "")
    texts = (scan.read(Path(file)) for file in files if kind == "import")
    text = "".join(text for text in texts if f"{name}.__version__" in text)
    versions = dict.fromkeys(_VERSION.findall(text))
    yield from (Wish(kind, name, version) for version in list(versions)[:_MAX_VERSIONS])


def find(stage: Stage, found: Findings, idle: Sequence[Settings], working: Settings) -> None:
    """`idle` are the switches that add nothing on a machine with just torch and CUDA.

    `working` adds kernels. What changes those, as another vendor's package does, is no need.
    """
    known = {extension.name for extension in found.wanted.extensions + found.every_extension()}

    def run(switches: Settings, *granted: Wish) -> Outcome:
        env = joined(found.shared, found.switches, working, switches)
        return stage.run(World(env, GPU, granted=granted))

    every_switch = joined(*idle)
    plain = run(every_switch)

    def new(outcome: Outcome) -> list[Extension]:
        sources = {extension.name: extension.sources for extension in outcome.extensions}
        is_as_before = all(sources.get(e.name) == e.sources for e in plain.extensions)
        return [e for e in outcome.extensions if e.name not in known and is_as_before]

    needs: list[Wish] = []
    for wish, files in list(plain.wishes.items())[:_MAX_WISHES]:
        helpful = (form for form in _forms(wish, files) if new(run(every_switch, form)))
        needs += itertools.islice(helpful, 1)
    for switch, need in itertools.product(idle, needs):
        if added := new(run(switch, need)):
            found.optional.setdefault(next(iter(switch)), []).extend(added)
            found.wishes |= {extension.name: need for extension in added}
            known |= {extension.name for extension in added}


def unexplained(found: Findings, tried: Sequence[Settings]) -> list[str]:
    """Switches that are named like those for extensions, and under which none was built."""
    names = {name for env in tried for name in env} - {*found.optional, found.master_switch}
    columns = zip(*(name.split("_")[:-1] for name in found.optional), strict=False)
    shared = itertools.takewhile(lambda words: len(words) > len(set(words)) == 1, columns)
    start = "".join(f"{words[0]}_" for words in shared)
    return sorted(name for name in names if start and name.startswith(start))
