"""The table of facts against the real tools, and the arch lists that come from it."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipe_gen.errors import InputError
from recipe_gen.model import archs, targets, toolkits
from recipe_gen.runtime.archs import Arch, serving
from support import run

RELEASES = toolkits.releases()


def test_the_table_agrees_with_the_installed_nvcc(tmp_path):
    toolkit = toolkits.toolkit(re.search(r"release (\d+\.\d+)", run("nvcc", "--version").stdout)[1])
    usage = run("nvcc", "--help").stdout
    assert set(re.findall(r"'sm_(\d+[af]?)'", usage)) == {arch.code for arch in toolkit.archs}
    assert set(re.findall(r"'c\+\+(\d\d)'", usage)) == set(toolkit.standards)

    (tmp_path / "empty.cu").touch()
    headers = run("nvcc", "-M", tmp_path / "empty.cu").stdout.split()
    config = Path(next(name for name in headers if name.endswith("crt/host_config.h"))).read_text()
    assert int(re.search(r"#if __GNUC__ > (\d+)", config)[1]) == toolkit.gcc[1]


def test_the_table_agrees_with_the_installed_torch(monkeypatch):
    import torch
    from torch.utils.cpp_extension import _get_cuda_arch_flags

    accepted = set()
    for arch in set().union(*(toolkits.toolkit(version).archs for version in RELEASES)):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", str(arch))
        try:
            _get_cuda_arch_flags()
            accepted.add(arch)
        except ValueError:
            pass
    assert accepted == toolkits.torch(re.match(r"\d+\.\d+", torch.__version__)[0]).archs


def test_every_release_has_a_consistent_row():
    minors = {10: [2], 11: range(9), 12: [0, 1, 2, 3, 4, 5, 6, 8, 9], 13: range(6)}
    assert [f"{major}.{minor}" for major in minors for minor in minors[major]] == RELEASES
    for version in RELEASES:
        toolkit = toolkits.toolkit(version)
        assert toolkit.gcc[0] <= int(toolkit.pinning.gcc) <= toolkit.gcc[1]
        assert toolkit.needs_image == (toolkits.release(version) < (12, 0))
        assert toolkit.source in ("nvcc", "nvrtc", "ptxas", "docs")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--cuda 10.2", "6.0;6.1;7.0;7.5+PTX"),
        ("--cuda 11.0", "6.0;6.1;7.0;7.5;8.0+PTX"),
        ("--cuda 11.1", "6.0;6.1;7.0;7.5;8.0;8.6+PTX"),
        ("--cuda 11.2", "6.0;6.1;7.0;7.5;8.0;8.6+PTX"),
        ("--cuda 11.8 --torch 1.13", "6.0;6.1;7.0;7.5;8.0;8.6+PTX"),
        ("--cuda 12.9.1", "6.0;6.1;7.0;7.5;8.0;8.6;8.9;9.0;10.0;12.0+PTX"),
        ("--cuda 12.9 --torch 2.5.1", "6.0;6.1;7.0;7.5;8.0;8.6;8.9;9.0+PTX"),
        ("--cuda 13.0", "7.5;8.0;8.6;8.9;9.0;10.0;12.0+PTX"),
        ("--cuda 13.0 --platform linux-aarch64", "7.5;8.0;8.6;8.7;8.9;9.0;10.0;11.0;12.0+PTX"),
    ],
)
def test_default_lists(cli, flags, expected):
    assert cli("archs", *flags.split()) == (0, expected + "\n", "")


@pytest.mark.parametrize(("torch", "has_thor"), [("2.8", True), ("2.10", False)])
def test_thors_old_name_is_used_only_where_torch_accepts_it(cli, torch, has_thor):
    _, out, _ = cli("archs", "--cuda", "12.9", "--platform", "linux-aarch64", "--torch", torch)
    assert ("10.1" in out.split(";")) == has_thor


@pytest.mark.parametrize("version", RELEASES)
@pytest.mark.parametrize("floor", [Arch(6, 0), Arch(7, 5), Arch(10, 3)])
def test_defaults_give_machine_code_to_every_gpu_from_the_floor_on(version, floor):
    toolkit = toolkits.toolkit(version)
    gpus = [gpu.arch for gpu in toolkits.gpus() if not gpu.arch.is_embedded]
    wanted = [arch for arch in gpus if arch in toolkit.archs and arch >= floor]
    limits = targets.Limits(toolkit, "linux-64", floor=floor)
    if not wanted:
        with pytest.raises(InputError, match="no arch at or above"):
            targets.choose(limits)
        return
    chosen = targets.choose(limits)
    assert all(any(arch.runs_on(gpu) for arch in chosen.native) for gpu in wanted)
    assert chosen.ptx == chosen.native[-1:]
    assert targets.choose(limits, chosen) == chosen


@pytest.mark.parametrize(
    ("targets", "gpu", "taken"),
    [
        ("sm_80 sm_86 compute_89", "8.9", "sm_86"),
        ("sm_86", "8.0", None),
        ("sm_80", "9.0", None),
        ("sm_80", "8.7", None),
        ("sm_87", "8.9", None),
        ("sm_87 compute_87", "8.9", "compute_87"),
        ("sm_100a compute_100a", "10.3", None),
        ("sm_100f sm_100a", "10.3", "sm_100f"),
        ("sm_100f sm_100a", "10.0", "sm_100a"),
        ("compute_100f", "10.3", "compute_100f"),
        ("compute_100f compute_90a compute_80", "12.0", "compute_80"),
        ("sm_90a sm_90", "9.0", "sm_90a"),
        ("sm_101", "11.0", "sm_101"),
        ("sm_101", "10.3", None),
    ],
)
def test_which_code_a_gpu_takes(targets, gpu, taken):
    assert serving(targets.split(), Arch.named(gpu)) == taken


def test_compatibility_is_torchs():
    from torch.cuda import DEVICE_REQUIREMENT

    for code, devices in DEVICE_REQUIREMENT.items():
        runs = {g for g in DEVICE_REQUIREMENT if Arch.named(str(code)).runs_on(Arch.named(str(g)))}
        assert runs == {gpu for gpu in DEVICE_REQUIREMENT if gpu in devices}, code
    assert len(DEVICE_REQUIREMENT) > 15


@pytest.mark.parametrize(
    ("text", "torch_form", "cmake_form"),
    [
        ("10.0 9.0a 8.6 8.6", "8.6;9.0a;10.0+PTX", "86-real;90a-real;100"),
        ("SM_100F, sm_90", "9.0+PTX;10.0f", "90;100f-real"),
        ("8.0+ptx;12.0", "8.0+PTX;12.0", "80;120-real"),
        ("compute_75 120", "7.5+PTX;12.0", "75;120-real"),
        ("9.0a", "9.0a", "90a-real"),
    ],
)
def test_spellings(text, torch_form, cmake_form):
    assert (str(archs.parse(text)), archs.parse(text).cmake) == (torch_form, cmake_form)


@settings(derandomize=True, database=None)
@given(
    st.lists(st.sampled_from(sorted(toolkits.toolkit("12.9").archs)), min_size=1),
    st.sampled_from([" ", ",", "; ", "\n"]),
)
def test_any_list_survives_any_spelling(chosen, separator):
    expected = archs.arch_list(chosen)
    assert archs.parse(separator.join(f"sm_{arch.code}" for arch in chosen)) == expected
    assert archs.parse(str(expected)) == expected
