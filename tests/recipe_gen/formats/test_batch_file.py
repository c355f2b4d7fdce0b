"""A rendered batch file, run by wine's cmd. test_windows_wine.py has the cases that need Python."""

import json

import windows
from support import edit

pytestmark = windows.needs_wine

HOSTILE = 'a" & echo x > hit & "%PATH% !PATH! %1 ^| (b) <c> \\'
BUILD = """
[build]
before = [
  { if = "win and (cpu or cuda >= 12.9)", then = "set TAKEN=1" },
  { if = "win and not (cuda == 12 and python >= 3.10)", then = "set SKIPPED=1" },
]
install = [{ if = "win", then = "set >variables.txt" }]
after = [{ if = "win", then = ["cmd /c exit 7", "echo x >hit"] }]
"""


def test_cmd_picks_the_variant_keeps_text_as_text_and_stops_at_an_error(cli, project, tmp_path):
    edit(project, "[matrix]", f'{BUILD}\n[matrix]\nplatform = "win-64"\narchs = "8.0 9.0"')
    edit(project, 'TINY_CUDA = "1"', f"NOTE = {json.dumps(HOSTILE)}")
    assert cli("render", project, "--format", "v1")[0] == 0
    folder = project.parent

    with windows.Wine(tmp_path) as wine:
        result = wine.build(folder, "12.9", script="build.bat", check=False)

    assert result.returncode == 7, result.stdout
    assert not (folder / "hit").exists()
    lines = (folder / "variables.txt").read_text().splitlines()
    variables = dict(line.split("=", 1) for line in lines if "=" in line)
    assert variables["NOTE"] == HOSTILE
    assert variables["TORCH_CUDA_ARCH_LIST"] == "8.0;9.0+PTX"
    assert "TAKEN" in variables
    assert "SKIPPED" not in variables
