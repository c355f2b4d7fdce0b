"""Finds out what a language model does with its logits, without running its layers.

Results never depend on the answer. It decides whether deferring the logits saves anything, and what
the report says.
"""

import contextlib
import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from dsops._patch import logits as deferred_logits
from dsops._patch import probe
from dsops._patch.deferred import formula_of

_TOKENS, _WIDTH = 3, 2


class Outcome(enum.Enum):
    FUSED = "nothing reads the logits"
    READ = "the model reads the logits, or the probe could not show that it does not"
    NOT_UNDERSTOOD = "dsops's loss does not understand the model's call"


class _BackboneOutput:
    """Has the hidden states, by position and by name, and None for everything else."""

    def __init__(self) -> None:
        self.last_hidden_state = probe.sample(1, _TOKENS, _WIDTH)

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _skipped_layer(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], Tensor) and args[0].is_floating_point():
        return args[0]
    return _BackboneOutput()


def _without_layers(model: Module, head: Module, products: list[Any]) -> Any:
    """A stand-in in which only the modules on the way to the output layer keep their code."""
    classes = getattr(head, "out_features", 1)
    weight = Parameter(torch.zeros(classes, _WIDTH, dtype=probe.DTYPE, device="cpu"))
    twin = probe.stand_in(model, training=True)

    def output_layer(x: Tensor) -> Tensor:
        logits = deferred_logits.of_layer(x, weight, None)
        formula: Any = formula_of(logits)
        products.append(formula.source)
        return logits

    def skip_layers(original: Module, copy: Module) -> None:
        if original is head:
            vars(copy).update(weight=weight, bias=None, forward=output_layer)
            return
        if not any(module is head for module in original.modules()):
            vars(copy)["forward"] = _skipped_layer
        for name, child in original._modules.items():
            if child is not None:
                skip_layers(child, copy._modules[name])  # type: ignore[arg-type]

    skip_layers(model, twin)
    return twin


def follow_logits(model: Module, head: Module, understood_options: Callable[..., Any]) -> Outcome:
    outcomes: list[Outcome] = []
    products: list[Any] = []

    def loss(logits: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not deferred_logits.can_fuse(logits):
            outcomes.append(Outcome.READ)
        elif understood_options(logits, *args, **kwargs) is None:
            outcomes.append(Outcome.NOT_UNDERSTOOD)
        else:
            outcomes.append(Outcome.FUSED)
        return torch.zeros((), dtype=probe.DTYPE, device="cpu")

    tokens = torch.zeros(1, _TOKENS, dtype=torch.int64, device="cpu")
    # The code after the loss may need outputs that the stand-in lacks, such as a router's.
    with contextlib.suppress(Exception):
        twin = _without_layers(model, head, products)
        twin.loss_function = loss
        type(twin).forward(twin, input_ids=tokens, labels=tokens.clone())
    if len(outcomes) != 1 or any(product.was_computed for product in products):
        return Outcome.READ
    return outcomes[0]
