"""`save_compressed_tensors`, which writes its folder whole or not at all."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from dsops._quant.transformers.registration import import_transformers

_MODEL_FILES = ("config.json", "generation_config.json", "*.safetensors*", "pytorch_model*")


def _refuse_existing(folder: Path, patterns: Iterable[str]) -> None:
    for pattern in patterns:
        for path in folder.glob(pattern):
            raise FileExistsError(f"{path} exists. Name a folder that holds no model.")


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """Gives a temporary folder, whose files go into this one if all is well."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as temporary:
            yield Path(temporary)
            # Nothing loads without the config, so it goes last.
            names = sorted(os.listdir(temporary), key=lambda name: name == "config.json")
            _refuse_existing(folder, names)
            for name in names:
                Path(temporary, name).rename(folder / name)
    finally:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


@torch.no_grad()
def save_compressed_tensors(model: Any, folder: str | os.PathLike[str]) -> None:
    """Saves a quantized transformers model so that vLLM and transformers load it without dsops.

    A weight that the format cannot hold is saved dequantized, with a warning that names it.
    """
    transformers = import_transformers("save_compressed_tensors")
    from dsops._quant.transformers.packed.export import Export

    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(
            f"model must be a model of transformers, not {type(model).__name__}. If it has an "
            "adapter, merge that first."
        )
    folder = Path(folder)
    _refuse_existing(folder, _MODEL_FILES)
    export = Export(model)
    for warning in export.warnings():
        warnings.warn(warning, stacklevel=3)
    with _staging(folder) as temporary:
        export.save(temporary)
