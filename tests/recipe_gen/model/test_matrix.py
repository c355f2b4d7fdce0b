"""Platforms, later CUDA releases, and which build comes first."""

import json
import re
import sys

import pytest

from feedstocks import lint, rendered
from support import (
    LAYERS,
    ROOT,
    TINY,
    build_environment,
    build_tiny,
    edit,
    run,
    runtime_command,
    runtime_data,
)

FORMS = pytest.mark.parametrize("form", ["meta", "v1"])
BOTH = ("--platform", "linux-64", "--platform", "linux-aarch64")


def op_test(project, prefix, *arguments):
    """With `prefix` as both site-packages and sys.prefix."""
    (prefix / "sitecustomize.py").write_text(f"import sys; sys.prefix = {str(prefix)!r}")
    options = {"cwd": project.with_name("recipe"), "env": {"PYTHONPATH": str(prefix)}}
    return run(
        *runtime_command(project.with_name("recipe"), "test"), *arguments, check=False, **options
    ).stdout


def gencode(*codes):
    return [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes]


def test_each_platform_gets_its_own_archs_and_no_other_gets_any(cli, project):
    cli("render", project, "--cuda", "13.0")
    assert "no variant for linux-aarch64" in build_environment(
        project, "13.0", target_platform="linux-aarch64"
    )
    cli("render", project, "--cuda", "12.9,13.0", *BOTH)

    def archs(cuda, platform):
        return set(
            build_environment(project, cuda, target_platform=platform)[
                "TORCH_CUDA_ARCH_LIST"
            ].split(";")
        )

    assert archs("13.0", "linux-aarch64") - archs("13.0", "linux-64") == {"8.7", "11.0"}
    assert archs("12.9", "linux-aarch64") == archs("12.9", "linux-64")  # it cannot run on Jetson


def test_jetson_has_a_build_of_its_own_on_cuda_12(cli, project):
    edit(project, "[matrix]", '[matrix]\njetson = true\narchs = "8.0 8.7 9.0"')
    cli("render", project, *BOTH)
    on_arm = {"target_platform": "linux-aarch64"}
    assert (
        build_environment(project, "12.9", **on_arm, arm_variant_type="tegra")["CUDAARCHS"] == "87"
    )
    assert (
        build_environment(project, "12.9", **on_arm, arm_variant_type="sbsa")["CUDAARCHS"]
        == "80-real;90"
    )
    assert build_environment(project, "12.9")["CUDAARCHS"] == "80-real;90"
    targets = runtime_data(project.with_name("recipe"))["op_test"]["targets"]
    assert targets["12.9/linux-aarch64/jetson"] == "sm_87 compute_87"


@FORMS
def test_macos_gets_the_cpu_variant_with_clang(cli, project, form):
    edit(
        project,
        '"setuptools"',
        '"setuptools", { if = "osx", then = "llvm-openmp", else = "libgomp" }',
    )
    cli("render", project, "--format", form, "--platform", "linux-64,osx-arm64")
    (mac,) = rendered(project.parent, "osx-arm64")
    assert (mac["variant"], {"llvm-openmp", "libgomp"} & mac["host"]) == ("cpu", {"llvm-openmp"})
    assert any(spec.startswith("clangxx_osx-arm64 19") for spec in mac["build"])
    assert rendered(project.parent, "osx-64") == []


