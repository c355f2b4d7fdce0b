"""`adopt`, on recipes written by hand. tests/packaging/test_build_command.py builds them."""

import codecs
import json
import re
import shutil
import tarfile

import pytest

from feedstocks import handwritten, lint, rendered
from support import ROOT, TINY, build_tiny, edit, run, run_in, runtime_command, snapshot

FORMS = pytest.mark.parametrize("form", ["meta", "v1"])
ACTIVATE = 'source "${RECIPE_DIR}/recipe_gen_runtime/activate.sh"'


def only_inserts(old, new):
    remaining = iter(new)
    return all(byte in remaining for byte in old)


@pytest.fixture
def adopt(cli):
    def call(recipe, *flags):
        folder = recipe.parent.parent
        before = snapshot(folder)
        assert (cli("adopt", folder, "--check")[0], snapshot(folder)) == (1, before)
        code, out, error = cli("adopt", folder, *flags)
        assert code == 0, error
        after = snapshot(folder)
        assert all(only_inserts(content, after[name]) for name, content in before.items())
        assert (cli("adopt", folder, "--check")[0], cli("adopt", recipe.parent)[0]) == (0, 0)
        assert snapshot(folder) == after
        return out

    return call


@FORMS
def test_a_sound_recipe_gets_a_few_lines_and_no_fault(adopt, tmp_path, form):
    recipe = handwritten(tmp_path / "tiny", form)
    out = adopt(recipe)
    assert out.endswith("No known fault was found.\n")
    assert len(re.findall(r"(?m)^\+(?!\+)", out)) <= 8 + 4  # with the op test's requirements
    assert (
        f'fi\n\n{ACTIVATE} "${{CUDAARCHS:-}}"\n"${{PYTHON}}"'
        in recipe.with_name("build.sh").read_text()
    )
    lint(tmp_path / "tiny")
    run_in(
        "tools",
        "shellcheck",
        "-e",
        "SC2154",
        recipe.with_name("recipe_gen_runtime") / "activate.sh",
    )


@FORMS
def test_a_recipe_may_require_the_runtime_and_hold_none_of_it(
    adopt, cli, tmp_path, monkeypatch, form
):
    monkeypatch.setenv("SHELLCHECK_OPTS", "-e SC1091")  # activate.sh is in another package
    recipe = handwritten(tmp_path / "tiny", form)
    adopt(recipe, "--runtime", "required")
    names = {path.name for path in recipe.parent.iterdir()}
    assert names == {recipe.name, "build.sh", "runtime.json", "last-adopt.json"}
    (package,) = rendered(tmp_path / "tiny")
    assert any(spec.startswith("recipe-gen-runtime >") for spec in package["build"])
    lint(tmp_path / "tiny")
    code, _, error = cli("adopt", recipe, "--runtime", "carried")
    assert (code, "adopted with the runtime required" in error) == (2, True)


