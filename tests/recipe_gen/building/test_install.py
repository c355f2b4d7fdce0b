"""`install`, with a toolchain that is really fetched and a real nvcc."""

import concurrent.futures
import json
import shutil
import signal
import subprocess
import time

import pytest

from feedstocks import GIT
from recipe_gen.audit.binaries import linking
from recipe_gen.runtime.gpucode.fatbin import fatbins
from support import ROOT, TINY, edit, run, snapshot
from venvs import command_line, new_cache, new_venv, python_in, site_packages, tree, without_toolkit

PLAIN = ROOT / "tests/projects/plain"
FLT_MAX = "3.4028234663852886e+38\n"
TARGET = ("--cuda", "13.0", "--gpu", "A100")


@pytest.fixture
def cache(tmp_path):
    return new_cache(tmp_path / "cache")


@pytest.fixture
def venv(tmp_path):
    return new_venv(tmp_path / "venv")


@pytest.fixture
def plain(tmp_path):
    return shutil.copytree(PLAIN, tmp_path / "plain")


@pytest.fixture
def install(cache, venv):
    def call(*arguments, **options):
        return without_toolkit(cache, "install", "--python", venv, *TARGET, *arguments, **options)

    return call


def commit(folder):
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "one"]):
        run(*GIT, *command, cwd=folder)


def test_a_project_in_a_subfolder_of_a_repository(install, venv, tmp_path):
    project = shutil.copytree(PLAIN, tmp_path / "paper/models/ops")
    edit(project / "setup.py", 'version="1.0",', 'version="1.0", install_requires=["six"],')
    commit(tmp_path / "paper")
    url = f"git+{(tmp_path / 'paper').as_uri()}"
    said = install(url).stdout
    assert "The extension is in models/ops" in said
    assert said.endswith("Loaded: plain.ops\n")

    assert python_in(venv, "import plain, six; print(plain.largest())") == FLT_MAX
    site = site_packages(venv)
    (module,) = site.glob("plain/ops*.so")
    assert fatbins(module) == [{"sm_80", "compute_80"}]
    # So it goes on working when the cache is deleted.
    assert (site / "plain.libs/libcudart.so.13").is_file()
    for library in site.rglob("*.so*"):
        facts = linking.read(library)
        assert not [entry for entry in facts.rpath + facts.runpath if "cache/toolchains" in entry]
    origin = json.loads((site / "plain-1.0.dist-info/direct_url.json").read_text())
    assert (origin["url"], origin["subdirectory"]) == (url.removeprefix("git+"), "models/ops")

    assert "Using the wheel of an earlier build" in install(url).stdout


@pytest.mark.slow
def test_a_changed_source_gpu_or_variable_is_built_again(install, plain, venv):
    install(plain)
    edit(plain / "kernel.cu", "return FLT_MAX", "return 2")
    install(plain)
    assert python_in(venv, "import plain; print(plain.largest())") == "2.0\n"
    install(plain, "--gpu", "H100")
    (module,) = site_packages(venv).glob("plain/ops*.so")
    assert fatbins(module) == [{"sm_80", "sm_90", "compute_90"}]
    assert "earlier build" not in install(plain, env={"PLAIN_OPTION": "1"}).stdout


@pytest.mark.slow
def test_an_old_source_with_an_empty_submodule(install, plain, venv, tmp_path):
    (limits := tmp_path / "limits").mkdir()
    (limits / "limit.h").write_text("#define LIMIT FLT_MAX\n")
    commit(limits)
    edit(plain / "kernel.cu", "#include <cfloat>", '#include "limit.h"')
    run(*GIT, "init", "-q", cwd=plain)
    local_urls = {"GIT_ALLOW_PROTOCOL": "file"}
    run(*GIT, "submodule", "add", "../limits", "extern/limits", cwd=plain, env=local_urls)
    commit(plain)
    run(*GIT, "clone", "-q", plain, clone := tmp_path / "clone")
    before = snapshot(clone)

    said = install(clone, env=local_urls).stdout
    assert "\nREPAIRED: kernel.cu: included <float.h>\n" in said
    assert python_in(venv, "import plain; print(plain.largest())") == FLT_MAX
    assert snapshot(clone) == before


