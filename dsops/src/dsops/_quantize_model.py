"""Quantizes a model's linear layers."""

from collections import Counter
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from dsops._launch import DTYPES
from dsops._patch import check_model, swap
from dsops._quantize import quantize
from dsops._quantized_linear import QuantizedLinear


def _weight_of(layer: Any) -> Tensor | None:
    """As [features, columns]. A subclass may compute anything, so it does not count."""
    kind = swap.own_class(layer)
    if kind is torch.nn.Linear:
        return layer.weight  # type: ignore[no-any-return]
    is_gpt2s = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    return layer.weight.T if is_gpt2s else None


def _is_within(name: str, pattern: str) -> bool:
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _chosen(model: Any, skip: Collection[str] | None) -> list[str]:
    layers = {name: m for name, m in model.named_modules() if name and _weight_of(m) is not None}
    if skip is None:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        skip = [name for name, layer in layers.items() if layer is head]
    skip = [skip] if isinstance(skip, str) else skip
    names = [name for name, _ in model.named_modules()]
    if unknown := [pattern for pattern in skip if not any(_is_within(n, pattern) for n in names)]:
        raise ValueError(f"skip has {unknown[0]!r}, which is no module of the model")
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    chosen = [
        name
        for name, layer in layers.items()
        if owners[layer.weight] <= 1 and not any(_is_within(name, p) for p in (*skip, "lora_*"))
    ]
    for name in chosen:
        layer = layers[name]
        if type(layer.weight) is not Parameter or not swap.is_unobserved(layer):
            raise ValueError(
                f"model has hooks on {name!r}, or has sharded or wrapped its weight. Quantize it "
                "before that, or name the layer in `skip`."
            )
        if layer.weight.dtype not in DTYPES:
            expected = " or ".join(map(str, DTYPES))
            raise TypeError(f"model has {layer.weight.dtype} in {name!r}; expected {expected}")
        if not (layer.weight.is_meta or all(map(torch.isfinite, layer.weight.aminmax()))):
            raise ValueError(f"model has a NaN or an infinity in {name!r}")
    return chosen


@torch.no_grad()
def quantize_model(
    model: Module,
    format: str = "int4",
    group_size: int = 128,
    symmetric: bool = True,
    *,
    search: bool = False,
    skip: Collection[str] | None = None,
    progress: bool = True,
) -> Module:
    """Replaces the model's linear layers with QuantizedLinear, in place, and returns the model.

    `skip` names modules to leave, and by default is the output layer. Tied weights are always left.
    """
    check_model(model)
    if _weight_of(model) is not None:
        raise TypeError("model is itself a layer. Use dsops.nn.QuantizedLinear.from_weight.")
    names = _chosen(model, skip)
    if not names and not any(isinstance(module, QuantizedLinear) for module in model.modules()):
        raise ValueError("model has no linear layer that is neither skipped nor tied")
    for name in names:  # so that a bad option changes nothing
        weight: Any = _weight_of(model.get_submodule(name))
        quantize(weight[:0], format, group_size, symmetric, search=search)
    places: dict[int, list[tuple[Module, str]]] = {}  # a layer may be the child of several modules
    for parent in model.modules():
        for key, child in parent._modules.items():
            places.setdefault(id(child), []).append((parent, key))
    # This is tqdm's bar if that is installed, and otherwise torch's own.
    with torch.hub.tqdm(total=len(names), unit="layer", disable=not progress) as bar:  # type: ignore[attr-defined]
        for name in names:
            layer: Any = model.get_submodule(name)
            weight = _weight_of(layer)
            q = quantize(weight, format, group_size, symmetric, search=search)
            replacement = QuantizedLinear.from_weight(q, layer.bias).train(layer.training)
            for parent, key in places[id(layer)]:
                setattr(parent, key, replacement)
            bar.update(1)
    return model
