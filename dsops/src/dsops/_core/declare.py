"""How an op is declared. Its schema, checks, outputs, fake kernel and launch all follow from that.

An op has the name of its kernel in libdsops, and its arguments and outputs have the kernel's names.
A shape or dtype that depends on the arguments is declared as a function of the `Call`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from dsops._core import checks
from dsops._core.launch import DTYPES


class Call:
    """One call's arguments, as attributes. torch.compile cannot trace a SimpleNamespace."""

    def __init__(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self.first: Tensor = values[0]  # the input that decides the op's dtype and device
        for name, value in zip(names, values, strict=True):
            setattr(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


ShapeRule = Callable[[Call], Sequence[int]]
DtypeRule = Callable[[Call], Collection[torch.dtype]]

# What a gradient keeps from the forward pass: tensors, for save_for_backward, and other values.
Saved = tuple[Sequence[Tensor | None], Sequence[Any]]
Gradients = Sequence[Tensor | None]


def same_shape(call: Call) -> Sequence[int]:
    return call.first.shape


def one_per_column(call: Call) -> Sequence[int]:
    return (call.first.shape[-1],)


def same_dtype(call: Call) -> Collection[torch.dtype]:
    return (call.first.dtype,)


def same_dtype_or_fp32(call: Call) -> Collection[torch.dtype]:
    return (call.first.dtype, torch.float32)


def only_fp32(call: Call) -> Collection[torch.dtype]:
    return (torch.float32,)


def no_shared_dims(call: Call) -> Mapping[int, int]:
    return {}


class Input(NamedTuple):
    """A tensor argument. By default it has the first input's shape and dtype."""

    name: str
    shape: ShapeRule | None = same_shape  # None leaves it to the op's `check`
    dtypes: DtypeRule = same_dtype
    optional: bool = False
    # What the kernel reads in place: dense rows anywhere, rows that broadcast, or a dense array.
    layout: Literal["rows", "broadcast", "dense"] = "rows"
    # For sharding: maps a dimension of the first input to the matching one of this input. By
    # default they match as in broadcasting.
    shared_dims: Callable[[Call], Mapping[int, int]] | None = None
    label: str = ""  # its name in errors, if the caller knows it by another
    default: str = ""  # as a schema spells it


class Option(NamedTuple):
    """An argument that is no tensor."""

    name: str
    type: str  # as a schema spells it
    to_number: Callable[[Any], float] | None = float  # None if the kernel does not take it
    default: str = ""  # as a schema spells it


class Output(NamedTuple):
    name: str
    shape: ShapeRule = same_shape
    dtype: Callable[[Call], torch.dtype] = lambda call: call.first.dtype
    # When this is false, the output is a placeholder: None, or a tensor with no elements.
    is_present: Callable[[Call], bool] = lambda call: True


class Gradient(NamedTuple):
    # Called as save(output, *args).
    save: Callable[..., Saved]
    # Called as backward(tensors, constants, needs_grad, *output_gradients). It returns a gradient
    # for each argument in turn, and may stop after the last one that has any.
    backward: Callable[..., Gradients]
    accepts_none: bool = False  # for an unused output's gradient, in place of zeros


class Op(NamedTuple):
    name: str
    arguments: Sequence[Input | Option]  # the first is the input that decides dtype and device
    outputs: Sequence[Output] = (Output("y"),)
    gradient: Gradient | None = None
    check: Callable[[Call], None] = lambda call: None  # what the declarations cannot express
    scratch_size: Callable[[Call], int] | None = None  # in fp32 elements; 0 for none
    unsharded_dims: Callable[[Call], int] = lambda call: 1  # how many last ones must not be split
    # Computes the outputs from torch's ops and others of ours, or returns None to use the kernel.
    composite: Callable[[Call], Any] = lambda call: None
    has_kernel: bool = True  # if not, `composite` serves every call
    kernel_name: str | None = None  # if it is not the op's name

    def bind(self, args: Sequence[Any]) -> Call:
        return Call([argument.name for argument in self.arguments], args)

    def passed_inputs(self, args: Sequence[Any]) -> Iterator[tuple[int, Input]]:
        """The inputs with their positions, except optional ones that are None."""
        for index, argument in enumerate(self.arguments):
            if isinstance(argument, Input) and not (argument.optional and args[index] is None):
                yield index, argument


def float_input(name: str) -> Input:
    """An op's first input, in any of the three dtypes."""
    return Input(name, dtypes=lambda call: DTYPES)


def column_input(name: str) -> Input:
    """An optional weight or bias, with one value for each column."""
    return Input(name, one_per_column, same_dtype_or_fp32, optional=True, layout="dense")


SEED = Input("seed", lambda call: (1,), lambda call: (torch.int64,), optional=True, layout="dense")


def save_arguments(tensor_count: int) -> Callable[..., Saved]:
    """A gradient's `save` that keeps every argument. The first `tensor_count` are the tensors."""

    def save(output: Any, *args: Any) -> Saved:
        return args[:tensor_count], args[tensor_count:]

    return save


def _argument_schema(argument: Input | Option) -> str:
    if isinstance(argument, Option):
        text = f"{argument.type} {argument.name}"
    elif argument.optional:
        text = f"Tensor? {argument.name}"
    else:
        text = f"Tensor {argument.name}"
    return f"{text}={argument.default}" if argument.default else text


def schema(op: Op) -> str:
    arguments = ", ".join(_argument_schema(argument) for argument in op.arguments)
    results = ", ".join("Tensor" for _ in op.outputs)
    if len(op.outputs) > 1:
        results = f"({results})"
    return f"{op.name}({arguments}) -> {results}"


def bind_and_check(op: Op, args: Sequence[Any]) -> Call:
    call = op.bind(args)
    inputs = list(op.passed_inputs(args))
    for index, declared in inputs:
        name = declared.label or declared.name
        if index == 0:
            checks.first_input(name, call.first, declared.dtypes(call))
        else:
            checks.other_input(name, args[index], declared.dtypes(call), call.first)
    op.check(call)  # before the shape rules, which may rely on it
    for index, declared in inputs:
        if declared.shape:
            checks.shape(declared.label or declared.name, args[index], declared.shape(call))
    return call
