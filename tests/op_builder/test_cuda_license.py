"""NVIDIA's licence, in each kind of toolkit."""

import os

import pytest

from op_builder import cuda_license
from op_builder.build import runtime_license
from op_builder.errors import BuildError

CUDA = {"DSOPS_BACKEND": "cuda", "TORCH_CUDA_ARCH_LIST": "8.0"}


def test_only_a_build_that_links_the_runtime_takes_the_real_toolkits():
    assert "End User License Agreement" in runtime_license(os.environ | CUDA).read_text()
    assert runtime_license(os.environ | {"DSOPS_BACKEND": "cpu"}) is None
    assert runtime_license(os.environ | CUDA | {"DSOPS_LIBRARY_PREFIX": "/prefix"}) is None


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("cuda/targets/x86_64-linux/lib", "cuda/EULA.txt"),
        ("site/nvidia/cu13/lib", "site/nvidia_cuda_runtime-13.0.96.dist-info/licenses/License.txt"),
        ("usr/local/cuda-13.0/lib64", "usr/share/doc/cuda-cudart-dev-13-0/copyright"),
        ("usr/lib/x86_64-linux-gnu", "usr/share/doc/nvidia-cuda-toolkit/copyright"),
    ],
)
def test_other_layouts(tmp_path, folder, name):
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("NVIDIA's terms")
    assert (
        cuda_license.find(tmp_path / folder / "libcudart_static.a", "13.0", {}) == tmp_path / name
    )


def test_a_toolkit_without_one_stops_the_build_until_one_is_named(tmp_path):
    runtime, named = tmp_path / "lib/libcudart_static.a", tmp_path / "terms.txt"
    with pytest.raises(BuildError, match="Set DSOPS_CUDA_LICENSE"):
        cuda_license.find(runtime, "99.0", {})
    named.write_text("NVIDIA's terms")
    assert cuda_license.find(runtime, "99.0", {"DSOPS_CUDA_LICENSE": str(named)}) == named
