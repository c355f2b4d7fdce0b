"""How an op is declared. Its schema, checks, outputs, fake kernel and launch all follow from that.

An op has the name of its kernel in libdsops, and its arguments and outputs have the kernel's names.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from dsops._core import checks as _check
from dsops._core.launch import DTYPES


class Args:
    """A call's arguments by name. torch.compile cannot trace a SimpleNamespace."""

    def __init__(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self.first = values[0]
        for name, value in zip(names, values, strict=True):
            setattr(self, name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


Shape = Callable[[Args], Sequence[int]]
Dtypes = Callable[[Args], Collection[torch.dtype]]


def first_shape(a: Args) -> Sequence[int]:
    return a.first.shape  # type: ignore[no-any-return]


def columns(a: Args) -> Sequence[int]:
    return (a.first.shape[-1],)


def own_dtype(a: Args) -> Collection[torch.dtype]:
    return (a.first.dtype,)


def own_or_fp32(a: Args) -> Collection[torch.dtype]:
    return a.first.dtype, torch.float32


class Input(NamedTuple):
    name: str
    shape: Shape | None = first_shape  # with None, the op's `check` judges it
    dtypes: Dtypes = own_dtype
    optional: bool = False
    # What the kernel reads in place: dense rows anywhere, rows that broadcast, or a dense array.
    layout: Literal["rows", "broadcast", "dense"] = "rows"
    # Its dimension for each of the first input's that it shares. By default they align at the end.
    axes: Callable[[Args], Mapping[int, int]] | None = None
    label: str = ""  # its name in errors, if the caller knows it by another
    default: str = ""


class Option(NamedTuple):
    name: str
    type: str  # as a schema spells it
    number: Callable[[Any], float] | None = float  # what the kernel gets; with None, nothing
    default: str = ""


class Output(NamedTuple):
    name: str
    shape: Shape = first_shape
    dtype: Callable[[Args], torch.dtype] = lambda a: a.first.dtype
    when: Callable[[Args], bool] = lambda a: True  # otherwise its place holds nothing of use


class Gradient(NamedTuple):
    # save(output, *args) gives the tensors and the other values that `backward` needs.
    save: Callable[..., tuple[Sequence[Tensor | None], Sequence[Any]]]
    # backward(tensors, others, needed, *output_gradients) gives the leading arguments' gradients.
    backward: Callable[..., Sequence[Tensor | None]]
    takes_none: bool = False  # for an unused output's gradient, in place of zeros


class Op(NamedTuple):
    name: str
    arguments: Sequence[Input | Option]  # the first is the input that decides dtype and device
    outputs: Sequence[Output] = (Output("y"),)
    gradient: Gradient | None = None
    check: Callable[[Args], None] = lambda a: None  # what the inputs' declarations cannot say
    scratch: Callable[[Args], int] | None = None  # fp32 elements
    whole_dims: Callable[[Args], int] = lambda a: 1  # the last ones, which shards must not split
    # The outputs, from torch's ops and others of ours, or None to leave the call to the kernel.
    in_torch: Callable[[Args], Any] = lambda a: None
    kernel: str | None = ""  # its name, if that is not the op's; None if `in_torch` does it all

    def named(self, args: Sequence[Any]) -> Args:
        return Args([argument.name for argument in self.arguments], args)

    def inputs(self, args: Sequence[Any]) -> Iterator[tuple[int, Input]]:
        """Those that are given, with their positions."""
        for index, argument in enumerate(self.arguments):
            if isinstance(argument, Input) and not (argument.optional and args[index] is None):
                yield index, argument


def leading(name: str) -> Input:
    return Input(name, dtypes=lambda a: DTYPES)


def per_column(name: str) -> Input:
    return Input(name, columns, own_or_fp32, optional=True, layout="dense")


SEED = Input("seed", lambda a: (1,), lambda a: (torch.int64,), optional=True, layout="dense")


def schema(op: Op) -> str:
    def spelt(argument: Input | Option) -> str:
        kind = "Tensor" + "?" * argument.optional if isinstance(argument, Input) else argument.type
        return f"{kind} {argument.name}={argument.default}".removesuffix("=")

    results = "Tensor" if len(op.outputs) == 1 else f"({', '.join(['Tensor'] * len(op.outputs))})"
    return f"{op.name}({', '.join(map(spelt, op.arguments))}) -> {results}"


def checked(op: Op, args: Sequence[Any]) -> Args:
    a, inputs = op.named(args), list(op.inputs(args))
    for index, declared in inputs:
        name = declared.label or declared.name
        if index == 0:
            _check.primary(name, a.first, declared.dtypes(a))
        else:
            _check.beside(a.first, name, args[index], declared.dtypes(a))
    op.check(a)
    for index, declared in inputs:
        if declared.shape:
            _check.shaped(declared.label or declared.name, args[index], declared.shape(a))
    return a
