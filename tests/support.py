"""What the test folders share."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SELFTEST_PASSED = "cpu: 386 checks passed, 0 failed"
TINY = ROOT / "tests" / "projects" / "tiny"
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
LAYERS = ROOT / "tests" / "projects" / "layers"
HOSTILE = """{{ x }} {% if %} {# $(id) `id` "double" 'single' \\n é: # [win]"""


def run(*command, check=True, env=None, **options):
    """Runs a command with `env` laid over the environment. Its stdout includes stderr."""
    result = subprocess.run(
        [str(word) for word in command],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
        **options,
    )
    assert not (check and result.returncode), result.stdout[-6000:]
    return result


def run_in(environment, *command, **options):
    """Runs a command in another test environment, with nothing of this one's activation."""
    leave = [w for name in _activated() for w in ("-u", name)]
    return run("env", *leave, ROOT / "tests/environments/enter", environment, *command, **options)


def run_on_debian(*command, **options):
    """Runs a command, which may start with VARIABLE=value, with the system's own tools."""
    leave = [w for name in _activated() for w in ("-u", name)]
    return run("env", *leave, f"PATH={_SYSTEM_PATH}", *command, **options)


def needs_debian(*programs):
    missing = [name for name in programs if not shutil.which(name, path=_SYSTEM_PATH)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}; .ci/run installs them")


def _activated():
    """The variables that this environment's compilers have exported."""
    backups = [
        name.removeprefix("CONDA_BACKUP_")
        for name in os.environ
        if name.startswith("CONDA_BACKUP_")
    ]
    flags = [name for name in os.environ if name.endswith("FLAGS")]
    return {
        *backups,
        *flags,
        "CC",
        "CXX",
        "CUDAARCHS",
        "TORCH_CUDA_ARCH_LIST",
        "_CONDA_PYTHON_SYSCONFIGDATA_NAME",
    }


def recipe_gen(*args, env=None, **options):
    env = {"PYTHONPATH": str(ROOT), **(env or {})}
    return run(sys.executable, "-m", "recipe_gen", *args, env=env, **options)


def render(project, *flags):
    return recipe_gen("render", project, *flags)


def runtime_command(recipe, command, python=sys.executable):
    """The start of a command of the runtime that this recipe carries, as its scripts have it."""
    data_file = [recipe / "runtime.json"] if command in ("test", "force") else []
    return [python, "-B", recipe / "recipe_gen_runtime", command, *data_file]


def runtime_data(recipe):
    return json.loads((recipe / "runtime.json").read_text())


def build_environment(project, cuda, **env):
    """Runs build.sh, with a `python` that prints its environment and arguments in place of pip."""
    python = project.with_name("python")
    code = "import json, os, sys; print(json.dumps({**os.environ, 'argv': sys.argv[1:]}))"
    real = "import os, sys; 'pip' in sys.argv[1:3] or os.execv(python, [python, *sys.argv[1:]])"
    python.write_text(f"#!{sys.executable}\npython = {sys.executable!r}\n{real}\n{code}\n")
    python.chmod(0o755)
    recipe = project.with_name("recipe")
    given = {"PYTHON": str(python), "RECIPE_DIR": str(recipe), "CPU_COUNT": "1", "MAX_JOBS": ""}
    env = {**given, "cuda_compiler_version": cuda, "target_platform": "linux-64", **env}
    result = run("bash", recipe / "build.sh", env=env, check=False)
    return result.stdout if result.returncode else json.JSONDecoder().raw_decode(result.stdout)[0]


def build_tiny(folder, *arguments):
    """The tiny project's module, with more sources and flags for nvcc."""
    path = folder / "tiny_kernels.so"
    include = f"-I{sysconfig.get_path('include')}"
    common = ("-shared", "--no-device-link", "-Xcompiler=-fPIC", include, TINY / "module.c")
    run("nvcc", *common, *arguments, "-o", path)
    run("patchelf", "--remove-rpath", path)  # conda's compilers add their own folder
    return path


def checkout(folder):
    """A copy of the working tree, without what git ignores."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(None, names.stdout.split("\0")):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def snapshot(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
