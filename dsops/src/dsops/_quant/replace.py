"""Puts quantized weights into a model in place of wide ones."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from dsops._quant.layer import QuantizedLinear
from dsops._quant.layer_choice import Target
from dsops._quant.module import QuantizedModule, hold_quantized
from dsops._quant.tensor import QuantizedTensor


def wide_weights(model: Module, target: Target) -> dict[str, Tensor]:
    """The target's weights as they are quantized, with the dimension that is summed over last."""
    module = model.get_submodule(target.module_name)
    weights = {}
    for name, is_transposed in target.is_transposed.items():
        weight = getattr(module, name).detach()
        if isinstance(module, QuantizedModule):
            weight = weight.clone()
        weights[name] = weight.mT if is_transposed else weight
    return weights


class Replacer:
    def __init__(self, model: Module) -> None:
        self.model = model
        # A layer may be the child of several modules. Its id does not keep its wide weight alive.
        self.parents: dict[int, list[tuple[Module, str]]] = defaultdict(list)
        for parent in model.modules():
            for child_name, child in parent._modules.items():
                self.parents[id(child)].append((parent, child_name))

    def replace(self, target: Target, weights: Mapping[str, QuantizedTensor]) -> QuantizedModule:
        """Returns the module that now holds them. It may be called again with better weights."""
        module: Any = self.model.get_submodule(target.module_name)
        if target.base is QuantizedLinear and not isinstance(module, QuantizedLinear):
            layer = QuantizedLinear.from_weight(weights["weight"], module.bias)
            layer.train(module.training)
            for parent, child_name in self.parents.pop(id(module)):
                setattr(parent, child_name, layer)
            return layer
        if not isinstance(module, QuantizedModule):
            hold_quantized(module, target.base, tuple(weights))
        for name, q in weights.items():
            is_transposed = target.is_transposed[name] and target.base is not QuantizedLinear
            module.set_weight(name, q, is_transposed)
        module._was_rewritten = False
        return module  # type: ignore[no-any-return]
