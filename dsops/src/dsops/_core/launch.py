"""The one place where tensors become pointers and a native kernel is called."""

import functools
import os
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from dsops._core import install as _install

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

LOW_ADDRESS = 2**40  # past any offset into a storage, and below nearly all real memory

# In the order of dsops.h's dsops_dtype.
_VIEW_DTYPES = (*DTYPES, torch.int8, torch.uint8, torch.bool, torch.int64)

View = tuple[str, int, Sequence[int], Sequence[int]]  # name, dtype, shape, and strides or none

_forked = False


def _after_fork() -> None:
    # OpenMP's threads do not survive a fork, and waiting for them would hang the child.
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_after_fork)

_current_stream: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",  # makes no Stream object, which would cost microseconds
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_increment_version = getattr(torch.autograd.graph, "increment_version", None)  # torch 2.1 on


@functools.cache
def shim(gpu: int) -> ModuleType:
    """The binding of libdsops for a GPU, or for -1 the CPU."""
    if gpu >= 0 and _install.record()["backend"] != _install.GPU_BACKEND:
        raise _install.not_covered(gpu)
    return _install.load(_install.GPU_BACKEND if gpu >= 0 else "cpu")


def view(name: str, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> View:
    return name, _VIEW_DTYPES.index(dtype), shape, strides


def view_of(name: str, tensor: Tensor) -> View:
    return view(name, tensor.shape, tensor.dtype, tensor.stride())


def is_freed(tensor: Tensor) -> bool:
    """As FSDP leaves a parameter. A view's address is then its offset from null."""
    at = tensor.data_ptr()
    if at >= LOW_ADDRESS or not tensor.numel():
        return False
    return at in (0, tensor.storage_offset() * tensor.element_size())


def refuse_freed(tensor: Tensor) -> None:
    if is_freed(tensor):
        raise ValueError("dsops was given a tensor whose storage has been freed")


def aligned(tensor: Tensor) -> Tensor:
    """A tensor that is mapped from a file, as safetensors does, may start within an element."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def address(tensor: Tensor, held: list[Tensor]) -> int:
    """Where a tensor's elements lie in order. If that takes a copy, `held` keeps it alive."""
    if (at := tensor.data_ptr()) < LOW_ADDRESS:
        refuse_freed(tensor)
    if tensor.is_contiguous() and not tensor.is_neg() and not at % tensor.element_size():
        return at
    held.append(aligned(tensor.contiguous().resolve_neg()))
    return held[-1].data_ptr()


def invoke(kernel: Callable[..., None], gpu: int, addresses: list[int]) -> None:
    """Runs a prepared kernel on that GPU's current stream, or for -1 on torch's CPU threads."""
    if gpu < 0:
        return kernel(gpu, 0, 1 if _forked else torch.get_num_threads(), addresses)
    try:
        if gpu == _current_device():
            return kernel(gpu, _current_stream(gpu), 0, addresses)
        with torch.cuda.device(gpu):
            return kernel(gpu, _current_stream(gpu), 0, addresses)
    except RuntimeError as error:
        if str(error).startswith(_install.NOT_COVERED):
            raise _install.not_covered(gpu, str(error)) from None
        raise


def mark_written(tensor: Tensor) -> None:
    """Tells autograd that a kernel has changed the tensor in place."""
    if _increment_version:
        _increment_version(tensor)
    else:
        tensor[None][:0].zero_()  # a view shares the version counter


def rows(x: Tensor) -> int:
    width = x.shape[-1]
    return x.numel() // width if width else 0


def new_seed(like: Tensor) -> Tensor:
    """Drawn on the device, so it follows torch.manual_seed and changes on each graph replay."""
    return torch.randint(2**63 - 1, (1,), device=like.device)
