"""python -m benchmarks.builds.checks PROJECT runs a built project's ops on a GPU and on the CPU."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch


def _assert_same_on_gpu(op: Callable[..., Any], *inputs: torch.Tensor) -> None:
    """In its values, and in the gradients of its floating-point inputs."""
    results = []
    for device in ("cpu", "cuda"):
        tensors = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in inputs]
        output = op(*tensors)
        output.square().sum().backward()
        results.append([output.cpu(), *(x.grad.cpu() for x in tensors if x.grad is not None)])
    assert len(results[0]) > 1
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)


def torchsort(ops: Any) -> None:
    for op in (ops.soft_rank, ops.soft_sort):
        for kind in ("l2", "kl"):
            x = torch.rand(8, 50, dtype=torch.float64)
            _assert_same_on_gpu(lambda x, op=op, kind=kind: op(x, regularization=kind), x)


def torch_scatter(ops: Any) -> None:
    x, index = torch.randn(200, 7), torch.randint(20, (200,)).sort().values
    starts = torch.searchsorted(index, torch.arange(21))
    for reduce in ("sum", "mean", "min", "max"):
        _assert_same_on_gpu(
            lambda x, i, reduce=reduce: ops.scatter(x, i, dim=0, reduce=reduce), x, index
        )
        _assert_same_on_gpu(
            lambda x, i, reduce=reduce: ops.segment_coo(x, i, reduce=reduce), x, index
        )
        _assert_same_on_gpu(
            lambda x, i, reduce=reduce: ops.segment_csr(x, i, reduce=reduce), x, starts
        )
    _assert_same_on_gpu(ops.gather_csr, x[:20], starts)


def torch_spline_conv(ops: Any) -> None:
    inputs = (
        torch.randn(30, 4),
        torch.randint(30, (2, 90)),
        torch.rand(90, 2),
        torch.randn(25, 4, 6),
    )
    sizes, is_open = torch.tensor([5, 5]), torch.tensor([1, 0], dtype=torch.uint8)
    for degree in (1, 2, 3):
        _assert_same_on_gpu(
            lambda *tensors, degree=degree: ops.spline_conv(*tensors, degree),
            *inputs,
            sizes,
            is_open,
        )


def causal_conv1d(ops: Any) -> None:
    def conv(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        op = ops.causal_conv1d_fn if x.is_cuda else ops.causal_conv1d_interface.causal_conv1d_ref
        return op(x, weight, bias, activation="silu")

    for width in (2, 3, 4):
        for x in (torch.randn(2, 64, 130), torch.randn(2, 130, 64).transpose(1, 2)):
            _assert_same_on_gpu(conv, x, torch.randn(64, width), torch.randn(64))


def deepspeed(_: Any) -> None:
    quantizer, inference, adam = (
        importlib.import_module(f"deepspeed.ops.{name}_op")
        for name in (
            "quantizer.quantizer",
            "transformer.inference.transformer_inference",
            "adam.fused_adam",
        )
    )
    x, gamma, beta = torch.randn(2, 8, 256), torch.randn(256), torch.randn(256)
    expected = torch.layer_norm(x, [256], gamma, beta)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        actual = inference.layer_norm(*(t.to("cuda", dtype) for t in (x, gamma, beta)), 1e-5)
        torch.testing.assert_close(actual.float().cpu(), expected, rtol=0.03, atol=0.06)
    data, scales = quantizer.quantize(x.cuda().half(), 16, 8, quantizer.Symmetric)
    actual = quantizer.dequantize(data, scales, 16, 8, quantizer.Symmetric)
    torch.testing.assert_close(actual.float().cpu(), x, rtol=0, atol=0.04)

    gamma.grad = beta
    state = [beta.cuda(), gamma.cuda(), *torch.zeros(2, 256, device="cuda")]  # and two moments
    overflow = torch.zeros(1, dtype=torch.int32, device="cuda")
    adam.multi_tensor_adam(
        2048, overflow, [[t] for t in state], 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.01
    )
    torch.optim.AdamW([gamma], lr=0.1).step()
    torch.testing.assert_close(state[1].cpu(), gamma, rtol=1e-4, atol=1e-4)


CHECKS = {
    check.__name__: check
    for check in (torchsort, torch_scatter, torch_spline_conv, causal_conv1d, deepspeed)
}

if __name__ == "__main__":
    torch.manual_seed(0)
    project = sys.argv[1]
    CHECKS[project](importlib.import_module(project))
