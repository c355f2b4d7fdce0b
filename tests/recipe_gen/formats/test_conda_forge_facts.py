"""Where a recipe has to agree with conda-forge: platforms, Windows' torch and cuda-arch."""

import shutil

import pytest

from feedstocks import lint, pinning, rendered, rerender, tools_prefix
from support import edit

# conda-build takes several times as long to render.
SLOW_IN_META = pytest.mark.parametrize("form", [pytest.param("meta", marks=pytest.mark.slow), "v1"])
TORCH_ON_WINDOWS = 'links-torch = true\n[matrix]\ntorch = "2.10"\nplatform = ["linux-64", "win-64"]'


@SLOW_IN_META
def test_a_platform_that_was_not_rendered_is_skipped(cli, project, form):
    cli("render", project, "--format", form, "--cuda", "none", "--platform", "linux-64,win-64")
    assert len(rendered(project.parent, "win-64")) == 1
    for platform in ("linux-riscv64", "win-arm64"):
        assert rendered(project.parent, platform) == []


def test_on_windows_a_torch_extension_is_built_with_torchs_cuda(cli, project):
    edit(project, "[matrix]", TORCH_ON_WINDOWS + '\ngcc = { "12.9" = "13" }')
    assert cli("render", project, "--format", "v1", "--cuda", "12.9,13.0")[0] == 0

    def builds(platform):
        rows = rendered(project.parent, platform)
        return {
            row["variant"]: (row["number"], "gxx_linux-64 13.*" in row["build"]) for row in rows
        }

    assert builds("win-64") == {"cuda128": (300, False), "cuda130": (200, False)}
    assert builds("linux-64") == {"cuda129": (300, True), "cuda130": (200, False)}


@SLOW_IN_META
def test_a_feedstock_gets_those_windows_jobs(cli, upstream, tmp_path, form):
    manifest = upstream.feedstock(tmp_path / "feedstock")
    edit(manifest, "[matrix]", TORCH_ON_WINDOWS)
    edit(manifest, "[switches]", '[build]\nskip = ["python != 3.12"]\n[switches]')
    assert cli("render", manifest, "--format", form)[0] == 0
    (migrations := manifest.parent / ".ci_support/migrations").mkdir()
    shutil.copy(tools_prefix() / "share/conda-forge/migrations/cuda130.yaml", migrations)
    jobs = rerender(manifest.parent, tools_prefix() / "conda_build_config.yaml")
    assert sorted((*job["target_platform"], *job["cuda_compiler_version"]) for job in jobs) == [
        *(("linux-64", cuda) for cuda in ("12.9", "13.0", "None")),
        *(("win-64", cuda) for cuda in ("12.8", "13.0", "None")),
    ]


@SLOW_IN_META
def test_each_job_gives_the_ci_an_arch_that_its_package_installs_on(cli, upstream, tmp_path, form):
    manifest = upstream.feedstock(tmp_path / "feedstock")
    edit(manifest, "[matrix]", '[build]\nskip = ["python != 3.12"]\n[matrix]\ncuda-arch = true')
    assert cli("render", manifest, "--format", form)[0] == 0
    lint(manifest.parent)
    jobs = rerender(manifest.parent, pinning(tmp_path))
    assert sorted(job["cuda_compiler_version"] for job in jobs) == [["12.9"], ["13.0"], ["None"]]
    assert [job["cuda_arch_version"] for job in jobs] == [["7.5"]] * 3


def test_the_maintainers_variant_keys_stay(cli, project):
    cli("render", project)
    config, mine = project.with_name("recipe") / "conda_build_config.yaml", "blas_impl:\n  - mkl\n"
    config.write_text(mine)
    edit(project, "[matrix]", "[matrix]\ncuda-arch = true")
    assert cli("render", project)[0] == 0
    assert config.read_text().startswith(mine)
    assert 'cuda_arch_version:\n  - "5.0"\n' in config.read_text()
    assert cli("render", project, "--check")[0] == 0
    edit(project, "cuda-arch = true", "")
    assert cli("render", project)[0] == 0
    assert config.read_text() == mine


def test_a_torch_extension_gets_its_cxx_flags_from_the_wrappers(cli, project):
    edit(project, "[matrix]", 'links-torch = true\n[matrix]\ntorch = "2.10"')
    edit(project, "[switches]", '[switches]\ncxx-flags = ["-DWANTED"]')
    assert cli("render", project)[0] == 0
    recipe = project.with_name("recipe")
    assert '"${runtime}" force' in (recipe / "build.sh").read_text()
    assert "-DWANTED" in (recipe / "runtime.json").read_text()
