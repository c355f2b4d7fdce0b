"""The conda package of recipe-gen-runtime. It only holds files, so making it needs no builder."""

import hashlib
import io
import json
import tarfile
from pathlib import Path

from recipe_gen.files import output
from recipe_gen.formats import runtime_files
from recipe_gen.model.runtime_package import INSTALLED_FOLDER, NAME, SUMMARY, VERSION


def _metadata(files: dict[str, bytes], build: str) -> dict[str, bytes]:
    index = {
        "name": NAME,
        "version": VERSION,
        "build": build,
        "build_number": 0,
        "depends": [],
        "license": "MIT",
        "noarch": "generic",
        "subdir": "noarch",
    }
    paths = [
        {
            "_path": name,
            "path_type": "hardlink",
            "sha256": hashlib.sha256(content).hexdigest(),
            "size_in_bytes": len(content),
        }
        for name, content in files.items()
    ]
    return {
        "info/index.json": json.dumps(index).encode(),
        "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}).encode(),
        "info/about.json": json.dumps({"summary": SUMMARY, "license": "MIT"}).encode(),
        "info/files": "".join(f"{name}\n" for name in files).encode(),
        "info/licenses/LICENSE": files[f"{INSTALLED_FOLDER}/LICENSE"],
    }


def _archive(files: dict[str, bytes]) -> bytes:
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:bz2") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def add_to(channel: Path) -> None:
    """Replaces the one that an earlier call put there, so that a build gets this very code."""
    sources = runtime_files.all_sources()
    files = {f"{INSTALLED_FOLDER}/{name}": text.encode() for name, text in sources.items()}
    # conda's cache goes by the file's name, so that has to change with the contents.
    build = f"local{hashlib.sha256(repr(sources).encode()).hexdigest()[:8]}_0"
    folder = channel / "noarch"
    changes: output.Changes = dict.fromkeys(folder.glob(f"{NAME}-*-local*_0.tar.bz2"))
    changes[folder / f"{NAME}-{VERSION}-{build}.tar.bz2"] = _archive(
        _metadata(files, build) | files
    )
    output.replace(changes)
