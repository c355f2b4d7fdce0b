"""Each library's way to do each op.

An entry takes a case's arguments, arranges them as the library wants them, and returns a Run. Only
its `call` is timed. `result` turns what that returned into tensors to check.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import dsops
from benchmarks import plain


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, dsops.QuantizedTensor):
        return [dsops.dequantize(value)]
    return [value] if isinstance(value, Tensor) else [t for v in value for t in _tensors(v)]


class Run(NamedTuple):
    call: Callable[[], Any]
    result: Callable[[Any], list[Tensor]] = _tensors


Entries = dict[str, Callable[..., Run | None]]  # None: the library cannot do this case


def _as_given(function: Callable[..., Any]) -> Callable[..., Run]:
    return lambda *args: Run(functools.partial(function, *args))


def _optimizer(make: Callable[..., torch.optim.Optimizer]) -> Callable[..., Run]:
    def prepare(*tensors: Tensor) -> Run:
        parameters = [tensor.clone() for tensor in tensors[::2]]
        for parameter, gradient in zip(parameters, tensors[1::2], strict=True):
            parameter.grad = gradient
        return Run(make(parameters, **plain.ADAMW).step, lambda _: parameters)

    return prepare


def _dropout(function: Callable[..., Tensor]) -> Callable[..., Run]:
    """Each library drops other elements, so only the size of the result is compared."""
    return lambda *args: Run(functools.partial(function, *args), lambda y: [y.float().norm()])


def _with_gradient(norm: Callable[..., Tensor]) -> Callable[..., Run]:
    def prepare(x: Tensor, weight: Tensor, dy: Tensor) -> Run:
        leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
        return Run(lambda: torch.autograd.grad(norm(*leaves), leaves, dy))

    return prepare


def ours() -> Entries:
    def backward(x: Tensor, weight: Tensor, dy: Tensor) -> Run:
        op = torch.ops.dsops.norm_backward
        return Run(lambda: op(x, weight, dy, None, x.dtype, 1e-5, True))

    return {
        **{op: _as_given(getattr(dsops, op)) for op in plain.OPS if hasattr(dsops, op)},
        "causal softmax": _as_given(functools.partial(dsops.softmax, causal=True)),
        "layer_norm backward": backward,
        "linear": _as_given(dsops.linear),
        "cross_entropy": _as_given(functools.partial(dsops.cross_entropy, reduction="none")),
        "bias_dropout_add": _dropout(dsops.bias_dropout_add),
        "rms_norm with gradient": _with_gradient(dsops.rms_norm),
        "AdamW": _optimizer(dsops.optim.AdamW),
    }


def dense() -> Entries:
    """dsops, on copies that were made beforehand."""

    def on_copies(entry: Callable[..., Run | None], *args: Any) -> Run | None:
        return entry(*(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args))

    return {op: functools.partial(on_copies, entry) for op, entry in ours().items()}


def _torch(wrap: Callable[..., Any]) -> Entries:
    def backward(x: Tensor, weight: Tensor, dy: Tensor) -> Run:
        _, mean, rstd = torch.native_layer_norm(x, weight.shape, weight, weight, 1e-5)
        return Run(functools.partial(wrap(plain.layer_norm_backward), x, weight, dy, mean, rstd))

    entries: Entries = {op: _as_given(wrap(function)) for op, function in plain.OPS.items()}
    entries["bias_dropout_add"] = _dropout(wrap(plain.bias_dropout_add))
    return {**entries, "layer_norm backward": backward}


def _wide_linear(x: Tensor, q: dsops.QuantizedTensor) -> Run:
    return Run(functools.partial(torch.nn.functional.linear, x, dsops.dequantize(q.to(x.dtype))))


def torch_int4() -> Entries:
    def linear(x: Tensor, q: dsops.QuantizedTensor) -> Run | None:
        if q.format != "int4" or len(x) > 256:
            return None
        unsigned = q.data ^ 0x88
        weight = torch._convert_weight_to_int4pack(unsigned << 4 | unsigned >> 4, 8)
        scales = torch.stack([q.scale.T, torch.zeros_like(q.scale.T)], -1).to(x.dtype).contiguous()
        return Run(lambda: torch._weight_int4pack_mm(x, weight, q.group_size, scales))

    return {"linear": linear}


def eager() -> Entries:
    fused = functools.partial(torch.optim.AdamW, fused=True)
    return {
        **_torch(lambda function: function),
        "rms_norm with gradient": _with_gradient(plain.OPS["rms_norm"]),
        "linear": _wide_linear,
        "AdamW": _optimizer(fused),
    }


def compiled(**options: bool) -> Entries:
    return _torch(functools.partial(torch.compile, dynamic=False, options=dict(options)))


def liger() -> Entries:
    from liger_kernel.ops import fused_add_rms_norm, layer_norm, rms_norm, rope, softmax, swiglu

    def backward(x: Tensor, weight: Tensor, dy: Tensor) -> Run:
        mean, rstd = layer_norm.layer_norm_forward(x, weight, weight, 1e-5)[2:4]
        return Run(lambda: layer_norm.layer_norm_backward(dy, x, weight, weight, mean, rstd))

    def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Run:
        q, k = (half.contiguous().transpose(1, 2) for half in x.chunk(2, 2))
        cos, sin = cos.repeat(1, 2), sin.repeat(1, 2)
        return Run(
            lambda: rope.rope_forward(q, k, cos, sin),
            lambda out: [torch.cat(out[:2], 1).transpose(1, 2)],
        )

    add_norm = fused_add_rms_norm.fused_add_rms_norm_forward
    return {
        "layer_norm": _as_given(lambda *args: layer_norm.layer_norm_forward(*args, 1e-5)[0]),
        "rms_norm": _as_given(
            lambda *a: rms_norm.rms_norm_forward(*a, 1e-6, 0.0, "llama", None)[0]
        ),
        "add_rms_norm": _as_given(lambda *args: add_norm(*args, 1e-6, 0.0, "llama")[:2]),
        "layer_norm backward": backward,
        "softmax": _as_given(lambda x: softmax._softmax_forward(x)[0]),
        "swiglu": _as_given(lambda *args: swiglu.swiglu_forward(*args)[2]),
        "rotary": rotary,
    }


def deepspeed() -> Entries:
    from deepspeed.ops.adam import FusedAdam
    from deepspeed.ops.op_builder import InferenceBuilder, QuantizerBuilder

    ops, quantizer = InferenceBuilder().load(), QuantizerBuilder().load()
    nothing = torch.empty(1)

    def quantize(x: Tensor, format: str, group: int) -> Run | None:
        if format == "fp8" or x.dtype != torch.float16:
            return None
        layout = (x.numel() // group, int(format[-1]), quantizer.Symmetric)
        return Run(
            lambda: quantizer.quantize(x, *layout),
            lambda out: [quantizer.dequantize(*out, *layout)],
        )

    def dequantize(q: dsops.QuantizedTensor) -> Run | None:
        run = quantize(dsops.dequantize(q), q.format, q.group_size)
        return run and Run(functools.partial(run.result, run.call()))

    def softmax(x: Tensor, scale: float = 1.0, causal: bool = False) -> Run:
        scores = x.clone().view(1, -1, x.shape[-2] if causal else 1, x.shape[-1])
        options = (causal, causal, False, 1, False, scale, 0, 1)
        return Run(lambda: ops.softmax_bf16(scores, nothing, nothing, *options))

    def bias_gelu(x: Tensor, bias: Tensor) -> Run:
        return Run(functools.partial(ops.bias_gelu_bf16, x.clone()[None], bias))

    def swiglu(gate: Tensor, up: Tensor) -> Run:
        both, gated_silu = torch.cat([up, gate], -1)[None], 4
        return Run(lambda: ops.gated_activation(both, both.new_empty(0), gated_silu))

    return {
        "quantize": quantize,
        "dequantize": dequantize,
        "layer_norm": _as_given(lambda x, *rest: ops.layer_norm(x[None], *rest, 1e-5)),
        "rms_norm": _as_given(lambda *args: ops.rms_norm(*args, 1e-6)),
        "add_rms_norm": _as_given(lambda *args: ops.pre_rms_norm(*args, 1e-6)),
        "softmax": softmax,
        "causal softmax": functools.partial(softmax, causal=True),
        "bias_gelu": bias_gelu,
        "swiglu": swiglu,
        "AdamW": _optimizer(FusedAdam),
    }


PEERS: dict[str, Callable[[], Entries]] = {
    "eager": eager,
    "compile": compiled,
    "autotune": lambda: compiled(max_autotune=True, online_softmax=False),
    **({"Liger": liger} if importlib.util.find_spec("liger_kernel") else {}),
    **({"DeepSpeed": deepspeed} if importlib.util.find_spec("deepspeed") else {}),
}
