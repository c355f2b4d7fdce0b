"""render and update, killed at each file operation, leave the old files or the new ones."""

import itertools
import json
import os
import shutil
import signal
import sys
import traceback
from pathlib import Path

import pytest

from recipe_gen.cli import main
from recipe_gen.files import transaction
from support import ROOT, edit, run, snapshot

WRITES = {"os.chmod", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink", "os.utime"}


def visible(folder):
    """The files as any reader finds them, without the staging folder and its drafts."""
    files = snapshot(folder).items()
    return {str(path): content for path, content in files if transaction.STAGING not in str(path)}


def has_leftovers(folder):
    return any(p.is_symlink() or transaction.STAGING in p.name for p in folder.rglob("*"))


def in_child(function):
    if (child := os.fork()) == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def each_kill(folder, words, signal_number):
    """Runs in a process of its own. Prints the state that a signal leaves at each operation."""
    old, states = visible(folder), []
    saved = folder.with_name("saved")
    shutil.copytree(folder, saved)

    def run_until(last):
        count = itertools.count()

        def on_event(event, arguments):
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if (is_write or event in WRITES) and next(count) == last:
                os.kill(os.getpid(), signal_number)

        sys.addaudithook(on_event)
        commit(*changes)

    # All that the command does to the folder is this one call, which is then tried over and over.
    commit, calls = transaction.commit, []
    transaction.commit = lambda *arguments: calls.append(arguments)
    assert main(words) == 0 and visible(folder) == old and not has_leftovers(folder)
    (changes,) = calls
    transaction.commit = commit

    commit(*changes)
    new = visible(folder)
    for last in itertools.count():
        shutil.rmtree(folder)
        shutil.copytree(saved, folder)
        if in_child(lambda last=last: run_until(last)) == 0:
            break
        left = visible(folder)
        state = "old" if left == old else "new" if left == new else "mixed"
        is_clean = not has_leftovers(folder)
        assert main(["render", str(folder)]) == 0
        states.append([state, is_clean, visible(folder) == new, has_leftovers(folder)])
    print("\n" + json.dumps(states))


def killed(folder, words, signal_number=signal.SIGKILL):
    """For each operation: the state, whether nothing else was left, whether the next render
    gives the new state, and whether that leaves anything."""
    env = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    said = run(sys.executable, __file__, folder, int(signal_number), *words, env=env).stdout
    return json.loads(said.splitlines()[-1])


def assert_old_and_then_new(states):
    assert [state for state, _ in itertools.groupby(row[0] for row in states)] == ["old", "new"]
    assert len(states) > 40
    assert not any(has_leftovers for *_, has_leftovers in states)


def test_render_after_the_bot_and_a_change_of_format(cli, upstream, tmp_path):
    """That rewrites the manifest, and adds, changes and removes files."""
    folder = upstream.feedstock(tmp_path / "feedstock").parent
    cli("render", folder)
    edit(folder / "recipe/meta.yaml", "set build = 0", "set build = 3")
    states = killed(folder, ["render", folder, "--format", "v1"])
    assert_old_and_then_new(states)
    assert all(is_new for state, _, is_new, _ in states if state == "new")


def test_update(cli, upstream, tmp_path):
    folder = upstream.feedstock(tmp_path / "feedstock").parent
    cli("render", folder)
    upstream.release("1.11")
    states = killed(folder, ["update", folder])
    assert_old_and_then_new(states)
    assert all(is_new == (state == "new") for state, _, is_new, _ in states)


def test_a_signal_that_can_wait_leaves_plain_files(cli, project):
    cli("render", project)
    edit(project, '"One kernel"', '"Two kernels"')
    states = killed(project.parent, ["render", project], signal.SIGTERM)
    assert states and all(row == ["new", True, True, False] for row in states)


def test_without_symbolic_links_the_files_are_still_written(cli, project, tmp_path, monkeypatch):
    other = shutil.copytree(project.parent, tmp_path / "other")
    cli("render", other)

    def refuse(*arguments):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    assert cli("render", project)[0] == 0
    assert snapshot(project.parent) == snapshot(other)


@pytest.mark.parametrize("is_link", [False, True])
def test_the_manifest_keeps_its_mode_and_its_link(cli, project, is_link):
    cli("render", project)
    real = project.rename(project.with_name("real.toml")) if is_link else project
    if is_link:
        project.symlink_to(real.name)
    real.chmod(0o600)
    edit(project.with_name("recipe") / "meta.yaml", "set build = 0", "set build = 3")
    assert cli("render", project)[0] == 0
    assert "build-number = 3" in real.read_text()
    assert (project.is_symlink(), real.stat().st_mode & 0o777) == (is_link, 0o600)


if __name__ == "__main__":
    each_kill(Path(sys.argv[1]), sys.argv[3:], int(sys.argv[2]))