@pytest.mark.long
def test_a_module_that_does_not_load_is_taken_back(install, plain, venv):
    (site_packages(venv) / "plain-0.9.dist-info").mkdir()
    (site_packages(venv) / "plain-0.9.dist-info/RECORD").write_text("plain-0.9.dist-info/RECORD,,")
    before = tree(venv)
    edit(plain / "kernel.cu", 'extern "C" ', "")
    result = install(plain, check=False)
    assert (result.returncode, "undefined symbol: largest" in result.stdout) == (1, True)
    assert tree(venv) == before


@pytest.mark.slow
def test_a_failed_build_is_explained(install, plain, venv):
    before = tree(venv)
    edit(plain / "kernel.cu", "<cfloat>", "<absent.h>")
    result = install(plain, check=False)
    assert (result.returncode, "The first error, on line" in result.stdout) == (1, True)
    assert "absent.h" in result.stdout
    assert tree(venv) == before


@pytest.mark.long
def test_a_build_with_no_kernels_is_refused(install, venv):
    before = tree(venv)
    result = install(TINY, env={"TINY_CUDA": ""}, check=False)
    assert (result.returncode, "[no-device-code]" in result.stdout) == (1, True)
    assert tree(venv) == before


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_leaves_nothing(cache, venv, plain, tmp_path, stop):
    started = tmp_path / "started"
    wait = f"\n        subprocess.call(['sh', '-c', 'echo $$ >{started}; exec sleep 600'])"
    edit(plain / "setup.py", "super().build_extension(extension)", f"pass{wait}")
    before = tree(venv)
    words = command_line(cache, "install", plain, "--python", venv, *TARGET)
    # A shell starts a background job with Ctrl-C ignored, and this test may be one.
    with subprocess.Popen(["env", "--default-signal=INT", *words]) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(stop)
    assert (process.returncode, tree(venv)) == (130, before)
    state = run("ps", "-o", "stat=", "-p", started.read_text().strip(), check=False).stdout
    assert state[:1] in ("", "Z")


@pytest.mark.slow
def test_two_installs_at_once_share_an_empty_cache_which_can_then_go(plain, tmp_path):
    cache, venvs = tmp_path / "cache", [new_venv(tmp_path / name) for name in "ab"]

    def install(venv):
        return without_toolkit(cache, "install", plain, "--python", venv, *TARGET).stdout

    with concurrent.futures.ThreadPoolExecutor() as pool:
        said = "".join(pool.map(install, venvs))
    assert said.count("Fetching nvcc 13.0") == 1
    shutil.rmtree(cache)
    for venv in venvs:
        assert python_in(venv, "import plain; print(plain.largest())") == FLT_MAX


def test_several_extensions_are_listed(install, tmp_path):
    for name in ("a/ops", "b"):
        shutil.copytree(PLAIN, tmp_path / "paper" / name)
    result = install("paper", cwd=tmp_path, check=False)
    assert result.returncode == 2
    assert result.stdout.endswith("  'paper#subdirectory=a/ops'\n  'paper#subdirectory=b'\n")


@pytest.mark.parametrize(
    ("version_file", "message"),
    [
        (None, "is built against torch. Install torch"),
        ("__version__ = '2.9.0+cpu'\ncuda: Optional[str] = None", "has no CUDA"),
        ("__version__ = '2.9.0+cu128'\ncuda: Optional[str] = '12.8'", "cannot use CUDA 13.0"),
    ],
)
def test_a_torch_that_does_not_fit_is_named_before_the_build(
    install, venv, source, version_file, message
):
    if version_file:
        (site_packages(venv) / "torch").mkdir()
        (site_packages(venv) / "torch/version.py").write_text(version_file)
    result = install(
        source('setup(**about, ext_modules=[CUDAExtension("ops", both)])'), check=False
    )
    assert (result.returncode, message in result.stdout) == (2, True), result.stdout


def test_a_folder_that_hides_a_name_on_the_index(install, project):
    project.with_name("setup.py").unlink()  # as in the folder that `build NAME` leaves
    result = install("tiny", cwd=project.parent.parent, check=False)
    assert (result.returncode, "give a version too, as in 'tiny>0'" in result.stdout) == (2, True)
