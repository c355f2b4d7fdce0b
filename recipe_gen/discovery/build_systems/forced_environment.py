"""The environment variables that put the forced toolchain in force for a configure."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from recipe_gen.discovery.results import Env
from recipe_gen.discovery.sandbox import paths
from recipe_gen.errors import InputError
from recipe_gen.formats import runtime_files
from recipe_gen.model import archs, environment, manifest, targets, toolkits
from recipe_gen.model.variant import Variant

ARCH = "86"  # one arch is quick to configure for, and no project's own list is just this one
_PLATFORM = "linux-64"
_PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"


def _variant(nvcc: str) -> Variant:
    output = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False).stdout
    release = re.search(r"release (\d+\.\d+)", output)
    if not release:
        raise InputError(f"{nvcc} --version names no CUDA release. Point CUDA_HOME at a toolkit.")
    toolkit = toolkits.toolkit(release[1])
    arch_list = targets.choose(targets.Limits(toolkit, _PLATFORM), archs.parse(ARCH))
    return Variant(_PLATFORM, toolkit.pinning, toolkit, arch_list)


def capture(nvcc: str, scratch: Path) -> Env:
    """Runs the runtime's `force` command, as a recipe does, on a program that prints them."""
    variant = _variant(nvcc)
    switches = manifest.Switches.model_validate({})
    settings = environment.forcing(manifest.FORCING_PARTS, switches, variant, keep_floor=True)
    data_file = scratch / "runtime.json"
    data_file.write_text(json.dumps({"forcing": {variant.key: settings}}), encoding="utf-8")

    force = [sys.executable, "-B", str(runtime_files.SOURCE), "force", str(data_file), variant.key]
    env = paths.toolchain_variables() | environment.arch_lists(switches, variant)
    env["TMPDIR"] = tempfile.gettempdir()
    process = subprocess.run(
        [*force, sys.executable, "-Sc", _PRINT_ENVIRONMENT],
        env=env,
        cwd=scratch,
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        raise InputError(process.stderr.strip().rpartition("\n")[2])
    forced: Env = json.loads(process.stdout)
    forced.pop("PYTHONPATH", None)  # its hooks are for the real torch
    return forced
