"""The one place where tensors become pointers and a native kernel is called.

`gpu` is a GPU's index, or -1 for the CPU, as from Tensor.get_device().
"""

import functools
import os
from collections.abc import Callable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from dsops._core import install

DTYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

# Past any offset into a storage, and below nearly all real memory. Only a tensor with a lower
# address can have been freed, so the others skip that check.
LOW_ADDRESS = 2**40

# In the order of dsops.h's dsops_dtype.
_VIEW_DTYPES = (*DTYPES, torch.int8, torch.uint8, torch.bool, torch.int64)

# A tensor as the shim's `prepare` takes it: name, dtype, shape, and strides, or () if it is dense.
View = tuple[str, int, Sequence[int], Sequence[int]]

_is_forked_child = False


def _after_fork() -> None:
    # OpenMP's threads do not survive a fork, and waiting for them would hang the child.
    global _is_forked_child
    _is_forked_child = True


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
    """The binding of libdsops for a device."""
    if gpu < 0:
        return install.import_shim("cpu")
    if install.build_record().backend != install.GPU_BACKEND:
        raise install.not_covered_error(gpu)
    return install.import_shim(install.GPU_BACKEND)


def view(name: str, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> View:
    return name, _VIEW_DTYPES.index(dtype), shape, strides


def tensor_view(name: str, tensor: Tensor) -> View:
    return view(name, tensor.shape, tensor.dtype, tensor.stride())


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage was resized to 0, as FSDP does. Its address is then just its offset."""
    address = tensor.data_ptr()
    if address >= LOW_ADDRESS or tensor.numel() == 0:
        return False
    return address in (0, tensor.storage_offset() * tensor.element_size())


def storage_address(tensor: Tensor) -> int:
    """The same for all views of one tensor, and 0 if there is no memory."""
    if tensor.is_meta or tensor.numel() == 0:
        return 0
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()


def refuse_freed(tensor: Tensor) -> None:
    if is_freed(tensor):
        raise ValueError("dsops was given a tensor whose storage has been freed")


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it starts within an element, as one mapped from a file may."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def dense_address(tensor: Tensor, keep_alive: list[Tensor]) -> int:
    """Where a tensor's elements lie in order. If that takes a copy, it is added to `keep_alive`."""
    address = tensor.data_ptr()
    if address < LOW_ADDRESS:
        refuse_freed(tensor)
    if tensor.is_contiguous() and not tensor.is_neg() and address % tensor.element_size() == 0:
        return address
    copy = aligned(tensor.contiguous().resolve_neg())
    keep_alive.append(copy)
    return copy.data_ptr()


def invoke(kernel: Callable[..., None], gpu: int, addresses: list[int]) -> None:
    """Runs a prepared kernel on the GPU's current stream, or on torch's CPU threads."""
    if gpu < 0:
        threads = 1 if _is_forked_child else torch.get_num_threads()
        kernel(gpu, 0, threads, addresses)
        return
    try:
        if gpu == _current_device():
            kernel(gpu, _current_stream(gpu), 0, addresses)
        else:
            with torch.cuda.device(gpu):
                kernel(gpu, _current_stream(gpu), 0, addresses)
    except RuntimeError as error:
        if str(error).startswith(install.NOT_COVERED_ERRORS):
            raise install.not_covered_error(gpu, str(error)) from None
        raise


def mark_written(tensor: Tensor) -> None:
    """Tells autograd that a kernel has changed the tensor in place."""
    if _increment_version:
        _increment_version(tensor)
    else:
        tensor[None][:0].zero_()  # a view shares the version counter


def row_count(x: Tensor) -> int:
    width = x.shape[-1]
    return x.numel() // width if width else 0


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def new_seed(like: Tensor) -> Tensor:
    """Drawn on the device, so it follows torch.manual_seed and changes on each graph replay."""
    return torch.randint(2**63 - 1, (1,), device=like.device)
