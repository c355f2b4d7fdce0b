"""One build of a project, with everything about it resolved."""

from dataclasses import dataclass

from recipe_gen.model import conditions
from recipe_gen.model.conditions import ALWAYS, NEVER, Condition, Entry, Span, Term
from recipe_gen.model.manifest import Module
from recipe_gen.model.toolkits import Pinning, Toolkit, Torch, release
from recipe_gen.runtime.archs import ArchList


@dataclass(frozen=True)
class Variant:
    platform: str
    pinning: Pinning
    toolkit: Toolkit | None = None  # set in CUDA variants, like `archs`
    archs: ArchList | None = None
    torch: Torch | None = None  # set when the project links torch
    amd_archs: tuple[str, ...] = ()  # set in the ROCm variant
    until: tuple[int, int] | None = None  # it also serves later CUDA releases, before this one
    jetson: bool = False
    gcc_ceiling: str | None = None
    follows_torch: bool = False  # `archs` then gives way to torch's own list, at build time
    env: tuple[tuple[str, Entry], ...] = ()  # what it exports, besides what all variants do
    modules: tuple[Module, ...] = ()

    @property
    def key(self) -> str:
        """The value of conda's cuda_compiler_version, or "rocm"."""
        return self.toolkit.version if self.toolkit else "rocm" if self.amd_archs else "None"

    @property
    def backend(self) -> str:
        return "cuda" if self.toolkit else "rocm" if self.amd_archs else "cpu"

    @property
    def is_windows(self) -> bool:
        return self.platform.startswith("win")

    @property
    def name(self) -> str:
        """How its build string starts."""
        return f"cuda{self.key.replace('.', '')}" if self.toolkit else self.backend

    @property
    def targets(self) -> list[str]:
        """What its fatbins must hold."""
        return self.archs.targets if self.archs else [a.partition(":")[0] for a in self.amd_archs]

    @property
    def span(self) -> Span:
        """The CUDA releases that it serves."""
        major, minor = release(self.key)
        return (major, minor), self.until or (major, minor + 1)

    def _settle(self, term: Term) -> Condition:
        if term.subject == "cuda" and term.operator:
            if not self.toolkit:
                return NEVER
            (first, end), (low, high) = self.span, term.span
            is_inside, is_outside = low <= first and end <= high, end <= low or high <= first
            return ALWAYS if is_inside else NEVER if is_outside else term
        if term.operator or term.subject not in conditions.WORDS or term == conditions.CROSS:
            return term
        true = {
            self.backend,
            "win" if self.is_windows else "unix",
            *(part.subject for part in conditions.terms(conditions.on(self.platform))),
        }
        return (
            ALWAYS if term.subject in true or (term == conditions.JETSON and self.jetson) else NEVER
        )

    def remainder(self, condition: Condition) -> Condition:
        """ALWAYS or NEVER, or else the part of a condition that only the builder can settle."""
        return conditions.rewritten(condition, self._settle)
