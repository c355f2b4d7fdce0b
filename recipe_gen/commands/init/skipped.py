"""Finds the opt-in extensions that a script passes over for lack of a package or a header."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from recipe_gen.commands.init import scan
from recipe_gen.commands.init.findings import Findings, Outcome, Settings, Wish, joined
from recipe_gen.commands.init.trials import GPU, Stage, World

_MAX_WISHES, _MAX_VERSIONS = 20, 4


def _forms(wish: str, file: str) -> Iterator[Wish]:
    """In any version, and then in each that the file which wants it spells out."""
    kind, name = wish.split(" ", 1)
    yield Wish(kind, name, "")
    text = scan.read(Path(file)) if kind == "import" else ""
    if f"{name}.__version__" in text:
        versions = dict.fromkeys(re.findall(r"""["'](\d+\.\d+(?:\.\d+)?)["']""", text))
        yield from (Wish(kind, name, version) for version in list(versions)[:_MAX_VERSIONS])


def find(stage: Stage, found: Findings, idle: Sequence[Settings]) -> None:
    """`idle` are the switches that add nothing on a machine with just torch and CUDA."""
    known = {extension.name for extension in found.wanted.extensions + found.every_extension()}

    def run(switches: Settings, *granted: Wish) -> Outcome:
        return stage.run(
            World(joined(found.shared, found.switches, switches), GPU, granted=granted)
        )

    def new(outcome: Outcome) -> set[str]:
        return set() if outcome.error else {e.name for e in outcome.extensions} - known

    every_switch = joined(*idle)
    needs: dict[str, Wish] = {}
    for wish, file in list(run(every_switch).wishes.items())[:_MAX_WISHES]:
        for form in _forms(wish, file):
            if added := new(run(every_switch, form)):
                needs = dict.fromkeys(added, form) | needs
                break
    for switch in idle:
        for need in dict.fromkeys(needs.values()):
            outcome = run(switch, need)
            if added := [e for e in outcome.extensions if e.name in new(outcome)]:
                found.optional.setdefault(next(iter(switch)), []).extend(added)
                found.wishes |= {extension.name: need for extension in added}
                known |= {extension.name for extension in added}
