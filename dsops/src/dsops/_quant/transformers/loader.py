"""What loads the quantized weights of a model, while transformers loads the rest."""

import abc
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from dsops._quant.experts import experts_form
from dsops._quant.layer import QuantizedLinear
from dsops._quant.layer_choice import Target, wide_weight
from dsops._quant.model import finish_model
from dsops._quant.module import QuantizedModule
from dsops._quant.replace import Replacer, wide_weights
from dsops._quant.tensor import QuantizedTensor


class Loader(abc.ABC):
    """It is made for a wide model on the meta device."""

    targets: list[Target]
    keys: set[str]  # those of the checkpoint that it reads
    provided: Collection[str]  # the names of the model's tensors that the checkpoint has
    rules: list[Any]  # by which transformers converts the other keys

    @abc.abstractmethod
    def empty_weights(self, target: Target) -> dict[str, QuantizedTensor]:
        """On the meta device, so that a device_map can count their size."""

    @abc.abstractmethod
    def fill(self) -> None:
        """Gives the targets their values, once they are quantized modules and have a device."""


class StoredWeight(NamedTuple):
    """A weight that the checkpoint holds quantized."""

    empty: QuantizedTensor
    is_transposed: bool  # in a module that is no plain linear layer
    read: Callable[[torch.device], QuantizedTensor]


def _target(name: str, module: Any, is_transposed: dict[str, bool]) -> Target:
    if wide_weight(module) is not None:
        is_conv1d = not isinstance(module, torch.nn.Linear)
        return Target(name, QuantizedLinear, {"weight": is_conv1d})
    form = experts_form(module)
    if form and is_transposed == dict.fromkeys(form.names, form.is_transposed):
        return Target(name, form.base, dict.fromkeys(form.names, form.is_transposed))
    in_order = {key: is_transposed[key] for key in module._parameters if key in is_transposed}
    return Target(name, QuantizedModule, in_order)


class StoredLoader(Loader):
    """For a checkpoint that is already quantized. `weights` are by their names in the model."""

    def __init__(self, model: Any, weights: Mapping[str, StoredWeight]) -> None:
        self.model, self.weights = model, weights
        orders: dict[str, dict[str, bool]] = defaultdict(dict)
        for name, weight in weights.items():
            module_name, _, weight_name = name.rpartition(".")
            orders[module_name][weight_name] = weight.is_transposed
        self.targets = [_target(name, model.get_submodule(name), orders[name]) for name in orders]

    def check_unused(self, unused: Collection[str]) -> None:
        """A class may lack a head or a tower, but no block may be left to be filled at random."""
        if not unused:
            return
        model_name = type(self.model).__name__
        if not self.weights:
            raise ValueError(
                f"{model_name} has none of the checkpoint's quantized layers, such as "
                f"{min(unused)!r}. Load it with the class that it was saved from."
            )
        tied = self.model.all_tied_weights_keys
        for name, parameter in self.model.named_parameters():
            is_in_block = any(part.isdigit() for part in name.split("."))
            is_missing = name not in self.provided and name not in tied
            if is_in_block and is_missing and parameter.dim() >= 2:
                raise ValueError(
                    f"the checkpoint lacks {name!r}, and has quantized layers for which "
                    f"{model_name} has no place, such as {min(unused)!r}"
                )

    def empty_weights(self, target: Target) -> dict[str, QuantizedTensor]:
        tied = self.model.all_tied_weights_keys
        weights = {}
        for weight_name, wide in wide_weights(self.model, target).items():
            name = f"{target.module_name}.{weight_name}"
            q = self.weights[name].empty
            if q.shape != wide.shape:
                raise ValueError(
                    f"the checkpoint has a quantized weight of shape {list(q.shape)} for {name!r}; "
                    f"expected {list(wide.shape)}. Load it with the config that it was saved with."
                )
            if name in tied or name in tied.values():
                raise ValueError(
                    f"the checkpoint has {name!r} quantized, and the config ties it to another "
                    "weight. If the checkpoint has both, pass tie_word_embeddings=False."
                )
            weights[weight_name] = q.to(wide.dtype)
        return weights

    def fill(self) -> None:
        replacer = Replacer(self.model)
        for target in self.targets:
            module = self.model.get_submodule(target.module_name)
            weights = {}
            for name in target.is_transposed:
                empty = module.quantized_weight(name)
                stored = self.weights[f"{target.module_name}.{name}"]
                weights[name] = stored.read(empty.device).to(empty.dtype)
            replacer.replace(target, weights)
        finish_model(self.model, self.targets, has_default_group_size=False)
