"""Real builds, with no GPU."""

import json
import shutil

import pytest

from feedstocks import PICKS, picks
from op_builder import sources
from op_builder.build import CSRC
from recipe_gen.runtime.gpucode.fatbin import fatbins
from support import HOSTILE, ROOT, SELFTEST_PASSED, TINY, checkout, edit, recipe_gen, render, run_in


def mambabuild(project, channel, check=True):
    return run_in(
        "tools", "conda", "mambabuild", "recipe/", "--croot", channel, cwd=project, check=check
    )


@pytest.mark.long
def test_a_cuda_package_builds_and_passes_its_tests(tmp_path):
    project = checkout(tmp_path / "project")
    edit(
        project / "recipe-gen.toml",
        '"Quantizer and transformer kernels for PyTorch"',
        json.dumps(HOSTILE),
    )
    render(project, "--cuda", "12.9", "--arch", "6.1", "--python", "3.12")
    log = mambabuild(project, tmp_path / "channel").stdout
    assert log.count("2 of 2 modules are sound") == 2
    assert "ok libdsops_cuda: 93 functions sm_61 compute_61" in log
    assert log.count("Compiling objects/cuda/norm/") == 1
    assert SELFTEST_PASSED in log

    (package,) = (tmp_path / "channel/linux-64").glob("dsops-*-cuda129_py312h*_200.*")
    run_in("tools", "cph", "extract", package, "--dest", tmp_path / "files")
    about, index = (
        json.loads((tmp_path / f"files/info/{name}.json").read_text())
        for name in ("about", "index")
    )
    assert about["summary"] == HOSTILE
    assert {"__cuda", "cuda-version >=12,<13.0a0", "pytorch >=1.13"} < set(index["depends"])
    (library,) = (tmp_path / "channel/linux-64").glob("libdsops-*-cuda129_h*_200.*")
    assert f"libdsops 0.1.0 {library.name.split('-')[-1].partition('.')[0]}" in index["depends"]
    for each in (package, library):
        report = json.loads(recipe_gen("audit", each, "--json").stdout)
        assert report["findings"] == []
    assert ["Pass --prefix" in line for line in report["not_checked"]] == [True]
    assert report["promised_targets"] == ["sm_61", "compute_61"]
    run_in("tools", "cph", "extract", library, "--dest", tmp_path / "library")
    assert "NVIDIA" in (tmp_path / "library/info/licenses/nvidia-licenses/LICENSE").read_text()
    code = fatbins(tmp_path / "library/lib/libdsops_cuda.so.0")
    assert code == [{"sm_61", "compute_61"}] * len(sources.find(CSRC))


@pytest.mark.slow
def test_the_committed_recipe_builds_and_the_solver_picks_the_right_variant(tmp_path):
    channel = tmp_path / "channel"
    log = mambabuild(checkout(tmp_path / "project"), channel).stdout
    assert log.count(SELFTEST_PASSED) == 6  # three variants, for two Pythons
    (package,) = (channel / "linux-64").glob("libdsops-*-cuda129_*")
    assert package.stat().st_size <= 15e6

    for package in (channel / "linux-64").glob("*dsops-*"):
        assert recipe_gen("audit", package, "--manifest", ROOT).stdout.endswith("No findings.\n")

    assert picks(channel, "dsops") == PICKS


@pytest.mark.slow
def test_both_formats_give_the_same_dependencies_and_files(tmp_path):
    project, found = checkout(tmp_path / "project"), []
    rattler = ["rattler-build", "build", "-r", "recipe", "-m", "conda_build_config.yaml"]
    for form in ("meta", "v1"):
        channel = tmp_path / form
        render(project, "--cuda", "12.9", "--arch", "9.0", "--python", "3.12", "--format", form)
        if form == "meta":
            log = mambabuild(project, channel).stdout
        else:
            options = ("-c", "conda-forge", "--output-dir", channel)
            driver = {"CONDA_OVERRIDE_CUDA": "12.9"}
            log = run_in("tools", *rattler, *options, cwd=project, env=driver).stdout
        assert log.count("2 of 2 modules are sound") == 2
        (package,) = channel.glob("linux-64/dsops-*")
        run_in("tools", "cph", "extract", package, "--dest", channel / "files")
        assert (channel / "files/info/licenses/nvidia-licenses/LICENSE").is_file()
        index, paths = (
            json.loads((channel / f"files/info/{name}.json").read_text())
            for name in ("index", "paths")
        )
        # rattler-build keeps the files of its tests in the package.
        names = {p["_path"] for p in paths["paths"] if not p["_path"].startswith("etc/conda/test-")}
        # Each builder has its own hash and spelling for the exact pin.
        (library,) = channel.glob("linux-64/libdsops-*")
        pin = f"libdsops 0.1.0 {library.name.split('-')[-1].partition('.')[0]}"
        assert pin in (need.replace("==", "") for need in index["depends"])
        needs = {need for need in index["depends"] if not need.startswith("libdsops ")}
        found.append((needs, names))
    (meta_needs, meta_files), (v1_needs, v1_files) = found
    assert meta_files == v1_files
    # conda-smithy's lint demands a bare `python`, to which only conda-build adds a bound.
    # python_abi holds both packages to that same release.
    (abi,) = (spec for spec in v1_needs if spec.startswith("python_abi "))
    minor = int(abi.split(".")[1])
    assert meta_needs - v1_needs == {f"python >=3.{minor},<3.{minor + 1}.0a0"}
    assert v1_needs - meta_needs == {"python"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("none", "1 of 1 modules are sound"),
        ("module", "FAILED tiny_kernels is not installed"),
        ("arch", "FAILED tiny_kernels lacks sm_75"),
        ("function", "FAILED tiny_kernels has no function scale_bf16"),
    ],
)
def test_a_build_that_went_quietly_wrong_fails_its_tests(tmp_path, fault, message):
    project = shutil.copytree(TINY, tmp_path / "tiny")
    edit(
        project / "recipe-gen.toml", "[switches]", f'[switches]\nall = {{ TINY_FAULT = "{fault}" }}'
    )
    render(project, "--cuda", "12.9", "--arch", "7.5 9.0")
    result = mambabuild(project, tmp_path / "channel", check=False)
    assert message in result.stdout
    assert (result.returncode == 0) == (fault == "none")
