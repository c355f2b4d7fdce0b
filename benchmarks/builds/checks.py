"""python -m benchmarks.builds.checks PROJECT runs a built project's ops on a GPU and on the CPU."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch


def _agree(op: Callable[..., Any], *inputs: torch.Tensor) -> None:
    """In its values, and in the gradients of its floating-point inputs."""
    results = []
    for device in ("cpu", "cuda"):
        given = [x.detach().to(device).requires_grad_(x.is_floating_point()) for x in inputs]
        output = op(*given)
        output.square().sum().backward()
        results.append([output.cpu(), *(x.grad.cpu() for x in given if x.grad is not None)])
    assert len(results[0]) > 1
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)


def torchsort(ops: Any) -> None:
    for op in (ops.soft_rank, ops.soft_sort):
        for kind in ("l2", "kl"):
            x = torch.rand(8, 50, dtype=torch.float64)
            _agree(lambda x, op=op, kind=kind: op(x, regularization=kind), x)


def torch_scatter(ops: Any) -> None:
    x, index = torch.randn(200, 7), torch.randint(20, (200,)).sort().values
    starts = torch.searchsorted(index, torch.arange(21))
    for how in ("sum", "mean", "min", "max"):
        _agree(lambda x, i, how=how: ops.scatter(x, i, dim=0, reduce=how), x, index)
        _agree(lambda x, i, how=how: ops.segment_coo(x, i, reduce=how), x, index)
        _agree(lambda x, i, how=how: ops.segment_csr(x, i, reduce=how), x, starts)
    _agree(ops.gather_csr, x[:20], starts)


def torch_spline_conv(ops: Any) -> None:
    inputs = (
        torch.randn(30, 4),
        torch.randint(30, (2, 90)),
        torch.rand(90, 2),
        torch.randn(25, 4, 6),
    )
    sizes, is_open = torch.tensor([5, 5]), torch.tensor([1, 0], dtype=torch.uint8)
    for degree in (1, 2, 3):
        _agree(
            lambda *given, degree=degree: ops.spline_conv(*given, degree), *inputs, sizes, is_open
        )


def causal_conv1d(ops: Any) -> None:
    def conv(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
        op = ops.causal_conv1d_fn if x.is_cuda else ops.causal_conv1d_interface.causal_conv1d_ref
        return op(x, weight, bias, activation="silu")

    for width in (2, 3, 4):
        for x in (torch.randn(2, 64, 130), torch.randn(2, 130, 64).transpose(1, 2)):
            _agree(conv, x, torch.randn(64, width), torch.randn(64))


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
        found = inference.layer_norm(*(t.to("cuda", dtype) for t in (x, gamma, beta)), 1e-5)
        torch.testing.assert_close(found.float().cpu(), expected, rtol=0.03, atol=0.06)
    data, scales = quantizer.quantize(x.cuda().half(), 16, 8, quantizer.Symmetric)
    found = quantizer.dequantize(data, scales, 16, 8, quantizer.Symmetric)
    torch.testing.assert_close(found.float().cpu(), x, rtol=0, atol=0.04)
    gamma.grad, state = beta, [beta.cuda(), gamma.cuda(), *torch.zeros(2, 256, device="cuda")]
    overflow = torch.zeros(1, dtype=torch.int32, device="cuda")
    adam.multi_tensor_adam(
        2048, overflow, [[t] for t in state], 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.01
    )
    torch.optim.AdamW([gamma], lr=0.1).step()
    torch.testing.assert_close(state[1].cpu(), gamma, rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]](importlib.import_module(sys.argv[1]))
