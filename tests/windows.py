"""Windows without Windows: mingw's linker, wine, and conda-forge's own Python for win-64."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

from support import TINY, needs_debian, run, run_on_debian

needs_mingw = needs_debian("x86_64-w64-mingw32-gcc")
needs_wine = needs_debian("wine")
PYTHON = "3.13"


def mingw(*arguments):
    run_on_debian("x86_64-w64-mingw32-gcc", "-s", *arguments)


def library(path, source, archs="", *flags):
    """Links a DLL or .pyd from C source. With `archs`, it holds a fatbin where nvcc puts one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if archs:
        fatbin = path.with_suffix(".tmp")
        codes = [
            f"-gencode=arch=compute_{target.partition('_')[2]},code={target}"
            for target in archs.split()
        ]
        run("nvcc", "-fatbin", *codes, TINY / "kernel.cu", "-o", fatbin)
        section = rf".section .nv_fatb,\"dr\"\n.incbin \"{fatbin}\"\n.text"
        source = f'asm("{section}");\n{source}'
    path.with_suffix(".c").write_text(source)
    mingw("-shared", path.with_suffix(".c"), *flags, "-o", path)
    for ending in (".c", ".tmp"):
        path.with_suffix(ending).unlink(missing_ok=True)
    return path


def downloaded(name, folder):
    """Downloads a project's wheel for win_amd64."""
    flags = ("--no-deps", "--only-binary=:all:", "--platform=win_amd64", "--python-version=3.12")
    run(sys.executable, "-m", "pip", "download", *flags, "-d", folder / name, name)
    (wheel,) = (folder / name).glob("*.whl")
    return wheel


def unpacked(name, folder):
    with zipfile.ZipFile(downloaded(name, folder)) as wheel:
        wheel.extractall(folder / "unpacked")
    return folder / "unpacked"


def on_z(path):
    """A path as programs under wine see it."""
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    """A fresh wine prefix, which has cmd but no Python. Call it to run a command there."""

    def __init__(self, folder):
        self.folder = folder
        self.prefix = folder / "env"  # the conda environment of a build
        self.python = self.prefix / "python.exe"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        """Removes wine's own files, which take 700 MB, once its server has stopped."""
        run_on_debian(f"WINEPREFIX={self.folder / 'wine'}", "wineserver", "--wait")
        shutil.rmtree(self.folder / "wine", ignore_errors=True)

    def install_python(self):
        manager = shutil.which("micromamba") or shutil.which("mamba")
        target = ("-p", self.prefix, "--platform", "win-64", "--override-channels")
        packages = (f"python={PYTHON}", "pip", "setuptools", "zstandard")
        run(manager, "create", "-y", *target, "-c", "conda-forge", *packages)
        # wine 8 crashes in this function, which shutil can do without.
        workaround = "import _winapi; del _winapi.CopyFile2\n"
        (self.prefix / "Lib/site-packages/wine.pth").write_text(workaround)
        self("winecfg", "-v", "win10")

    def __call__(self, *command, env=None, path=(), **options):
        """The command sees `env` and nothing of the tests' environment. `path` extends its PATH."""
        folders = [*path, self.prefix, self.prefix / "Library/bin"]
        variables = {
            "HOME": os.environ.get("HOME", self.folder),
            "LANG": "C.UTF-8",
            "PATH": "/usr/bin:/bin",
            "WINEPREFIX": self.folder / "wine",
            "WINEDEBUG": "-all",
            # wine 8 crashes in the WMI query of Python's `platform`, which can do without it.
            "WINEDLLOVERRIDES": "wbemprox=d;winedbg.exe=d",
            "WINEPATH": ";".join(on_z(folder) for folder in folders),
            **(env or {}),
        }
        assignments = [f"{name}={value}" for name, value in variables.items()]
        return run("env", "-i", *assignments, "wine", *command, input="", **options)

    def build(self, project, cuda, script="bld.bat", env=None, **options):
        """Runs a recipe's script with the variables that conda-build would set."""
        variables = {
            "PREFIX": on_z(self.prefix),
            "BUILD_PREFIX": on_z(self.prefix),
            "LIBRARY_PREFIX": on_z(self.prefix / "Library"),
            "PYTHON": on_z(self.python),
            "RECIPE_DIR": on_z(project / "recipe"),
            "SRC_DIR": on_z(project),
            "PKG_VERSION": "1.10",
            "PY_VER": PYTHON,
            "CPU_COUNT": "3",
            "target_platform": "win-64",
            "cuda_compiler_version": cuda,
            **(env or {}),
        }
        command = ("cmd", "/d", "/c", on_z(project / "recipe" / script))
        return self(*command, env=variables, cwd=project, **options)

    def environment(self, project, cuda, **options):
        """Builds a project whose build runs `record.py`, and returns that one's variables."""
        (project / "record.py").write_text(
            "import json, os, sys\n"
            "json.dump({**os.environ, 'argv': sys.argv[1:]}, open('seen.json', 'w'))\n"
        )
        self.build(project, cuda, **options)
        return json.loads(Path(project, "seen.json").read_text())
