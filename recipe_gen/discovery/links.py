"""Symbolic links that lead from the scratch copy to the user's own files."""

import os
from collections.abc import Iterator
from pathlib import Path

from recipe_gen.sources.fetch import Fetched

_MAX_LISTED = 5


def _links(root: Path) -> Iterator[Path]:
    """Leaves out virtual environments, whose links to Python are no part of a build."""
    for parent, folders, files in os.walk(root):
        if "pyvenv.cfg" in files and Path(parent) != root:
            folders.clear()
            continue
        paths = (Path(parent, name) for name in [*folders, *files])
        yield from (path for path in paths if path.is_symlink())


def cut_outside_links(fetched: Fetched, boundary: Path) -> list[str]:
    """Changes the copy so that a script can write where such a link was. Returns a TODO for them.

    A link into the original folder then leads to the same file in the copy. Any other link to a
    folder becomes an empty folder, and one to a file is removed.
    """
    original = fetched.path.resolve() if fetched.path else None
    targets = {link: Path(os.path.realpath(link)) for link in _links(fetched.root)}
    unfollowed = []
    for link, target in sorted(targets.items()):
        if target.is_relative_to(boundary):
            continue
        link.unlink()
        if original and target.is_relative_to(original):
            link.symlink_to(fetched.root / target.relative_to(original))
        elif os.path.exists(target):
            unfollowed.append(str(link.relative_to(fetched.root)))
            if target.is_dir():
                link.mkdir()
    if not unfollowed:
        return []
    names = ", ".join(unfollowed[:_MAX_LISTED])
    if len(unfollowed) > _MAX_LISTED:
        names += f" and {len(unfollowed) - _MAX_LISTED} more"
    return [
        "check [[modules]] and the requirements if the build uses these links, which lead out of "
        f"the source and were not followed: {names}"
    ]
