"""Edits to a copy of the sources: sabotaged kernels, a removed op, and the manual's new op."""

import re
import shutil
import sys

import pytest

from support import ROOT, SELFTEST_PASSED, checkout, edit, run

pytestmark = pytest.mark.slow

BUILD = """
import os, pathlib, shutil
from op_builder.build import build
for file in build(pathlib.Path("build"), os.environ):
    name = "dsops/src/dsops" / file.relative_to("build")
    name.parent.mkdir(exist_ok=True)
    shutil.copy(file, name)
"""


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    return checkout(tmp_path_factory.mktemp("tree"))


@pytest.fixture
def change(tree):
    """Edits a file until the test ends."""
    before = {}

    def call(name, old, new):
        before.setdefault(name, (tree / name).read_text())
        edit(tree / name, old, new)

    yield call
    for name, text in before.items():
        (tree / name).write_text(text)


def selftest(tree):
    env = {"DSOPS_BACKEND": "cpu", "PYTHONPATH": str(tree / "dsops/src")}
    run(sys.executable, "-c", BUILD, cwd=tree, env=env)
    return run(sys.executable, "-m", "dsops", "selftest", env=env, check=False)


def failed(result):
    return set(re.findall(r"FAILED (\w+)", result.stdout))


def test_the_copy_passes(tree):
    assert SELFTEST_PASSED in selftest(tree).stdout


SABOTAGES = {
    "zeroed tail": ("softmax", "return z[i] * gain;", "return i < 50000 ? z[i] * gain : 0.f;"),
    "small values zeroed": (
        "softmax",
        "return z[i] * gain;",
        "return z[i] * gain < 2e-5f ? 0.f : z[i] * gain;",
    ),
    "dropped scale": ("softmax", "scale = op.scale;\n", "scale = 1.f;\n"),
    "swapped pair": ("rotary", "rotate(y[2 * i], y[2 * i + 1],", "rotate(y[2 * i + 1], y[2 * i],"),
    "one wrong row": ("rotary", "part.x[row]", "part.x[row == 17 ? 16 : row]"),
}


@pytest.mark.parametrize("sabotage", SABOTAGES)
def test_the_selftest_fails_a_sabotaged_kernel_in_every_dtype(sabotage, tree, change):
    family, old, new = SABOTAGES[sabotage]
    change(f"csrc/{family}/cpu.cpp", old, new)
    result = selftest(tree)
    assert result.returncode == 1
    assert {name.partition("_")[0] for name in failed(result)} == {family}
    assert set(re.findall(r"FAILED .*, (\w\w\d\d), ", result.stdout)) == {"fp32", "fp16", "bf16"}


def test_the_recipes_test_fails_when_an_op_is_removed(tree, change, tmp_path):
    def op_test():
        selftest(tree)
        shutil.copytree(tree / "build/lib", tmp_path / "lib", dirs_exist_ok=True)
        command = (
            tmp_path / "bin/python",
            "-B",
            "recipe_gen_runtime",
            "test",
            "runtime.json",
            "None",
            "--output",
            "libdsops",
        )
        return run(*command, cwd=tree / "recipe", check=False)

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    assert "1 of 1 modules are sound" in op_test().stdout
    change("csrc/rotary/exports.h", "DSOPS_EXPORT(rotary_qk,", "DSOPS_EXPORT(other,")
    result = op_test()
    assert result.returncode
    assert re.findall(r"no function (\w+)", result.stdout) == [
        f"dsops_rotary_qk_{dtype}" for dtype in ("fp32", "fp16", "bf16")
    ]


def test_the_manuals_new_op_is_built_and_checked(tree, change):
    blocks = re.findall(
        r"```\w+\n(?://|#) (\S+)\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S
    )
    assert len(blocks) == 3
    for name, text in blocks:
        with (tree / name).open("a") as file:
            file.write(text)
    change(
        "dsops/src/dsops/__init__.py", "import bias_dropout_add,", "import relu2, bias_dropout_add,"
    )
    assert selftest(tree).returncode == 0
    change(blocks[0][0], "2.f *", "3.f *")
    assert failed(selftest(tree)) == {"relu2"}
