"""One build of a project: a platform, a backend, and what follows from them."""

from dataclasses import dataclass

from recipe_gen.model import conditions
from recipe_gen.model.archs import without_features
from recipe_gen.model.conditions import ALWAYS, NEVER, Condition, Entry, Span, Term
from recipe_gen.model.manifest import Module
from recipe_gen.model.toolkits import Pinning, Release, Toolkit, Torch, release
from recipe_gen.runtime.archs import ArchList


@dataclass(frozen=True)
class Variant:
    platform: str
    pinning: Pinning
    toolkit: Toolkit | None = None  # set in CUDA variants
    archs: ArchList | None = None  # set in CUDA variants
    torch: Torch | None = None  # set when the project links torch
    amd_archs: tuple[str, ...] = ()  # set in the ROCm variant
    until: Release | None = None  # it also serves later CUDA releases, before this one
    jetson: bool = False
    gcc_ceiling: str | None = None
    follows_torch: bool = False  # torch's own arch list replaces `archs` at build time
    env: tuple[tuple[str, Entry], ...] = ()  # what it exports, besides what all variants do
    modules: tuple[Module, ...] = ()

    @property
    def backend(self) -> str:
        if self.toolkit:
            return "cuda"
        return "rocm" if self.amd_archs else "cpu"

    @property
    def key(self) -> str:
        """The value of conda's cuda_compiler_version, or "rocm"."""
        if self.toolkit:
            return self.toolkit.version
        return "rocm" if self.amd_archs else "None"

    @property
    def name(self) -> str:
        """How its build string starts: cpu, rocm, or like cuda129."""
        if self.toolkit:
            return "cuda" + self.toolkit.version.replace(".", "")
        return self.backend

    @property
    def is_windows(self) -> bool:
        return self.platform.startswith("win")

    @property
    def needs_image(self) -> bool:
        """Whether its CUDA toolkit comes from a Docker image, and not from conda."""
        return self.toolkit is not None and self.toolkit.needs_image

    @property
    def targets(self) -> list[str]:
        """What its GPU code must be compiled for, like sm_80, compute_90 or gfx90a."""
        if self.archs:
            return self.archs.targets
        return [without_features(arch) for arch in self.amd_archs]

    @property
    def span(self) -> Span:
        """The CUDA releases that a CUDA variant serves."""
        major, minor = release(self.key)
        return Span((major, minor), self.until or (major, minor + 1))

    def remainder(self, condition: Condition) -> Condition:
        """ALWAYS or NEVER, or else the part of a condition that only the builder can decide."""
        return conditions.rewritten(condition, self._decide)

    def may_hold(self, condition: Condition) -> bool:
        """Whether a condition can hold in some build of this variant."""
        return self.remainder(condition) != NEVER

    def always_holds(self, condition: Condition) -> bool:
        """Whether a condition holds in every build of this variant."""
        return self.remainder(condition) == ALWAYS

    def _decide(self, term: Term) -> Condition:
        if not term.is_word:
            return self._decide_cuda_comparison(term) if term.subject == "cuda" else term
        if term == conditions.CROSS or term.subject not in conditions.WORDS:
            return term
        if term == conditions.JETSON:
            return conditions.constant(self.jetson)
        true_words = {self.backend, *conditions.platform_words(self.platform)}
        return conditions.constant(term.subject in true_words)

    def _decide_cuda_comparison(self, term: Term) -> Condition:
        if not self.toolkit or not term.span.overlaps(self.span):
            return NEVER
        return ALWAYS if term.span.includes(self.span) else term