@FORMS
def test_a_recipe_that_an_earlier_release_adopted_becomes_what_a_new_one_is(cli, tmp_path, form):
    with tarfile.open(ROOT / "tests/recipe_gen/data/adopted_9724d9b.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    fresh = handwritten(tmp_path / "fresh", form).parent
    for folder in (tmp_path / form, fresh):
        assert cli("adopt", folder)[0] == 0
    shutil.rmtree(tmp_path / form / "recipe-gen-backup")
    assert snapshot(tmp_path / form) == snapshot(fresh)


@FORMS
def test_a_file_from_windows_stays_one(adopt, tmp_path, form):
    clean, saved = (handwritten(tmp_path / name, form) for name in ("clean", "saved"))
    saved.write_bytes(codecs.BOM_UTF8 + saved.read_bytes().replace(b"\n", b"\r\n"))
    adopt(clean)
    adopt(saved)
    assert saved.read_bytes() == codecs.BOM_UTF8 + clean.read_bytes().replace(b"\n", b"\r\n")


@pytest.mark.parametrize(
    ("form", "script"),
    [
        ("meta", "script: {{ PYTHON }} -m pip install ."),
        ("meta", "script: pip install .  # [unix]\n  script: pip install . --win  # [win]"),
        ("meta", "script:\n    - export A=1\n    - '{{ PYTHON }} -m pip install .'"),
        ("v1", "script: ${{ PYTHON }} -m pip install ."),
        (
            "v1",
            "script:\n    - if: unix\n      then: pip install .\n      else: pip install . --win",
        ),
        (
            "v1",
            "script:\n    content: |\n      cat <<E\n      make\n      E\n      pip install .",
        ),
    ],
)
def test_scripts_within_the_recipe_and_no_tests_yet(adopt, tmp_path, form, script):
    recipe = handwritten(tmp_path / "tiny", form)
    recipe.with_name("build.sh").unlink()
    edit(recipe, "\nrequirements:", f"  {script}\n\nrequirements:")
    recipe.write_text(re.sub(r"(?s)tests?:.*?\n\n", "", recipe.read_text()))
    adopt(recipe)
    assert len(rendered(tmp_path / "tiny")) == 1
    seen = (tmp_path / "tiny/rendered.json").read_text().replace('\\"', '"')
    assert re.search(rf'{re.escape(ACTIVATE)} ""[\s",\\n]*(.* -m )?pip install', seen), seen
    assert "python -B recipe_gen_runtime test-installed tiny" in seen


def test_each_branch_that_builds_is_covered_and_a_later_list_is_taken(adopt, cli, tmp_path):
    recipe = handwritten(tmp_path / "tiny", "v1")
    script = recipe.with_name("build.sh")
    script.write_text(
        "if true; then\n  cmake .\n  ninja\nelse\n  make\nfi\npip install .\nmake install\n"
    )
    adopt(recipe)
    assert re.findall(r'activate.sh" ""\n *(\w+)', script.read_text()) == ["cmake", "make", "pip"]
    script.write_text('export TORCH_CUDA_ARCH_LIST="8.0+PTX"\n' + script.read_text())
    cli("adopt", recipe)
    assert script.read_text().count('activate.sh" "${TORCH_CUDA_ARCH_LIST:-}"') == 3


def test_a_command_that_spans_lines_stays_whole(adopt, tmp_path):
    recipe = handwritten(tmp_path / "tiny", "v1")
    recipe.with_name("build.sh").write_text(chain := "[[ -d x ]] &&\n  cmake x\n")
    adopt(recipe)
    assert recipe.with_name("build.sh").read_text() == f'{ACTIVATE} ""\n{chain}'


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            'CUDAARCHS="80-real;90"',
            'TORCH_CUDA_ARCH_LIST="8.0;8.6"\nTORCH_CUDA_ARCH_LIST+=";9.0+PTX"',
        ),
        ('"80-real;90"', "all-major"),
    ],
)
def test_sound_lists_raise_no_alarm(adopt, tmp_path, old, new):
    recipe = handwritten(tmp_path / "tiny", "v1")
    edit(recipe.with_name("build.sh"), old, new)
    assert adopt(recipe).endswith("No known fault was found.\n")


@pytest.fixture
def installed(adopt, tmp_path):
    """Activates as a build would, and runs the op test on what the test has put into `prefix`."""
    recipe, prefix = handwritten(tmp_path / "tiny", "v1"), tmp_path / "prefix"
    (prefix / "conda-meta").mkdir(parents=True)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.prefix = {str(prefix)!r}")
    adopt(recipe)

    def call(archs, *flags, constrains=()):
        given = {"PREFIX": str(prefix), "RECIPE_DIR": str(recipe.parent), "TMPDIR": str(tmp_path)}
        given |= {"cuda_compiler_version": "13.0", "target_platform": "linux-64"}
        run("bash", "-euc", f'{ACTIVATE} "{archs}"', env=given)
        files = [str(path.relative_to(prefix)) for path in prefix.rglob("*")]
        record = json.dumps({"files": files, "constrains": constrains})
        (prefix / "conda-meta/tiny-1-0.json").write_text(record)
        command = (*runtime_command(recipe.parent, "test-installed"), "tiny", *flags)
        return run(*command, cwd=recipe.parent, env={"PYTHONPATH": str(tmp_path)}, check=False)

    return prefix, call


def test_the_op_test_wants_the_list_in_all_and_in_each_from_its_floor(installed):
    prefix, op_test = installed
    build_tiny(prefix, TINY / "kernel.cu", "-gencode=arch=compute_80,code=sm_80")
    assert "no binary holds sm_90" in op_test("8.0;9.0").stdout
    (prefix / "main.cu").write_text("__global__ void k() {}\nint main() {}\n")
    run("nvcc", "-arch=sm_90", "main.cu", "-o", "program", cwd=prefix)
    assert "FAILED tiny_kernels.so lacks sm_90" in op_test("8.0;9.0").stdout
    assert "none was examined" in op_test("8.0;9.0", "--skip", "tiny_*").stdout
    run("nvcc", "-arch=sm_90", "-shared", "-Xcompiler=-fPIC", "main.cu", "-o", "new.so", cwd=prefix)
    assert op_test("8.0;9.0", "--skip", "tiny_*").returncode == 0


