"""Finds out what a module computes, by running a stand-in for it on small inputs on the CPU."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

Key = TypeVar("Key")
DTYPE = torch.float32  # whatever the default is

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
def isolated() -> Iterator[None]:
    """From the caller's modes and random numbers."""
    no_autocast, own_random = torch.autocast("cpu", enabled=False), torch.random.fork_rng([])
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, own_random:
        torch.default_generator.manual_seed(0)
        yield


def sample(*shape: int, size: float = 1.0) -> Tensor:
    """Not centred, which tells a layer norm from an RMS norm."""
    return ((torch.randn(shape, dtype=DTYPE, device="cpu") + 0.5) * size).requires_grad_()


def calls(module: Module, **members: Mapping[str, Any]) -> Iterator[Callable[..., Any]]:
    """Its forward in training and in evaluation, with other `_parameters` or `_modules`."""

    def stand_in(original: Any, training: bool) -> Any:
        twin = copy.copy(original)
        children = {name: m and stand_in(m, training) for name, m in original._modules.items()}
        vars(twin).update(
            training=training, _modules=children, _forward_hooks={}, _forward_pre_hooks={}
        )
        return twin

    for training in (True, False):
        twin = stand_in(module, training)
        for group, entries in members.items():
            vars(twin)[group] = {**vars(twin)[group], **entries}
        yield type(twin).forward.__get__(twin)


def _results(output: Any, leaves: Sequence[Tensor]) -> list[Tensor]:
    outputs = list(output) if isinstance(output, tuple) else [output]
    weights = [torch.arange(y.numel(), device="cpu").view(y.shape).add(1.0).cos() for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, weights)]


def _are_close(got: Tensor, exact: Tensor) -> bool:
    if got.shape != exact.shape or got.dtype != exact.dtype:
        return False
    return bool((got - exact).abs().max() <= 2e-5 * exact.abs().max())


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
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise Unsuitable(f"it does not run on the probe ({cause})") from error
    if others := set(recorder.ops) - _SMOOTH:
        raise Unsuitable(f"it uses {', '.join(sorted(others))}, which dsops's op does not")
    if versions != [leaf._version for leaf in leaves]:
        raise Unsuitable("it changes its input in place")

    def agrees(candidate: Callable[..., Any]) -> bool:
        exact = _results(candidate(*inputs), leaves)
        return len(got) == len(exact) and all(map(_are_close, got, exact))

    if not (found := {key: each for key, each in candidates.items() if agrees(each)}):
        raise Unsuitable("its results on the probe differ from those of dsops's op")
    return found, len(recorder.ops)
