"""Projects that call torch.utils.cpp_extension.load, with the real torch and no compiler after."""

import shutil
import sys
from pathlib import Path

import pytest

from recipe_gen.building.jit import triggers
from recipe_gen.building.jit.prebuild import IMPORT_SCRIPTS
from recipe_gen.building.wheel import logs
from support import edit, run
from venvs import new_cache, new_venv, python_in, site_packages, without_toolkit

FILES = {
    "op/__init__.py": """
import os
from torch.utils.cpp_extension import load

here = os.path.dirname(__file__)
flags = [f"-I{here}/first", f"-I{here}/second", *os.environ.get("FLAGS", "").split()]
ops = load("answer", [f"{here}/answer.cpp"], extra_cflags=flags)
""",
    "op/second/number.h": "#define NUMBER 40\n",
    "op/first/other.h": "",
    "shared.h": "#define MORE 2\n",
    "op/answer.cpp": """
#include <Python.h>
#include "number.h"
#include "../shared.h"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "answer", nullptr, -1};
PyMODINIT_FUNC PyInit_answer() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "value", NUMBER + MORE);
  return module;
}
""",
}
# Each change is made to a copy of the project, whose module must then not come from the prebuilt.
TRY_CHANGES = """
import os, pathlib, runpy, shutil, torch

def outcome(name, file=None, text=""):
    copy = pathlib.Path(shutil.copytree("project", name))
    if file:
        with (copy / file).open("a") as stream:
            stream.write(text)
    try:
        print(name, runpy.run_path(str(copy.resolve() / "op/__init__.py"))["ops"].value)
    except Exception:
        print(name, "needs a compiler")

os.environ["TORCH_EXTENSIONS_DIR"] = "extensions"
outcome("moved")
outcome("source", "op/answer.cpp", "int x;")
outcome("header", "op/second/number.h", "int x;")
outcome("header-above", "shared.h", "int x;")
outcome("hidden-header", "op/first/number.h", "#define NUMBER 1")
os.environ["FLAGS"] = "-DX"
outcome("flag")
del os.environ["FLAGS"]
torch.__version__ = "3.0"
outcome("torch")
"""


@pytest.fixture
def project(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    return tmp_path / "project"


@pytest.fixture
def venv(tmp_path):
    return new_venv(tmp_path / "venv", "--system-site-packages")


@pytest.fixture
def recipe_gen(tmp_path, venv):
    cache = new_cache(tmp_path / "cache")

    def call(command, *arguments, **options):
        flags = ("--python", venv, "--gpu", "A100")
        return without_toolkit(cache, command, *flags, *arguments, **options)

    return call


@pytest.mark.long
def test_only_the_unchanged_project_gets_the_prebuilt_module(recipe_gen, project, venv, tmp_path):
    assert "they will be prebuilt" in recipe_gen("install", project, "--cuda", "13.0").stdout
    said = python_in(venv, TRY_CHANGES, cwd=tmp_path).splitlines()
    changes = ("source", "header", "header-above", "hidden-header", "flag", "torch")
    assert {"moved 42", *(f"{change} needs a compiler" for change in changes)} <= set(said)
    assert sum("not using the prebuilt answer" in line for line in said) == len(changes)


@pytest.mark.slow
def test_a_command_that_fails_after_its_call(recipe_gen, project, venv):
    said = recipe_gen("prebuild", "--", "python", "-c", "import op; 1 / 0", cwd=project).stdout
    assert "The command then failed" in said
    assert "sitecustomize" not in Path(said.split()[-1]).read_text()  # or `explain` would blame it
    assert python_in(venv, "import op; print(op.ops.value)", cwd=project) == "42\n"

    edit(project / "shared.h", "2", "3")
    recipe_gen("prebuild", "--", "python", "-c", "import op", cwd=project)
    assert python_in(venv, "import op; print(op.ops.value)", cwd=project) == "43\n"


@pytest.mark.slow
def test_a_package_is_installed_with_its_modules(recipe_gen, project, venv):
    shutil.move(project / "shared.h", project / "op")
    edit(project / "op/answer.cpp", "../shared.h", "shared.h")
    arguments = 'name="op", version="1", packages=["op"], package_data={"op": ["*", "*/*"]}'
    (project / "setup.py").write_text(f"import setuptools\nsetuptools.setup({arguments})\n")
    recipe_gen("install", project)
    shutil.rmtree(project)
    assert python_in(venv, "import op; print(op.ops.value)", cwd="/") == "42\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "message"), [("pass", "never called"), ("import op", "answer did not build")]
)
def test_nothing_is_installed_if_nothing_was_built(recipe_gen, project, venv, code, message):
    edit(project / "shared.h", "2", "+")
    result = recipe_gen("prebuild", "--", "python", "-c", code, cwd=project, check=False)
    assert (result.returncode, message in result.stdout) == (1, True), result.stdout
    assert not list(site_packages(venv).iterdir())


def test_a_function_that_only_loads_is_called(tmp_path):
    script = tmp_path / "ops.py"
    loads = "def {}:\n    print('called', __name__)\n    False and load('a', ['a.cpp'])\n"
    functions = ("_init()", "main()", "load_for(dtype)")
    text = "if False:\n    from torch.utils.cpp_extension import load\n"
    script.write_text(text + "".join(map(loads.format, functions)))
    found = triggers.find(tmp_path, [script])
    assert found == [str(script), f"{script}::_init"]
    assert run(sys.executable, IMPORT_SCRIPTS, tmp_path, *found).stdout == "called ops\n"

    script.write_text("import absent")
    (log := tmp_path / "log").write_text(
        run(sys.executable, IMPORT_SCRIPTS, tmp_path, script, check=False).stdout
    )
    (note,) = logs.notes(log, tmp_path)
    assert note.startswith("NOT IMPORTED, so a module may be missing: ops.py: ModuleNotFoundError")
