"""Quantizes a model's linear layers."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from dsops._core.checks import list_dtypes
from dsops._core.launch import DTYPES
from dsops._core.modules import check_model, has_hooks
from dsops._quant import frozen, load_hooks, pretrained
from dsops._quant.layer import QuantizedLinear
from dsops._quant.layer_choice import choose_layers, wide_weight
from dsops._quant.quantize import quantize
from dsops._quant.tensor import QuantizedTensor
from dsops._quant.transformers.saving import update_configs

_Quantizer = Callable[[Tensor], QuantizedTensor]


def _is_finite(weight: Tensor) -> bool:
    low, high = weight.aminmax()  # unlike weight.isfinite(), this allocates nothing large
    return bool(low.isfinite() and high.isfinite())


def _check_layer(name: str, layer: Any, quantizer: _Quantizer) -> None:
    if type(layer.weight) is not Parameter or has_hooks(vars(layer)):
        raise ValueError(
            f"model has hooks on {name!r}, or has sharded or wrapped its weight. Quantize it "
            "before that, or name the layer in `skip`."
        )
    dtype = layer.weight.dtype
    if dtype not in DTYPES:
        raise TypeError(f"model has {dtype} in {name!r}; expected {list_dtypes(DTYPES)}")
    if not layer.weight.is_meta and not _is_finite(layer.weight):
        raise ValueError(f"model has a NaN or an infinity in {name!r}")
    weight: Any = wide_weight(layer)
    quantizer(weight[:0])  # checks the options against this width


def _replace_layers(model: Module, names: list[str], quantizer: _Quantizer, progress: bool) -> None:
    # A layer may be the child of several modules. Its id does not keep its wide weight alive.
    parents: dict[int, list[tuple[Module, str]]] = defaultdict(list)
    for parent in model.modules():
        for child_name, child in parent._modules.items():
            parents[id(child)].append((parent, child_name))
    # This is tqdm's bar if that is installed, and otherwise torch's substitute.
    with torch.hub.tqdm(total=len(names), unit="layer", disable=not progress) as bar:  # type: ignore[attr-defined]
        for name in names:
            layer: Any = model.get_submodule(name)
            weight: Any = wide_weight(layer)
            replacement = QuantizedLinear.from_weight(quantizer(weight), layer.bias)
            replacement.train(layer.training)
            for parent, child_name in parents[id(layer)]:
                setattr(parent, child_name, replacement)
            bar.update(1)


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

    `skip` names modules to leave, and by default is the output layer. Heads and other layers
    outside the model's blocks are left too, unless `skip` is empty. Tied weights are always left,
    and so are weights that require a gradient when others have been frozen.
    """
    check_model(model)
    if wide_weight(model) is not None:
        raise TypeError("model is itself a layer. Use dsops.nn.QuantizedLinear.from_weight.")
    pretrained.tie_meta_weights(model)
    names, left_for_training = choose_layers(model, skip)
    if not names and not any(isinstance(module, QuantizedLinear) for module in model.modules()):
        raise ValueError(
            "model has no linear layer that is not skipped, tied or a head. Pass skip=() to "
            "quantize its heads too."
        )
    quantizer = functools.partial(
        quantize, format=format, group_size=group_size, symmetric=symmetric, search=search
    )
    for name in names:  # first, so that a refused call changes nothing
        _check_layer(name, model.get_submodule(name), quantizer)

    whole_model = pretrained.outermost_model(model)
    is_only_constructed = pretrained.is_only_constructed(whole_model)
    # After the replacement this holds only the weights that something else keeps alive.
    wide_weights: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary(
        {name: model.get_parameter(f"{name}.weight") for name in names}
    )
    _replace_layers(model, names, quantizer, progress)

    new_layers: list[Any] = [model.get_submodule(name) for name in names]
    for layer in new_layers:
        layer._has_default_mode = is_only_constructed and layer.training
    frozen.guard_layers(whole_model, new_layers)
    frozen.guard_optimizers(dict(wide_weights))
    load_hooks.install(model, left_for_training)
    load_hooks.install(whole_model)
    update_configs(whole_model)
    return model
