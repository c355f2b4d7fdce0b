"""What stops a draft, and what it has to own up to."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from recipe_gen.discovery.draft import module_tables
from recipe_gen.discovery.findings import Findings
from recipe_gen.discovery.static import native, scan
from recipe_gen.errors import InputError

_SHOWN_FILES, _SHOWN = 10, 3
_NATIVE_SOURCE = re.compile(r"CUDAExtension|nvcc|\.cu['\"]")


def _some(texts: Sequence[str]) -> str:
    return "; ".join(texts[:_SHOWN]) + f"; and {len(texts) - _SHOWN} more" * bool(texts[_SHOWN:])


def _empty_submodules(root: Path, found: Findings) -> list[str]:
    """Those that the build would have used."""
    listing = scan.read(path) if (path := root / ".gitmodules").is_file() else ""
    paths = [path.strip('"/') for path in re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", listing)]
    uses = [use for e in found.every_extension() for use in (*e.include_dirs, *e.sources)]
    uses += [*found.wanted.said("missing"), found.wanted.error or ""]
    uses += [why for own in found.wanted.configured for why in own.skipped.values()]
    empty = (path for path in paths if not any((root / path).glob("*")))
    return [
        path for path in empty if any(path in use or f'"{Path(path).name}"' in use for use in uses)
    ]


def _absent_in(error: str, root: Path) -> set[str]:
    """The files of the project, or of the repository around it, that a script has missed."""
    own = re.findall(r"(?:No such file[^:]*:|can't copy) '((?!/)[^']*[./][^']*)'", error)
    beside = re.findall(rf"{re.escape(str(root.parent))}/[\w./-]+", error)
    return {
        os.path.relpath(root / name, root) for name in own + beside if not (root / name).exists()
    }


def refuse_missing_files(root: Path, found: Findings, label: str) -> None:
    wanted, extensions = found.wanted, found.extensions
    missing = {name for e in extensions if not e.file for name in native.missing_files(root, e)}
    missing |= {name for name in wanted.said("missing") if not name.startswith("..")}
    may_be_made = (
        wanted.programs or wanted.downloads or wanted.said("downloads") or wanted.said("skipped")
    )
    for path in _empty_submodules(root, found):
        headers = (h for e in extensions for h in native.reach(root, e, is_certain=True).outside)
        is_included = any(h.partition("/")[0].lower() == Path(path).name.lower() for h in headers)
        if is_included or any(name.startswith(path) for name in missing):
            raise InputError(
                f"{label} lacks the submodule {path}, which its build needs.\n"
                "Give its git URL, or run `git submodule update --init --recursive` in a checkout."
            )
    missing |= set() if wanted.calls else _absent_in(wanted.error or "", root)
    if missing and not may_be_made:
        names = sorted(missing)
        listed = "".join(f"\n  {name}" for name in names[:_SHOWN_FILES])
        more = "\n  ..." * bool(names[_SHOWN_FILES:])
        raise InputError(
            f"{label} lacks files that its build needs:{listed}{more}\n"
            "Give its git URL, or a checkout with submodules."
        )


def lack_of_cuda(root: Path, found: Findings, label: str) -> str | None:
    """Why the modules have to be guessed. A project that surely has no CUDA build is refused."""
    wanted = found.wanted
    has_sources = any(root.rglob("*.cu"))
    names_cuda = any(_NATIVE_SOURCE.search(scan.read(root / name)) for name in wanted.scripts)
    if wanted.error and (has_sources or names_cuda or wanted.calls):
        return wanted.error
    if any(e.cuda_sources for e in found.every_extension()) or module_tables.cuda_users(
        root, found
    ):
        return None
    is_unsure = names_cuda or wanted.programs or wanted.questions or wanted.calls
    if (has_sources and is_unsure) or wanted.said("skipped"):
        ran = f" It runs {_some(wanted.programs)}, which is off here." * bool(wanted.programs)
        return f"No setting was found with which it compiles a .cu file.{ran}"
    if has_sources and not found.extensions:
        raise InputError(
            f"{label} builds no native module. If it compiles its .cu files when it is used, it "
            "needs an ordinary recipe, with nvcc among its run requirements."
        )
    raise InputError(
        f"{label} compiles no .cu file and links none of CUDA's libraries: it is no CUDA "
        "extension, or lacks its sources." + f"\n{wanted.error}" * bool(wanted.error)
    )


def of(root: Path, found: Findings) -> Iterator[str]:
    wanted = found.wanted
    downloads = wanted.downloads + wanted.said("downloads")
    if downloads:
        yield f"the build downloads, and no switch was found against that: {_some(downloads)}"
    skipped = [
        f"{place} ({why})" for own in wanted.configured for place, why in own.skipped.items()
    ]
    if skipped and downloads:
        yield f"without those downloads, CMake had to pass over {len(skipped)} of its commands."
    elif skipped:
        yield f"check [[modules]] and the requirements. CMake had to pass over {_some(skipped)}"
    if found.questions:
        unknown = _some(found.questions)
        yield f"check [[modules]] and [switches]. They depend on what is unknown here: {unknown}"
    for path in _empty_submodules(root, found):
        yield f"the submodule {path} is empty. Give `init` the git URL, or add it as a source."
    made = [name for e in found.extensions if not e.file for name in native.missing_files(root, e)]
    if made and wanted.programs:
        yield f"its sources lack {_some(made)}. Check that {_some(wanted.programs)} makes them."
