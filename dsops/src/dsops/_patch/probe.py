"""Finds out what a module computes, by running a stand-in for it on small inputs on the CPU."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as module_source
from torch.utils._python_dispatch import TorchDispatchMode

from dsops._patch.snapshot import effective_class

Key = TypeVar("Key")
DTYPE = torch.float32  # whatever the default is
HALF_DTYPES = (torch.float16, torch.bfloat16)
ACTIVATION_SCALES = (0.01, 1.5, 100.0)  # near 0, in the bend, and saturated

# Samples cannot rule out a clamp, a branch on values or a rare random change. So besides views and
# casts, only these ops may take part: what they make of some inputs shows what they make of all.
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "reciprocal"}
_REDUCTIONS = {"mean", "sum", "var", "var_mean", "linalg_vector_norm", "mm", "addmm"}
_ACTIVATIONS = {"exp", "erf", "tanh", "sigmoid", "silu", "gelu"}
_NORMS_AND_LOSSES = {"native_layer_norm", "_fused_rms_norm", "_log_softmax", "nll_loss_forward"}
_COPIES = {"cat", "stack", "clone", "_to_copy", "_unsafe_view", "constant_pad_nd"}
_SMOOTH_OPS = _ARITHMETIC | _REDUCTIONS | _ACTIVATIONS | _NORMS_AND_LOSSES | _COPIES


class Unsuitable(Exception):
    """Says why a module is left alone."""


class Opaque:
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


class _OpRecorder(TorchDispatchMode):
    """Lists the ops that run, other than views."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ops: list[str] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        alias = op._schema.returns[0].alias_info if op._schema.returns else None
        is_view = alias is not None and not alias.is_write
        if not is_view:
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
    """Keeps a probe apart from the caller's modes, hooks and random numbers."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng([]),
        _without_global_hooks(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def sample(*shape: int, scale: float = 1.0) -> Tensor:
    """Random values. They are not centred, which tells a layer norm from an RMS norm."""
    return ((torch.randn(shape, dtype=DTYPE, device="cpu") + 0.5) * scale).requires_grad_()


def stand_in(module: Module, training: bool) -> Any:
    """A copy that shares the module's tensors, and has no hooks and no replaced forward."""
    copy: Any = object.__new__(effective_class(module))
    vars(copy).update(vars(module))
    vars(copy).update(vars(Module()), training=training)  # empty tables of hooks and members
    for name in ("forward", "_compiled_call_impl"):
        vars(copy).pop(name, None)
    copy._parameters.update(module._parameters)
    copy._buffers.update(module._buffers)
    for name, child in module._modules.items():
        copy._modules[name] = None if child is None else stand_in(child, training)
    return copy


def forwards(
    module: Module,
    parameters: Mapping[str, Tensor] | None = None,
    children: Mapping[str, Module] | None = None,
) -> Iterator[Callable[..., Any]]:
    """The module's forward in training and in evaluation, with some members replaced."""
    for training in (True, False):
        copy = stand_in(module, training)
        copy._parameters.update(parameters or {})
        copy._modules.update(children or {})
        yield type(copy).forward.__get__(copy)


def _outputs_and_gradients(output: Any, leaves: Sequence[Tensor]) -> list[Tensor]:
    outputs = list(output) if isinstance(output, tuple) else [output]
    # These vary between elements, but are the same for the module and for each candidate.
    output_gradients = [
        torch.arange(y.numel(), device="cpu").view(y.shape).add(1.0).cos() for y in outputs
    ]
    return [*outputs, *torch.autograd.grad(outputs, leaves, output_gradients)]


def _is_close(actual: Any, expected: Tensor, tolerance: float = 2e-5) -> bool:
    if not isinstance(actual, Tensor):
        return False
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        return False
    error = (actual.float() - expected.float()).abs().max()
    return bool(error <= tolerance * expected.float().abs().max())


def _cannot_run(error: Exception) -> Unsuitable:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    return Unsuitable(f"it does not run on the probe ({cause})")


def _check_smooth(ops: Sequence[str]) -> None:
    if others := set(ops) - _SMOOTH_OPS:
        raise Unsuitable(f"it uses {', '.join(sorted(others))}, which dsops's op does not")


def check_half_precision(
    function: Callable[..., Any], reference: Callable[..., Any], inputs: Sequence[Any]
) -> None:
    """Compares roughly and with no gradient, where some models clamp or give another dtype."""
    with torch.no_grad():
        try:
            with _OpRecorder() as recorder:
                actual = function(*inputs)
            expected = reference(*inputs)
        except Exception as error:
            if "not implemented for" in str(error):  # old torch lacks many CPU kernels for fp16
                return
            raise _cannot_run(error) from error
    _check_smooth(recorder.ops)
    if not isinstance(expected, tuple):
        actual, expected = (actual,), (expected,)
    for actual_output, expected_output in zip(actual, expected, strict=True):
        if not _is_close(actual_output, expected_output, tolerance=0.1):
            raise Unsuitable("in half precision or without gradients, it differs from dsops's op")


def narrow_down(
    function: Callable[..., Any],
    candidates: Mapping[Key, Callable[..., Any]],
    inputs: Sequence[Any],
    parameters: Sequence[Tensor] = (),
) -> tuple[dict[Key, Callable[..., Any]], int]:
    """Returns the candidates with the function's values and gradients, and how many ops it ran."""
    leaves = [t for t in (*inputs, *parameters) if isinstance(t, Tensor) and t.requires_grad]
    versions_before = [leaf._version for leaf in leaves]
    try:
        with _OpRecorder() as recorder:
            output = function(*inputs)
        actual = _outputs_and_gradients(output, leaves)
    except Exception as error:
        raise _cannot_run(error) from error
    _check_smooth(recorder.ops)
    if versions_before != [leaf._version for leaf in leaves]:
        raise Unsuitable("it changes its input in place")

    matches = {}
    for key, candidate in candidates.items():
        expected = _outputs_and_gradients(candidate(*inputs), leaves)
        if len(actual) == len(expected) and all(map(_is_close, actual, expected)):
            matches[key] = candidate
    if not matches:
        raise Unsuitable("its results on the probe differ from those of dsops's op")
    return matches, len(recorder.ops)


def check_matches(
    function: Callable[..., Any], reference: Callable[..., Any], inputs: Sequence[Any]
) -> None:
    """Raises Unsuitable unless the function has the reference's values and gradients."""
    narrow_down(function, {"reference": reference}, inputs)
