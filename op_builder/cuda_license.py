"""Finds NVIDIA's licence for the CUDA runtime, which is linked into libdsops_cuda."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from op_builder.errors import BuildError

# From one of the folders above libcudart_static.a, by where the toolkit came from.
_PATTERNS = (
    "EULA.txt",  # NVIDIA's installer
    "nvidia_cuda_runtime*.dist-info/**/License.txt",  # NVIDIA's wheels
    "dist-info/nvidia_cuda_runtime*.dist-info/**/License.txt",  # those, unpacked as a toolkit
    "share/doc/cuda-cudart-*{major}-{minor}/copyright",  # NVIDIA's .deb packages
    "share/licenses/cuda-cudart-*{major}-{minor}/LICENSE*",  # NVIDIA's .rpm packages
    "share/doc/nvidia-cuda-toolkit/copyright",  # Debian's and Ubuntu's toolkit
    "share/licenses/cuda/EULA*",  # Arch Linux's
)


def _candidates(runtime: Path, version: str) -> Iterator[Path]:
    major, minor = version.split(".")
    for folder in [*runtime.resolve().parents, Path("/usr")]:
        # conda leaves a package's licence in its cache.
        for record in sorted(folder.glob("conda-meta/cuda-cudart-static*.json")):
            cached = json.loads(record.read_bytes()).get("extracted_package_dir")
            if cached:
                yield from sorted(Path(cached).glob("info/licenses/LICENSE*"))
        for pattern in _PATTERNS:
            yield from sorted(folder.glob(pattern.format(major=major, minor=minor)))


def find(runtime: Path, version: str, env: Mapping[str, str]) -> Path:
    """`runtime` is the toolkit's libcudart_static.a, and `version` its MAJOR.MINOR."""
    if given := env.get("DSOPS_CUDA_LICENSE"):
        if not Path(given).is_file():
            raise BuildError(f"DSOPS_CUDA_LICENSE is {given}, which is not a file")
        return Path(given).resolve()
    for path in _candidates(runtime, version):
        if path.is_file() and b"NVIDIA" in path.read_bytes():
            return path
    raise BuildError(
        f"the wheel would hold {runtime}, and NVIDIA's licence for it was not found in that "
        "toolkit. Set DSOPS_CUDA_LICENSE to a copy of the CUDA toolkit's EULA."
    )