def test_the_op_test_passes_a_package_that_only_uses_an_optional_cuda_library(installed, tmp_path):
    prefix, op_test = installed
    build_tiny(prefix, "--cudart=none")
    assert "none of the 1 binaries holds GPU code" in op_test("all").stdout
    run("patchelf", "--add-needed", "libnvrtc.so.99", prefix / "tiny_kernels.so")
    assert "does not load: libnvrtc.so.99" in op_test("all").stdout
    assert op_test("all", constrains=["cuda-nvrtc >=99"]).returncode == 0


@pytest.mark.parametrize(
    ("form", "file", "old", "new", "kind"),
    [
        (
            "meta",
            "meta.yaml",
            "imports:\n    - tiny_kernels",
            "imports: [tiny_kernels]",
            "flow-list",
        ),
        ("v1", "recipe.yaml", '"1.10"', "1.10", "number-for-version"),
        ("meta", "meta.yaml", "{{ compiler('cuda') }}", "cuda-nvcc", "no-cuda-jobs"),
        ("v1", "conda_build_config.yaml", "", "cxx_compiler_version:\n  - 13\n", "zipped-keys"),
        ("meta", "meta.yaml", "path: ..", "url: https://tiny.example/v1.10.tgz", "fixed-source"),
        ("v1", "recipe.yaml", "skip: win", "script:\n    env:\n      A: b", "empty-package"),
        ("meta", "meta.yaml", " + 200", "", "cpu-build-wins"),
        ("v1", "recipe.yaml", "__cuda", "six", "no-driver-check"),
        ("meta", "meta.yaml", "- pip", "- pytorch", "any-torch"),
        (
            "v1",
            "recipe.yaml",
            "  run:",
            "    - pytorch * cuda*\n  ignore_run_exports:\n    by_name:\n      - pytorch\n  run:",
            "unpinned-torch",
        ),
        ("v1", "build.sh", ":-None} != None", "} == 13.0", "one-minor"),
        (
            "meta",
            "meta.yaml",
            "- pip",
            '- pip  # [(cuda_compiler_version or "").startswith("12")]',
            "one-major",
        ),
        ("v1", "build.sh", 'export CUDAARCHS="80-real;90"', "", "no-arch-list"),
        ("v1", "build.sh", 'CUDAARCHS="80-real;90"', 'TORCH_CUDA_ARCH_LIST="8.0;9.0"', "no-ptx"),
        ("v1", "build.sh", "80-real", "70-real", "arch-too-old"),
        ("v1", "build.sh", "fi\n", "  [[ $new ]] || CUDAARCHS='60;80'\nfi\n", "newest-cuda-wins"),
        ("v1", "build.sh", "set -ex", "export NVCC_APPEND_FLAGS=-O3", "flags-replaced"),
        ("v1", "build.sh", "set -ex", "export CFLAGS=-march=native", "native"),
    ],
)
def test_each_kind_of_fault(adopt, tmp_path, form, file, old, new, kind):
    recipe = handwritten(tmp_path / "tiny", form)
    recipe.with_name(file).touch()
    edit(recipe.with_name(file), old, new)
    assert re.findall(r"(?m)^\S+:\d+ \[(.*)\]$", adopt(recipe)) == [kind]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("recipe.yaml", "package:", "package: [", "cannot be read as YAML"),
        ("recipe.yaml", "# A recipe", "# Generated by recipe-gen", "Use `render`"),
        ("recipe.yaml", "tests:", "tests: []\nold:", "not a list with one item to a line"),
        ("build.sh", "-m pip install", "build.py", "no place for the forced toolchain"),
    ],
)
def test_what_it_refuses(cli, tmp_path, file, old, new, message):
    edit(handwritten(tmp_path / "tiny", "v1").with_name(file), old, new)
    before = snapshot(tmp_path)
    code, _, error = cli("adopt", tmp_path / "tiny")
    assert (code, message in error, snapshot(tmp_path)) == (2, True, before), error
