"""What the kernels are compiled from."""

from dataclasses import dataclass
from pathlib import Path

# Folders of csrc/, each with a cpu.cpp and a gpu.cu.
FAMILIES = ("norm", "quantize", "softmax", "adamw", "rotary", "loss", "linear", "fp8")
_EXACT = ("quantize",)
# Compiled for arch 9.0a alone, beside the portable kernels of the same op.
HOPPER = "linear/hopper/launcher.cu"


@dataclass(frozen=True)
class Source:
    cpu: str
    gpu: str
    exact: bool = False  # no fused multiply-add, so that every backend gives the same bits


def find(csrc: Path) -> list[Source]:
    """Each file in elementwise/ serves every backend, and needs no listing."""
    families = [Source(f"{name}/cpu.cpp", f"{name}/gpu.cu", name in _EXACT) for name in FAMILIES]
    formulas = sorted(f"elementwise/{path.name}" for path in csrc.glob("elementwise/*.cpp"))
    return [*families, *(Source(path, path) for path in formulas)]