@pytest.mark.parametrize(
    ("cudas", "requested", "oldest_arch"),
    [
        ("13.0", "13.4", "7.5"),
        ("13.0", "13.12", "7.5"),
        ("13.2", "13.10", "7.5"),
        ("13.7", "13.7", "7.5"),  # newer than the table
        ("12.6,13.0", "12.9", "6.0"),
        ("13.2", "13.1", None),
        ("12.9", "13.0", None),
        ("13.0", "14.0", None),
    ],
)
def test_a_variant_serves_the_later_releases_of_its_major(
    cli, project, tmp_path, cudas, requested, oldest_arch
):
    edit(project, "[switches]", '[forcing]\nparts = ["parallel"]\n[switches]')
    assert cli("render", project, "--cuda", cudas)[0] == 0
    env, verdict = build_environment(project, requested), op_test(project, tmp_path, requested)
    if oldest_arch:
        assert env["TORCH_CUDA_ARCH_LIST"].startswith(oldest_arch)
        assert "FAILED tiny_kernels is not installed" in verdict
    else:
        assert f"no variant for CUDA '{requested}'" in env
        assert f"no variant for CUDA '{requested}'" in verdict


@FORMS
def test_the_build_for_the_most_gpus_comes_first_and_cuda_arch_is_an_option(cli, project, form):
    edit(project, "[matrix]", "[matrix]\ncuda-arch = true")
    cli("render", project, "--format", form, "--cuda", "none,12.9,13.0")
    lint(project.parent)
    rows = rendered(project.parent)
    builds = {
        row["variant"]: (
            row["number"],
            [spec.removesuffix(".*") for spec in row["host"] if "cuda-arch" in spec],
        )
        for row in rows
    }
    assert len(rows) == 3
    assert builds == {
        "cpu": (0, []),
        "cuda129": (300, ["cuda-arch 5.0"]),
        "cuda130": (200, ["cuda-arch 7.5"]),
    }
    cli("render", project, "--cuda", "12.9,13.0", "--arch", "8.0")
    assert {row["number"] for row in rendered(project.parent)} == {200}


def test_only_a_static_runtime_loosens_cuda_version(cli, project):
    for libraries, is_loose in [("", True), ('"cuda-cccl"', True), ('"libcublas"', False)]:
        project.write_text(re.sub(r"cuda-libraries.*\n", "", project.read_text()))
        edit(project, "[requirements]", f"[requirements]\ncuda-libraries = [{libraries}]")
        cli("render", project)
        assert (
            "pin_compatible('cuda-version'"
            in project.with_name("recipe").joinpath("meta.yaml").read_text()
        ) == is_loose


def test_following_torchs_list(cli, project, tmp_path):
    edit(project, "[matrix]", '[floors]\narch = "8.0"\n[matrix]\ntorch = "2.10"\narchs = "torch"')
    assert "only by a project that links torch" in cli("render", project)[2]
    edit(project, "[requirements]", "[requirements]\nlinks-torch = true")
    edit(
        project,
        "[switches]",
        '[forcing]\nparts = ["compilers"]\n[switches]\narch-lists = { OWN = "80,90" }',
    )
    cli("render", project)
    lint(project.parent)
    assert "CF_TORCH_CUDA_ARCH_LIST: is set by" in build_environment(project, "12.9")
    assert "is not installed" in op_test(project, tmp_path, "12.9", "--record", "tiny")

    env = build_environment(
        project, "12.9", CF_TORCH_CUDA_ARCH_LIST="5.0;8.0;9.0+PTX", PREFIX=str(tmp_path)
    )
    assert (env["TORCH_CUDA_ARCH_LIST"], env["CUDAARCHS"], env["OWN"]) == (
        "8.0;9.0+PTX",
        "80-real;90",
        "80,90",
    )
    build_tiny(tmp_path, TINY / "kernel.cu", *gencode("sm_90", "compute_90"))
    assert re.findall("FAILED.*", op_test(project, tmp_path, "12.9", "--record", "tiny")) == [
        "FAILED tiny_kernels lacks sm_80 in 1 of its 1 fatbins"
    ]


