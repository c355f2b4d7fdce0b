"""Reads a checkpoint's tensors one at a time."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

_HEADER_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class Checkpoint(Mapping[str, Tensor]):
    """The tensors of all its files, on the CPU. The files are mapped, and are not read whole."""

    def __init__(self, paths: Iterable[Any]) -> None:
        self._files: dict[str, Any] = {}  # by key
        for path in map(str, paths):
            if path.endswith(".safetensors"):
                file: Any = safe_open(path, framework="pt")  # type: ignore[no-untyped-call]
            else:
                file = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            self._files.update(dict.fromkeys(file.keys(), file))

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __getitem__(self, key: str) -> Tensor:
        file = self._files[key]
        with torch.device("cpu"):  # whatever the program's default is
            tensor: Tensor = file[key] if isinstance(file, dict) else file.get_tensor(key)
        return tensor

    def on_meta(self, key: str) -> Tensor:
        """A tensor's shape and dtype, from its file's header."""
        file = self._files[key]
        if not isinstance(file, dict):
            entry = file.get_slice(key)
            if dtype := _HEADER_DTYPES.get(entry.get_dtype()):
                return torch.empty(entry.get_shape(), dtype=dtype, device="meta")
        return self[key].to("meta")
