"""What the real conda-build and conda-smithy make of the files."""

import json

import pytest

from support import HOSTILE, ROOT, edit, run_in

RENDER = """
import json, sys
from conda_build import api
builds = api.render("recipe", finalize=False, bypass_env_check=True, verbose=False)
rows = [{**m.meta, "variant": m.config.variant, "id": m.build_id()} for m, _, _ in builds]
json.dump(rows, open(sys.argv[1], "w"), default=list)
"""

OP_TEST = "python -B recipe_gen_runtime test runtime.json"


@pytest.fixture(params=["tools", "conda-build-26"], ids=["24.5", "26.3"])
def rendered(request, cli, tmp_path):
    def call(project, *flags):
        assert cli("render", project, "-o", tmp_path, *flags)[0] == 0
        run_in(request.param, "python", "-c", RENDER, "rendered.json", cwd=tmp_path)
        rows = json.loads((tmp_path / "rendered.json").read_text())
        by_name = {row["id"].partition("h")[0]: row for row in rows}
        assert len(by_name) == len(rows)
        return by_name

    return call


def test_the_exact_variant_set_with_every_test(rendered):
    builds = rendered(ROOT, "--cuda", "none,11.2,12.9,13.0", "--python", "3.10,3.12")
    expected = {
        "cpu": ("None", None, "14", "2.17"),
        "cuda112": ("11.2", "nvcc_linux-64 11.2.*", "10", "2.17"),
        "cuda129": ("12.9", "cuda-nvcc_linux-64 12.9.*", "14", "2.17"),
        "cuda130": ("13.0", "cuda-nvcc_linux-64 13.0.*", "15", "2.28"),
    }
    # The kernels are built once for each variant, and the shim for each Python too.
    assert set(builds) == {name + end for name in expected for end in ("_", "_py310", "_py312")}
    for key, meta in builds.items():
        cuda, nvcc, gcc, glibc = expected[key.partition("_")[0]]
        build, run = meta["requirements"]["build"], meta["requirements"].get("run", [])
        assert [spec for spec in build if "nvcc" in spec] == ([nvcc] if nvcc else [])
        assert {f"gxx_linux-64 {gcc}.*", f"sysroot_linux-64 {glibc}.*"} < set(build)
        assert int(meta["build"]["number"]) == {"None": 0, "13.0": 200}.get(cuda, 300)
        assert ("__cuda" in run, "cudatoolkit" in run) == (bool(nvcc), cuda == "11.2")
        assert meta["variant"]["docker_image"].endswith("cuda:11.2") == (cuda == "11.2")
        if key.endswith("_"):
            assert f"{OP_TEST} {cuda} --output libdsops" in meta["test"]["commands"]
            continue
        unpackers = ["lz4", "zstandard"] if nvcc else []
        assert meta["test"] == {
            "files": ["runtime.json", "recipe_gen_runtime/"],
            "requires": ["pip", *unpackers, "pytorch * cpu*"],
            "imports": ["dsops"],
            "commands": [f"{OP_TEST} {cuda} --output dsops", "pip check", "dsops selftest"],
        }


def test_cuda_11_2_alone(rendered):
    assert set(rendered(ROOT, "--cuda", "11.2", "--python", "3.12")) == {
        "cuda112_",
        "cuda112_py312",
    }


def test_a_project_that_links_torch_on_arm(rendered, project):
    edit(
        project,
        "[requirements]",
        '[requirements]\nlinks-torch = true\ncuda-libraries = ["libcurand"]',
    )
    edit(
        project, "[matrix]", '[matrix]\ntorch = { none = "2.10", "11.8" = "2.1", "12.9" = "2.10" }'
    )
    edit(project, '"One kernel"', json.dumps(HOSTILE))
    builds = rendered(project, "--cuda", "none,11.8,12.9", "--platform", "linux-aarch64")
    cpu, old, new = (builds.pop(f"{name}_py312") for name in ("cpu", "cuda118", "cuda129"))
    assert not builds
    assert [meta["variant"]["pytorch"] for meta in (cpu, old, new)] == ["2.10", "2.1", "2.10"]
    headers = {
        "cuda-cudart-dev",
        "libcublas-dev",
        "libcusolver-dev",
        "libcusparse-dev",
        "libcurand-dev",
    }
    assert headers | {"pytorch * cuda*"} < set(new["requirements"]["host"])
    assert not headers & {*old["requirements"]["host"], *cpu["requirements"]["host"]}
    assert "pytorch * cpu*" in cpu["requirements"]["host"]
    assert "pytorch * cuda*" in new["requirements"]["run"]
    assert "cross-python_linux-aarch64" in new["requirements"]["build"]
    assert (new["package"]["version"], new["about"]["summary"]) == ("1.10", HOSTILE)


@pytest.mark.parametrize("cuda", ["11.2", "none,11.2,12.9,13.0"])
def test_conda_smithy_and_shellcheck_find_nothing(cli, tmp_path, cuda):
    cli("render", ROOT, "--cuda", cuda, "-o", tmp_path)
    assert (
        "is in fine form"
        in run_in("tools", "conda-smithy", "recipe-lint", tmp_path / "recipe").stdout
    )
    assert run_in("tools", "shellcheck", *tmp_path.glob("recipe/*.sh")).stdout == ""