@pytest.mark.parametrize(
    ("archs", "verdict"),
    [
        (">=9.0", "ok tiny_kernels: 2 functions sm_90 compute_90"),
        ("9.0 10.0", "ok tiny_kernels: 2 functions sm_90"),
        ("8.0 9.0", "FAILED tiny_kernels lacks sm_80"),
        ("9.0a", "FAILED tiny_kernels lacks sm_90a"),
    ],
)
def test_a_module_with_archs_of_its_own(cli, project, tmp_path, archs, verdict):
    edit(project, "dtypes", f'archs = "{archs}"\ndtypes')
    edit(project, "[matrix]", '[matrix]\narchs = "7.5 8.6 9.0"')
    cli("render", project)
    library = build_tiny(tmp_path, TINY / "kernel.cu", *gencode("sm_90", "compute_90"))
    assert verdict in op_test(project, tmp_path, "12.9")
    assert cli("audit", library, "--manifest", project)[0] == verdict.startswith("FAILED")


def test_when_is_resolved_for_each_variant(cli, project, tmp_path):
    edit(project, '{ TINY_CUDA = "1" }', '{ X = "1" }\nrocm = { X = "0" }\ncpu = { X = "off" }')
    edit(project, "[[modules]]", '[[modules]]\nname = "optional"\nwhen = "X"\n[[modules]]')
    cli("render", project)
    assert "FAILED optional" in op_test(project, tmp_path, "12.9")
    assert "optional" not in op_test(project, tmp_path, "None")


def test_expansion_is_opt_in_and_stops_at_an_unset_variable(cli, project):
    switches = {"A": "$PREFIX/a $$ `id`", "B": "${B} ${NONE:-x}", "C": "$CUDAARCHS"}
    values = ", ".join(
        f"{name} = {{ expand = {json.dumps(text)} }}" for name, text in switches.items()
    )
    edit(project, 'TINY_CUDA = "1"', f'{values}, D = "$PREFIX"')
    cli("render", project, "--arch", "8.0")
    env = build_environment(project, "12.9", PREFIX="/p q", CUDAARCHS="50")
    assert [env[name] for name in "ABCD"] == ["/p q/a $ `id`", " x", "80", "$PREFIX"]
    assert "PREFIX: unbound variable" in build_environment(project, "12.9")

    command = ("exec", "--arch", "8.0", "--", "printenv", *"ABCD")
    options = {"cwd": project.parent, "env": {"PYTHONPATH": str(ROOT), "PREFIX": "/p q", "B": "b"}}
    assert (
        "\n/p q/a $ `id`\nb x\n80\n$PREFIX\n"
        in run(sys.executable, "-m", "recipe_gen", *command, **options).stdout
    )


@FORMS
def test_a_custom_variant_key_labels_and_demotes_builds(cli, project, form):
    labels = """labels = [{ if = 'blas_impl == "mkl"', then = "mkl" }]"""
    edit(project, "[matrix]", f"""[build]\n{labels}\ndemote = 'blas_impl != "mkl"'\n[matrix]""")
    cli("render", project, "--format", form, "--cuda", "none")
    (project.with_name("recipe") / "conda_build_config.yaml").write_text(
        "blas_impl:\n  - mkl\n  - openblas\n"
    )
    builds = {row["id"].partition("py")[0]: row["demoted"] for row in rendered(project.parent)}
    assert builds == {"cpu_mkl_": False, "cpu_": True}


@FORMS
def test_a_metapackage_comes_once_for_each_build_of_what_it_pins(cli, project, form):
    edit(
        project,
        "[matrix]",
        '[[outputs]]\nname = "tiny-tests"\nrequirements.run = ["tiny"]\n[matrix]',
    )
    cli("render", project, "--format", form, "--python", "3.12,3.13")
    builds = [
        row["id"].partition("h")[0]
        for row in rendered(project.parent)
        if row["name"] == "tiny-tests"
    ]
    assert sorted(builds) == ["cpu_py312", "cpu_py313", "cuda129_py312", "cuda129_py313"]


@FORMS
def test_several_outputs_pass_lint(cli, tmp_path, form):
    cli("render", LAYERS, "--format", form, "-o", tmp_path)
    lint(tmp_path)
