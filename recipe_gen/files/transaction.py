"""Changes several files at once, so that a process killed at any point leaves all old or all new.

No system call replaces more than one name, so the change goes through one symbolic link:

1. A staging folder gets `old/` and `new/`, with a copy of each file, and a link `current -> old`.
2. Each file becomes a link to its copy under `current/`. It reads as before.
3. `current` is pointed at `new`. This one rename is the change.
4. Each link is replaced by the file that it leads to, and the staging folder is removed.

Step 4 is right whichever way `current` points. So it also undoes a change that failed before
step 3, and the next change starts with it, to tidy up after a process that was killed.
"""

import contextlib
import json
import os
import shutil
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

from recipe_gen.files import output

STAGING = ".recipe-gen-transaction"


@contextlib.contextmanager
def _undisturbed(home: Path) -> Iterator[None]:
    """Waits for any other recipe-gen in this folder, and puts off Ctrl-C until the end."""
    import fcntl  # which Windows lacks

    descriptor = os.open(home, os.O_RDONLY)
    with contextlib.suppress(OSError):  # NFS cannot lock a folder
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        yield
    finally:
        os.close(descriptor)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _draft_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}{STAGING}")


def _link_text(staging: Path, number: int, path: Path) -> str:
    return os.path.relpath(staging / "current" / str(number), path.parent)


def _set_link(path: Path, text: str) -> None:
    draft = _draft_beside(path)
    draft.symlink_to(text)
    os.replace(draft, path)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def _stage(staging: Path, changes: Mapping[Path, bytes | None]) -> None:
    """Step 1. A file that does not exist on one side has no copy there."""
    for side in ("old", "new"):
        (staging / side).mkdir(parents=True)
    for number, (path, content) in enumerate(changes.items()):
        old, new = (staging / side / str(number) for side in ("old", "new"))
        if content is not None:
            output.write_draft(new, content, path)
        if path.exists():
            shutil.copy2(path, old)
            for copy in filter(Path.exists, (old, new)):
                _flush(copy)  # or a power cut could leave a link to an empty file
    names = [os.path.relpath(path, staging) for path in changes]
    output.replace({staging / "files.json": json.dumps(names).encode()})


def _settle(staging: Path) -> None:
    """Step 4."""
    listing = staging / "files.json"
    names = json.loads(listing.read_bytes()) if listing.exists() else []
    for number, name in enumerate(names):
        path = Path(os.path.normpath(staging / name))
        draft = _draft_beside(path)
        if os.path.lexists(draft):
            draft.unlink()
        if not (path.is_symlink() and os.readlink(path) == _link_text(staging, number, path)):
            continue
        if path.exists():
            shutil.copy2(path, draft)
            os.replace(draft, path)
        else:
            path.unlink()
            with contextlib.suppress(OSError):
                os.removedirs(path.parent)  # those that are empty now
    if staging.exists():
        shutil.rmtree(staging)


def _try_first_link(staging: Path) -> bool:
    """False on a file system that has no symbolic links."""
    try:
        (staging / "current").symlink_to("old")
    except OSError:
        return False
    return True


def tidy(home: Path) -> None:
    """Turns the links that a killed process left back into files. Their content stays the same."""
    if (home / STAGING).exists():
        with _undisturbed(home):
            _settle(home.resolve() / STAGING)


def commit(home: Path, changes: Mapping[Path, bytes | None]) -> None:
    """Writes each file, or removes it where its content is None. `home` holds the staging folder.

    Without symbolic links, the files are written in full and then renamed one after another.
    """
    if os.name != "posix":
        output.replace(changes)
        return
    staging = home.resolve() / STAGING
    if not home.exists():
        home.mkdir(parents=True)
    with _undisturbed(home):
        _settle(staging)
        # A file that the user has made a link is written through it, and removed as the link.
        files = {
            path.parent.resolve() / path.name if content is None else path.resolve(): content
            for path, content in changes.items()
        }
        try:
            _stage(staging, files)
            if not _try_first_link(staging):
                output.replace(files)
                return
            for number, path in enumerate(files):
                path.parent.mkdir(parents=True, exist_ok=True)
                _set_link(path, _link_text(staging, number, path))
            _set_link(staging / "current", "new")
        finally:
            _settle(staging)
