"""What a rule gives."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    file: str
    evidence: str
    affects: str
    cure: str
    severity: str = "error"
    names: Sequence[str] = ()  # all the kernels or GPUs, of which the evidence may have some


@dataclass(frozen=True)
class Unchecked:
    sentence: str  # what could not be judged, and what would let it be


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if names[6:] else "")
