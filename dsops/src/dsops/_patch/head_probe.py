"""Finds out what a language model does with its logits, without running its layers.

Results never depend on the answer. It decides whether deferring the logits saves anything, and what
the report says.
"""

import contextlib
import enum
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from dsops._patch import causal_loss, probe
from dsops._patch.deferred import formula_of
from dsops._patch.logits import can_fuse, deferred_linear

_TOKENS, _WIDTH = 3, 2


class LogitsUse(enum.Enum):
    LOSS_ONLY = "nothing but the loss needs the logits"
    READ = "the model reads the logits, or the probe could not show that it does not"
    UNKNOWN_ARGUMENTS = "dsops's loss does not understand the model's call"


class _BackboneOutput:
    """Has the hidden states, by position and by name, and None for everything else."""

    def __init__(self) -> None:
        self.last_hidden_state = probe.sample(1, _TOKENS, _WIDTH)

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _skipped_forward(*args: Any, **kwargs: Any) -> Any:
    """A layer passes its hidden states on, and anything else acts as the backbone."""
    if len(args) == 1 and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return args[0]
    return _BackboneOutput()


class _OutputLayerStub:
    """Returns deferred logits, and can tell afterwards whether they were computed."""

    def __init__(self, classes: int) -> None:
        self.weight = Parameter(torch.zeros(classes, _WIDTH, dtype=probe.DTYPE, device="cpu"))
        self._products: list[Any] = []

    def forward(self, x: Tensor) -> Tensor:
        logits = deferred_linear(x, self.weight, None)
        formula: Any = formula_of(logits)
        self._products.append(formula.source)
        return logits

    def was_read(self) -> bool:
        return any(product.was_computed for product in self._products)


def _skip_layers(
    module: Module, stand_in: Any, output_layer: Module, stub: _OutputLayerStub
) -> None:
    """In the stand-in, only the modules that contain the output layer keep their code."""
    if module is output_layer:
        vars(stand_in).update(weight=stub.weight, bias=None, forward=stub.forward)
        return
    if not any(submodule is output_layer for submodule in module.modules()):
        vars(stand_in)["forward"] = _skipped_forward
    for name, child in module._modules.items():
        if child is not None:
            _skip_layers(child, stand_in._modules[name], output_layer, stub)


def find_logits_use(model: Module, output_layer: Module) -> LogitsUse:
    uses: list[LogitsUse] = []

    def record_use(logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not can_fuse(logits):
            uses.append(LogitsUse.READ)
        elif causal_loss.parse_call(logits, *args, **kwargs) is None:
            uses.append(LogitsUse.UNKNOWN_ARGUMENTS)
        else:
            uses.append(LogitsUse.LOSS_ONLY)
        return torch.zeros((), dtype=probe.DTYPE, device="cpu")

    tokens = torch.zeros(1, _TOKENS, dtype=torch.int64, device="cpu")
    # The code after the loss may need outputs that the stand-in lacks, such as a router's.
    with contextlib.suppress(Exception):
        stub = _OutputLayerStub(classes=getattr(output_layer, "out_features", 1))
        stand_in = probe.stand_in(model, training=True)
        _skip_layers(model, stand_in, output_layer, stub)
        stand_in.loss_function = record_use
        type(stand_in).forward(stand_in, input_ids=tokens, labels=tokens.clone())
    if len(uses) != 1 or stub.was_read():
        return LogitsUse.READ
    return uses[0]
