"""A causal language model's loss, from the hidden states and the output layer."""

import functools
import inspect
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter, functional

from dsops._core import autocast as _autocast
from dsops._core import modes as _watchers
from dsops._core.modules import is_unobserved, own_class
from dsops._ops import loss as _loss
from dsops._patch import calls, head_probe, probe, verify
from dsops._patch import logits as deferred_logits
from dsops._patch.guard import Guard
from dsops._patch.swap import Replacement, replacement_of

_thread = threading.local()  # ends_in_loss: this thread is in a forward pass that calls our loss


def _shifted_loss(
    loss_of: Any,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
) -> Any:
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.reshape(logits.shape[:-1]).to(logits.device)
    if num_items_in_batch is None:
        return loss_of(logits, target, ignore_index=ignore_index, reduction="mean")
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(logits.device)
    return loss_of(logits, target, ignore_index=ignore_index, reduction="sum") / num_items_in_batch


def _torchs(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Any:
    """Not through torch.nn.functional, whose cross_entropy another library may have replaced."""
    rows, code = logits.flatten(0, -2).float(), {"mean": 1, "sum": 2}[reduction]
    return torch.ops.aten.cross_entropy_loss(rows, target.flatten(), None, code, ignore_index)


def _ours(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if not _watchers.is_compiling():
        if deferred_logits.can_fuse(logits):
            total = deferred_logits.summed_loss(logits, target, ignore_index)
            return _loss.reduced(total, reduction, target, ignore_index)
        if logits.requires_grad and torch.is_grad_enabled():
            logits = logits.clone()  # backward reads them, and the caller may change them first
    return _loss.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)


def _understood_options(
    logits: Any, labels: Any, vocab_size: Any = None, *more: Any, **kwargs: Any
) -> dict[str, Any] | None:
    """The keywords for `_shifted_loss`, if that understands every argument of this call."""
    options = {key: value for key, value in kwargs.items() if key not in calls.COMMON_KEYWORDS}
    if more or not all(key in calls.LOSS_KEYWORDS for key in options):
        return None
    if not calls.is_servable(logits) or logits.dim() < 2 or logits.shape[-1] != vocab_size:
        return None
    target = labels if options.get("shift_labels") is None else options["shift_labels"]
    if not isinstance(target, Tensor) or target.dtype is not torch.int64 or target.dim() == 0:
        return None
    if target.numel() * vocab_size != logits.numel() or not logits.numel():
        return None
    return options if type(options.get("ignore_index", 0)) is int else None


def _model_methods(original: Any, holds: Guard, theirs: Any) -> dict[str, Any]:
    position = list(inspect.signature(original.forward).parameters).index("labels") - 1

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if position < len(args) else kwargs.get("labels")
        if labels is None or _watchers.is_compiling():
            return original.forward(self, *args, **kwargs)
        outer = getattr(_thread, "ends_in_loss", False)
        _thread.ends_in_loss = self.loss_function is loss
        try:
            return original.forward(self, *args, **kwargs)
        finally:
            _thread.ends_in_loss = outer

    def loss(logits: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        options = _understood_options(logits, labels, *args, **kwargs)
        if options is None or not holds(None):
            return theirs(logits, labels, *args, **kwargs)
        return _shifted_loss(_ours, logits, labels, logits.shape[-1], **options)

    def loss_function(self: Any) -> Any:
        current = original.loss_function.fget(self)
        return loss if current is theirs else current

    return {"forward": forward, "loss_function": original.loss_function.getter(loss_function)}


def _is_plain(head: Any) -> bool:
    """Hooks and FSDP's views may take the weight away when the head returns."""
    return (
        is_unobserved(head)
        and calls.linear_is_torchs()
        and type(head.weight) is Parameter
        and head.weight.dim() == 2
        and (head.bias is None or type(head.bias) is Parameter)
    )


def _can_defer(head: Any, x: Any) -> bool:
    if _watchers.is_compiling() or not getattr(_thread, "ends_in_loss", False):
        return False
    if not (torch.is_grad_enabled() and _is_plain(head) and calls.is_servable(x)):
        return False
    classes, width = head.weight.shape
    if _watchers.of((x,)) or x.shape[-1] != width:
        return False
    if x.numel() <= width * width:  # the logits are no larger than a copy of the weight
        return False
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # each replay has other logits
        return False
    if head.bias is not None and head.bias.shape != (classes,):
        return False
    for parameter in (head.weight, head.bias):
        if parameter is not None:
            is_converted = _autocast.is_on(x) and calls.is_servable(parameter)
            if parameter.device != x.device or not (parameter.dtype is x.dtype or is_converted):
                return False
    return True


def _head_methods(original: Any, _: Guard) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and _can_defer(self, args[0]):
            return deferred_logits.of_layer(args[0], self.weight, self.bias)
        return original.forward(self, *args, **kwargs)

    return {"forward": functools.wraps(original.forward)(forward)}


def output_layer(model: Any) -> Any:
    return model.get_output_embeddings()


def claims_fused_loss(module: Module) -> bool:
    replacement = replacement_of(module)
    return replacement is not None and replacement.ops == "linear_cross_entropy"


def defers_logits(layer: Any) -> bool:
    return is_deferring_layer(layer) and _is_plain(layer)


def is_deferring_layer(module: Any) -> bool:
    replacement = replacement_of(module)
    return replacement is not None and replacement.methods is _head_methods


def _probe_loss(theirs: Any) -> None:
    labels = torch.tensor([[3, 1, -100, 6, 0], [-100, 2, 2, 5, -100]], device="cpu")
    others = labels.clamp(min=0)
    ignored = {name: probe.Token() for name in calls.COMMON_KEYWORDS}
    for size, given, options, more in (
        (1.0, labels, {}, {}),
        (30.0, labels, {"num_items_in_batch": 3}, {}),
        (1.0, others, {"ignore_index": 2}, {}),
        (1.0, labels, {"shift_labels": others}, ignored),
    ):
        expected = functools.partial(_shifted_loss, _torchs, **options)
        inputs = (probe.sample(2, 5, 7, size=size), given, 7)
        probe.matching(functools.partial(theirs, **options, **more), {None: expected}, inputs)
    for dtype in probe.HALF_DTYPES:
        inputs = (probe.sample(2, 5, 7).to(dtype), labels, 7)
        probe.check_roughly(theirs, functools.partial(_shifted_loss, _torchs), inputs)


def language_model(module: Any) -> dict[Module, Replacement] | None:
    kind = type(module)
    has_loss = isinstance(getattr(kind, "loss_function", None), property)
    if not has_loss or "labels" not in inspect.signature(kind.forward).parameters:
        return None
    if (head := module.get_output_embeddings()) is None:
        return None
    if "loss_function" not in inspect.unwrap(kind.forward).__code__.co_names:
        raise probe.Unsuitable("its forward has a loss of its own, and calls no loss_function")
    theirs = module.loss_function
    state, _ = verify.function(_probe_loss, theirs)
    with probe.isolated():
        outcome = head_probe.follow_logits(module, head, _understood_options)
    if outcome is head_probe.Outcome.NOT_UNDERSTOOD:
        raise probe.Unsuitable("it gives its loss_function arguments that dsops does not know")
    is_linear = own_class(head) is Linear and "forward" not in vars(head)
    if outcome is head_probe.Outcome.FUSED and is_linear:
        return {
            module: Replacement("linear_cross_entropy", _model_methods, (theirs,), state),
            head: Replacement("logits that are computed when read", _head_methods),
        }
    return {module: Replacement("cross_entropy", _model_methods, (theirs,), state)}
