"""The environment that the README has users activate."""

import json
import shutil

import pytest
import tomli

from feedstocks import tools_prefix
from support import ROOT, TINY, render, run, run_in


def activated(prefix, commands, **options):
    """Runs shell commands after `conda activate`, under a recent conda that lies elsewhere."""
    base = run_in("conda-build-26", "printenv", "CONDA_PREFIX").stdout.splitlines()[-1]
    start = f"source '{base}/etc/profile.d/conda.sh'; conda activate '{prefix}'; set -e"
    plain = ("env", "-u", "CONDA_PREFIX", "-u", "CONDA_SHLVL", "-u", "CONDA_OVERRIDE_CUDA")
    return run(*plain, "bash", "-c", f"{start}; {commands}", **options).stdout


def test_it_has_mambabuild_and_pretends_to_no_driver_and_leaves_conda_as_it_was():
    commands = (
        'conda mambabuild --version; echo "driver ${CONDA_OVERRIDE_CUDA-unset}"; python -V; '
        "conda deactivate; typeset -f conda"
    )
    builder, driver, python, *function = activated(tools_prefix(), commands).splitlines()
    assert builder.startswith("conda-build 24.")
    assert driver == "driver unset"
    built_for = tomli.loads((ROOT / "recipe-gen.toml").read_text())["matrix"]["python"]
    assert python.removeprefix("Python ").rpartition(".")[0] in built_for
    assert "__conda_activate" in "".join(function)


def test_conda_finds_packages_before_anything_has_been_built():
    assert "conda-forge" in activated(tools_prefix(), "conda search --quiet zlib")


@pytest.mark.slow
def test_mambabuild_and_install_work_as_typed(tmp_path):
    prefix, project = tmp_path / "env", shutil.copytree(TINY, tmp_path / "tiny")
    run_in("conda-build-26", "conda", "env", "create", "--quiet", "--prefix", prefix, cwd=ROOT)
    render(project, "--arch", "8.0", "--python", "3.11")
    log = activated(prefix, "conda mambabuild recipe/", cwd=project)
    assert log.count("1 of 1 modules are sound") == 2

    plan = json.loads(activated(prefix, "CONDA_OVERRIDE_CUDA=13.0 conda install -dq --json tiny"))
    builds = {item["name"]: item["build_string"] for item in plan["actions"]["LINK"]}
    assert builds["tiny"].startswith("cuda129_")
    activated(prefix, "conda install --yes tiny; python -c 'import tiny_kernels'")
    assert list(prefix.glob("conda-meta/tiny-1.10-cpu_*"))
