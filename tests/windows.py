"""Windows without Windows: mingw's linker, wine, and conda-forge's own Python for win-64."""

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

from support import TINY, needs_debian, run, run_on_debian

needs_mingw = needs_debian("x86_64-w64-mingw32-gcc")
needs_wine = needs_debian("wine", "x86_64-w64-mingw32-gcc")
PYTHON = "3.13"


def mingw(*arguments):
    run_on_debian("x86_64-w64-mingw32-gcc", "-s", *arguments)


def library(path, source, archs="", *flags):
    """A DLL or .pyd of this C source, with nvcc's code for the archs in the section for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if archs:
        fatbin = path.with_suffix(".tmp")
        codes = [f"-gencode=arch=compute_{a.partition('_')[2]},code={a}" for a in archs.split()]
        run("nvcc", "-fatbin", *codes, TINY / "kernel.cu", "-o", fatbin)
        section = rf".section .nv_fatb,\"dr\"\n.incbin \"{fatbin}\"\n.text"
        source = f'asm("{section}");\n{source}'
    path.with_suffix(".c").write_text(source)
    mingw("-shared", path.with_suffix(".c"), *flags, "-o", path)
    for ending in (".c", ".tmp"):
        path.with_suffix(ending).unlink(missing_ok=True)
    return path


def downloaded(name, folder):
    """A wheel for win_amd64."""
    only = ("--no-deps", "--only-binary=:all:", "--platform=win_amd64", "--python-version=3.12")
    run(sys.executable, "-m", "pip", "download", *only, "-d", folder / name, name)
    (wheel,) = (folder / name).glob("*.whl")
    return wheel


def unpacked(name, folder):
    with zipfile.ZipFile(downloaded(name, folder)) as wheel:
        wheel.extractall(folder / "unpacked")
    return folder / "unpacked"


def on_z(path):
    return "Z:" + str(path).replace("/", "\\")


class Wine:
    def __init__(self, folder):
        self.folder, self.prefix = folder, folder / "env"
        manager = shutil.which("micromamba") or shutil.which("mamba")
        where = ("-p", self.prefix, "--platform", "win-64", "--override-channels")
        packages = (f"python={PYTHON}", "pip", "setuptools", "zstandard")
        run(manager, "create", "-y", *where, "-c", "conda-forge", *packages)
        self.python = self.prefix / "python.exe"
        # wine 8 crashes in this function, which shutil can do without.
        without = "import _winapi; del _winapi.CopyFile2\n"
        (self.prefix / "Lib/site-packages/wine.pth").write_text(without)
        self("wineboot", "-i")
        self("winecfg", "-v", "win10")

    def __call__(self, *command, env=None, path=(), **options):
        own = {
            "WINEPREFIX": str(self.folder / "wine"),
            "WINEDEBUG": "-all",
            # wine 8 crashes in the WMI query of Python's `platform`, which can do without it.
            "WINEDLLOVERRIDES": "wbemprox=d;winedbg.exe=d",
            "WINEPATH": ";".join(map(on_z, [*path, self.prefix, self.prefix / "Library/bin"])),
        }
        clean = [f"{name}={value}" for name, value in (own | (env or {})).items()]
        home = f"HOME={os.environ.get('HOME', self.folder)}"
        words = ("env", "-i", home, "LANG=C.UTF-8", "PATH=/usr/bin:/bin", *clean, "wine", *command)
        return run(*words, input="", **options)

    def build(self, project, cuda, script="bld.bat", env=None, **options):
        """Runs a recipe's script with the variables that conda-build would set."""
        given = {
            **dict.fromkeys(("PREFIX", "BUILD_PREFIX"), on_z(self.prefix)),
            "LIBRARY_PREFIX": on_z(self.prefix / "Library"),
            "PYTHON": on_z(self.python),
            "RECIPE_DIR": on_z(project / "recipe"),
            "SRC_DIR": on_z(project),
            "PKG_VERSION": "1.10",
            "PY_VER": PYTHON,
            "CPU_COUNT": "3",
            "target_platform": "win-64",
            "cuda_compiler_version": cuda,
        }
        command = ("cmd", "/d", "/c", on_z(project / "recipe" / script))
        return self(*command, env=given | (env or {}), cwd=project, **options)

    def environment(self, project, cuda, **options):
        """What a project sees whose setup is `python record.py`."""
        (project / "record.py").write_text(
            "import json, os, sys\n"
            "json.dump({**os.environ, 'argv': sys.argv[1:]}, open('seen.json', 'w'))\n"
        )
        self.build(project, cuda, **options)
        return json.loads(Path(project, "seen.json").read_text())
