"""Finds out what a module computes, by running a stand-in for it on small inputs on the CPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as module_source
from torch.utils._python_dispatch import TorchDispatchMode

from dsops._patch.state import computes_as

Key = TypeVar("Key")
DTYPE = torch.float32  # whatever the default is
HALF_DTYPES = (torch.float16, torch.bfloat16)

# Samples cannot rule out a clamp, a branch on values or a rare random change. So besides views and
# casts, only these ops may take part: what they make of some inputs shows what they make of all.
_SMOOTH = {
    *("add", "sub", "rsub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "reciprocal"),
    *("mean", "sum", "var", "var_mean", "linalg_vector_norm", "mm", "addmm"),
    *("exp", "erf", "tanh", "sigmoid", "silu", "gelu", "native_layer_norm", "_fused_rms_norm"),
    *("_log_softmax", "nll_loss_forward"),
    *("cat", "stack", "clone", "_to_copy", "_unsafe_view", "constant_pad_nd"),
}


class Unsuitable(Exception):
    """Says why a module is left alone."""


class Token:
    """Stands for an argument that the probed code must only pass on."""

    def __bool__(self) -> bool:
        raise Unsuitable("it depends on its other arguments")

    def __eq__(self, other: object) -> bool:
        raise Unsuitable("it depends on its other arguments")

    def __hash__(self) -> int:
        raise Unsuitable("it depends on its other arguments")


class Stub(Module):
    """Stands for a child that the probed code must only call, so it shows no weight."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[str] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        alias = op._schema.returns[0].alias_info if op._schema.returns else None
        if alias is None or alias.is_write:
            self.ops.append(op.overloadpacket.__name__.removesuffix("_"))
        return result


@contextlib.contextmanager
def _without_global_hooks() -> Iterator[None]:
    names = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    tables = [getattr(module_source, f"_global_{name}", {}) for name in names]
    saved = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, saved, strict=True):
            table.update(hooks)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """From the caller's modes, hooks and random numbers."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        _without_global_hooks(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def sample(*shape: int, size: float = 1.0) -> Tensor:
    """Not centred, which tells a layer norm from an RMS norm."""
    return ((torch.randn(shape, dtype=DTYPE, device="cpu") + 0.5) * size).requires_grad_()


def stand_in(module: Module, training: bool) -> Any:
    """A copy that shares the module's tensors, and has no hooks and no replaced forward."""
    twin: Any = object.__new__(computes_as(module))
    vars(twin).update(vars(module))
    vars(twin).update(vars(Module()), training=training)
    for name in ("forward", "_compiled_call_impl"):
        vars(twin).pop(name, None)
    twin._parameters.update(module._parameters)
    twin._buffers.update(module._buffers)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else stand_in(child, training)
    return twin


def calls(module: Module, **members: Mapping[str, Any]) -> Iterator[Callable[..., Any]]:
    """Its forward in training and in evaluation, with other `_parameters` or `_modules`."""
    for training in (True, False):
        twin = stand_in(module, training)
        for group, entries in members.items():
            vars(twin)[group].update(entries)
        yield type(twin).forward.__get__(twin)


def _results(output: Any, leaves: Sequence[Tensor]) -> list[Tensor]:
    outputs = list(output) if isinstance(output, tuple) else [output]
    weights = [torch.arange(y.numel(), device="cpu").view(y.shape).add(1.0).cos() for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, weights)]


def _are_close(got: Any, exact: Tensor, tolerance: float = 2e-5) -> bool:
    if not isinstance(got, Tensor) or got.shape != exact.shape or got.dtype != exact.dtype:
        return False
    return bool((got.float() - exact.float()).abs().max() <= tolerance * exact.float().abs().max())


def _cannot_run(error: Exception) -> Unsuitable:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    return Unsuitable(f"it does not run on the probe ({cause})")


def _check_ops(recorder: _Recorder) -> None:
    if others := set(recorder.ops) - _SMOOTH:
        raise Unsuitable(f"it uses {', '.join(sorted(others))}, which dsops's op does not")


def check_roughly(
    function: Callable[..., Any], expected: Callable[..., Any], inputs: Sequence[Any]
) -> None:
    """In half precision and with no gradient, where some models clamp or give another dtype."""
    with torch.no_grad():
        try:
            with _Recorder() as recorder:
                got = function(*inputs)
            exact = expected(*inputs)
        except Exception as error:
            if "not implemented for" in str(error):  # old torch lacks many CPU kernels for fp16
                return
            raise _cannot_run(error) from error
    _check_ops(recorder)
    pairs = zip(got, exact, strict=True) if isinstance(exact, tuple) else [(got, exact)]
    if not all(_are_close(a, b, tolerance=0.1) for a, b in pairs):
        raise Unsuitable("in half precision or without gradients, it differs from dsops's op")


def matching(
    function: Callable[..., Any],
    candidates: Mapping[Key, Callable[..., Any]],
    inputs: Sequence[Any],
    parameters: Sequence[Tensor] = (),
) -> tuple[dict[Key, Callable[..., Any]], int]:
    """The candidates with the function's values and gradients, and how many ops it takes."""
    leaves = [t for t in (*inputs, *parameters) if isinstance(t, Tensor) and t.requires_grad]
    versions = [leaf._version for leaf in leaves]
    try:
        with _Recorder() as recorder:
            output = function(*inputs)
        got = _results(output, leaves)
    except Exception as error:
        raise _cannot_run(error) from error
    _check_ops(recorder)
    if versions != [leaf._version for leaf in leaves]:
        raise Unsuitable("it changes its input in place")

    def agrees(candidate: Callable[..., Any]) -> bool:
        exact = _results(candidate(*inputs), leaves)
        return len(got) == len(exact) and all(map(_are_close, got, exact))

    if not (found := {key: each for key, each in candidates.items() if agrees(each)}):
        raise Unsuitable("its results on the probe differ from those of dsops's op")
    return found, len(recorder.ops)
