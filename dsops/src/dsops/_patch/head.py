"""A causal language model's loss, from the hidden states and the output layer."""

import functools
import inspect
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter, functional

from dsops import _autocast, _watchers
from dsops._loss import cross_entropy, linear_cross_entropy
from dsops._patch import logits as lazy
from dsops._patch import probe
from dsops._patch.swap import Replacement, is_servable, is_unobserved, own_class

_state = threading.local()  # has_labels: this thread is in a forward pass that ends in a loss

_KEYWORDS = ("num_items_in_batch", "ignore_index", "shift_labels")
# transformers hands its loss all of a call's other keywords. Any but these may be meant for it.
_FOR_THE_LAYERS = {
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
    *("use_cache", "is_causal", "position_ids", "cache_position", "seq_idx"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}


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


def _torchs(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)


def _ours(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    if _watchers.is_compiling() or not (found := lazy.unread(logits)):
        return cross_entropy(logits, target, **options)
    (x, weight, bias), layer = found[0].tensors, weakref.ref(found[0])
    loss = linear_cross_entropy(x, weight, target, bias, softcap=found[1], **options)

    def keep_for_late_readers(_: Tensor) -> None:
        if alive := layer():  # the caller still holds logits that are not computed
            alive.copy_parameters()

    loss.register_hook(keep_for_late_readers)
    return loss


def _model_methods(original: Any, theirs: Any) -> dict[str, Any]:
    position = list(inspect.signature(original.forward).parameters).index("labels") - 1

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if position < len(args) else kwargs.get("labels")
        if labels is None or _watchers.is_compiling():
            return original.forward(self, *args, **kwargs)
        _state.has_labels = True
        try:
            return original.forward(self, *args, **kwargs)
        finally:
            _state.has_labels = False

    def loss(logits: Any, labels: Any, vocab_size: int, *more: Any, **kwargs: Any) -> Any:
        given = {k: v for k, v in kwargs.items() if v is not None and k not in _FOR_THE_LAYERS}
        is_known = not more and all(key in _KEYWORDS for key in given)
        if is_known and is_servable(logits) and logits.shape[-1] == vocab_size:
            return _shifted_loss(_ours, logits, labels, vocab_size, **given)
        return theirs(logits, labels, vocab_size, *more, **kwargs)

    def loss_function(self: Any) -> Any:
        current = original.loss_function.fget(self)
        return loss if current is theirs else current

    return {"forward": forward, "loss_function": original.loss_function.getter(loss_function)}


def _can_defer(head: Any, x: Tensor) -> bool:
    if _watchers.is_compiling() or not (
        getattr(_state, "has_labels", False) and torch.is_grad_enabled()
    ):
        return False
    # Hooks and FSDP's views may take the weight away when the head returns.
    is_plain = type(head.weight) is Parameter and is_unobserved(head) and not _watchers.of((x,))
    if not (is_plain and is_servable(x) and x.numel() and x.shape[-1] == head.weight.shape[1]):
        return False
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # each replay has other logits
        return False
    return x.dtype is head.weight.dtype or _autocast.is_on(x)


def _head_methods(original: Any) -> dict[str, Any]:
    def forward(self: Any, input: Tensor) -> Any:
        if _can_defer(self, input):
            return lazy.deferred(*_autocast.as_for_matmul(input, self.weight, self.bias))
        return original.forward(self, input)

    return {"forward": forward}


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
    with probe.isolated():
        labels = torch.tensor([[3, 1, -100, 6, 0], [-100, 2, 2, 5, -100]], device="cpu")
        others = labels.clamp(min=0)
        for size, given, options in (
            (1.0, labels, {}),
            (30.0, labels, {"num_items_in_batch": 3}),
            (1.0, others, {"ignore_index": 2}),
            (1.0, labels, {"shift_labels": others}),
        ):
            expected = {None: functools.partial(_shifted_loss, _torchs, **options)}
            inputs = (probe.sample(2, 5, 7, size=size), given, 7)
            probe.matching(functools.partial(theirs, **options), expected, inputs)
    if own_class(head) is not Linear or "forward" in vars(head):
        return {module: Replacement("cross_entropy", _model_methods, (theirs,))}
    return {
        module: Replacement("linear_cross_entropy", _model_methods, (theirs,)),
        head: Replacement("logits that are computed when read", _head_methods),
    }
