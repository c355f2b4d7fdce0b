"""The part of a bash script that exports one variant's variables, for conda and Debian alike."""

from collections.abc import Sequence
from typing import NamedTuple

from recipe_gen.formats import bash_text
from recipe_gen.model import environment
from recipe_gen.model.conditions import Entry
from recipe_gen.model.plan import Plan
from recipe_gen.model.variant import Variant


class Branch(NamedTuple):
    """A branch of a `case` statement."""

    patterns: list[str]
    lines: list[str]


def _compiler_flags(plan: Plan, variant: Variant) -> list[str]:
    """They are appended, because the compilers' activation has put flags in the same variables."""
    if "compilers" in plan.manifest.forcing.parts:
        return []  # the wrappers add the flags
    switches = plan.manifest.switches
    lines = []
    if variant.toolkit and switches.nvcc_flags:
        # With an older nvcc, the project's build has to pass CUDAFLAGS.
        name = "NVCC_APPEND_FLAGS" if variant.toolkit.reads_append_flags else "CUDAFLAGS"
        lines.append(bash_text.append(name, " ".join(switches.nvcc_flags)))
    if switches.cxx_flags:
        lines.append(bash_text.append("CXXFLAGS", " ".join(switches.cxx_flags)))
    return lines


def exports(plan: Plan, variant: Variant) -> list[str]:
    """The lines for one variant's branch."""
    commands = [
        Entry(bash_text.export(name, entry.value), entry.when) for name, entry in variant.env
    ]
    return bash_text.guarded(commands) + _compiler_flags(plan, variant)


def _merged(branches: Sequence[Branch]) -> list[Branch]:
    """Branches with the same lines become one."""
    patterns_by_lines: dict[tuple[str, ...], list[str]] = {}
    for branch in branches:
        patterns_by_lines.setdefault(tuple(branch.lines), []).extend(branch.patterns)
    return [Branch(patterns, list(lines)) for lines, patterns in patterns_by_lines.items()]


def case(plan: Plan, subject: str, branches: Sequence[Branch], otherwise: list[str]) -> list[str]:
    """Exports what all variants share, and then runs the branch that matches `subject`."""
    lines = [
        "# The variant decides what is built. Nothing here asks the machine about its GPU or CPU."
    ]
    for name, value in environment.shared(plan.manifest.switches).items():
        lines.append(bash_text.export(name, value))
    lines.append(f'case "{subject}" in')
    for branch in _merged([*branches, Branch(["*"], otherwise)]):
        lines.append(f"  {' | '.join(branch.patterns)})")
        lines += bash_text.indented([*branch.lines, ";;"], width=4)
    lines += ["esac", ""]
    return lines
