"""Keeps on disk what each header declares and uses. To scan that takes longer than all the rest."""

from __future__ import annotations

import contextlib
import hashlib
import marshal
import os
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple  # noqa: UP035

from ...toolchain.files import digest
from ..origins import PROJECT, TORCH
from ..system import locked
from . import classify, kinds, scanner, syntax, usage

# A region's pieces, each as (start, end, *meaning), or None if it ends within a declaration. Then
# their plain `Usage` by their start, which `Declaration.usage` fills in as it is needed.
Scan = Tuple[Optional[List[Any]], Dict[int, Any]]  # noqa: UP006, UP045

_SCANNER_MODULES = (classify, kinds, scanner, syntax, usage)  # a change to one starts a new file
_MISSES_BEFORE_LOCKING = 500
_NEW_ENTRIES_WORTH_SAVING = 50
_MAX_REGIONS = 40_000
_MARSHAL_VERSION = 4  # which every Python reads


def _scan(region: str, origin: int) -> Scan:
    pieces = scanner.scan(region, is_kept_whole=origin == PROJECT)
    if pieces is None:
        return None, {}
    return [(start, end, *meaning) for start, end, meaning in pieces], {}


def _entry_count(scan: Scan) -> int:
    return 1 + len(scan[1])


class HeaderCache:
    """A context manager, which saves what is new when it is left."""

    def __init__(self, folder: Path) -> None:
        code = [Path(str(module.__file__)).read_bytes() for module in _SCANNER_MODULES]
        self._path = folder / f"headers-{digest(code)}"
        self._stored = self._load()
        self._used: dict[bytes, Scan] = {}
        self._stored_entries_used = 0
        self._misses = 0
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> HeaderCache:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._lock:
            if error_type is None:
                self._save()

    def scan(self, region: str, origin: int) -> Scan:
        # torch's and Python's headers are scanned alike.
        key = hashlib.sha1(os.fsencode(region)).digest() + bytes([min(origin, TORCH)])
        if key not in self._stored:
            self._count_miss()
        if key not in self._used:
            if key in self._stored:
                self._used[key] = self._stored[key]
                self._stored_entries_used += _entry_count(self._stored[key])
            else:
                self._used[key] = _scan(region, origin)
        return self._used[key]

    def _count_miss(self) -> None:
        """With a cold cache, other jobs would scan the same headers now. So they take turns."""
        self._misses += 1
        if self._misses == _MISSES_BEFORE_LOCKING:
            self._lock.enter_context(locked(self._path.with_suffix(".lock")))
            self._stored = self._load()

    def _load(self) -> dict[bytes, Scan]:
        return marshal.loads(self._path.read_bytes()) if self._path.exists() else {}

    def _save(self) -> None:
        new_entries = sum(map(_entry_count, self._used.values())) - self._stored_entries_used
        if new_entries <= _NEW_ENTRIES_WORTH_SAVING:
            return
        is_full = len(self._stored) >= _MAX_REGIONS
        scans = self._used if is_full else {**self._stored, **self._used}
        draft = self._path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(marshal.dumps(scans, _MARSHAL_VERSION))
        draft.replace(self._path)
