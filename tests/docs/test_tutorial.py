"""Follows the tutorial: runs its commands, and looks for the output that it shows."""

import re
import shutil

from doc_pages import code_blocks
from support import ROOT, run_in

TUTORIAL = ROOT / "docs/guides/tutorial.md"


def as_script(blocks):
    """Stops at the first command that fails, unless its comment says that it should."""
    commands = "".join(block.text for block in blocks if block.language == "sh")
    commands = re.sub(
        r"(.*?) +# exits with 1$", r"\1 && exit 3 || [ $? = 1 ]", commands, flags=re.M
    )
    return f"set -e\n{commands}"


def stable_lines(text):
    """Without what differs from run to run: elapsed times and conda's build hash."""
    text = re.sub(r"^ *\d+:\d\d  ", "", text, flags=re.M)
    text = re.sub(r"h[0-9a-f]{7}_", "hHASH_", text)
    return [line.rstrip() for line in text.splitlines()]


def test_the_tutorial_works_as_written(tmp_path):
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "examples/tutorial", clone / "examples/tutorial")
    blocks = code_blocks(TUTORIAL)

    script = as_script(blocks)
    output = run_in("tools", "bash", "-c", script, cwd=clone, env={"PYTHONPATH": str(ROOT)}).stdout

    shown = "".join(block.text for block in blocks if block.language != "sh")
    printed = {*stable_lines(output), "...", "# ..."}
    assert [line for line in stable_lines(shown) if line not in printed] == []
