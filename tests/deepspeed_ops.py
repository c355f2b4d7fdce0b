"""Runs an installed DeepSpeed's prebuilt ops on a GPU, against plain torch.

pytest tests/deepspeed_ops.py  # with no compiler on PATH; docs/guides/deepspeed.md builds the wheel
"""

import copy
import functools
import re
import shutil
import subprocess
import sys

import deepspeed
import pytest
import torch
from deepspeed.git_version_info import installed_ops
from deepspeed.ops import op_builder
from deepspeed.ops.adam import FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.op_builder.all_ops import ALL_OPS
from deepspeed.ops.transformer import DeepSpeedTransformerConfig, DeepSpeedTransformerLayer
from torch.nn import functional

EXPECTED = sorted(ALL_OPS.keys() - {"cutlass_ops", "ragged_device_ops", "gds"})


@pytest.fixture(autouse=True)
def _nothing_can_compile():
    assert not any(map(shutil.which, ("nvcc", "gcc", "g++", "c++", "cc", "ninja")))
    torch.manual_seed(0)


def error(got, exact):
    return float((got.double() - exact.double()).norm() / exact.double().norm())


def test_ds_report_shows_them_installed_and_each_loads():
    report = subprocess.check_output([sys.executable, "-m", "deepspeed.env_report"], text=True)
    assert sorted(re.findall(r"(?m)^(\w+) \.+ \S*\[YES\]", report)) == EXPECTED
    assert len(EXPECTED) == 24
    for name in EXPECTED:
        assert installed_ops[name] and ALL_OPS[name].load() is not None


def stepped(make, start, gradients):
    parameter = torch.nn.Parameter(start.clone())
    optimizer = make([parameter])
    for parameter.grad in gradients:
        optimizer.step()
    return parameter.detach() - start


def test_fused_adam():
    start, *gradients = torch.randn(6, 100_003, device="cuda")
    ours, torchs = (
        stepped(functools.partial(kind, lr=0.01, weight_decay=0.1), start, gradients)
        for kind in (FusedAdam, torch.optim.AdamW)
    )
    assert error(ours, torchs) < 1e-4


def test_fused_lamb():
    start, *gradients = torch.randn(6, 100_003, device="cuda")
    p, m, v = start.double(), 0, 0
    for step, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g.double(), 0.999 * v + 0.001 * g.double() ** 2
        update = m / (v.sqrt() + 1e-8) + 0.1 * p
        trust = (p.norm() / update.norm()).clamp(0.01, 10)
        p = p - 0.01 * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step) * trust * update
    ours = stepped(functools.partial(FusedLamb, lr=0.01, weight_decay=0.1), start, gradients)
    assert error(ours, p - start) < 1e-3


@pytest.mark.parametrize("bits", [4, 8])
def test_the_quantizer(bits):
    ops, x = op_builder.QuantizerBuilder().load(), torch.randn(64, 2048, device="cuda").half()
    layout = (len(x), bits, ops.Symmetric)
    restored = ops.dequantize(*ops.quantize(x, *layout), *layout).view_as(x)
    step = x.float().abs().amax(1, keepdim=True) / 2 ** (bits - 1)
    distance = (restored.float() - x).abs() / step
    assert distance.max() < 1.1 and 0.2 < distance.mean() < 0.3


def plain_layer(w, x, heads):
    def linear(x, name):
        return functional.linear(x, w[f"{name}w"], w[f"{name}b"])

    def norm(x, name):
        return functional.layer_norm(x, x.shape[-1:], w[f"{name}w"], w[f"{name}b"], 1e-12)

    q, k, v = linear(norm(x, "norm_"), "attn_qkv").unflatten(-1, (3, heads, -1)).unbind(2)
    attended = functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)))
    x = x + linear(attended.transpose(1, 2).flatten(2), "attn_o")
    hidden = functional.gelu(linear(norm(x, "attn_n"), "inter_"), approximate="tanh")
    return x + linear(hidden, "output_")


@pytest.mark.parametrize("stochastic", [False, True])
def test_the_transformer_layer(stochastic):
    sizes = {"batch_size": 4, "hidden_size": 256, "heads": 4, "num_hidden_layers": 1}
    dropouts = {"attn_dropout_ratio": 0.0, "hidden_dropout_ratio": 0.0}
    config = DeepSpeedTransformerConfig(
        **sizes, **dropouts, initializer_range=0.05, seed=1, fp16=True, stochastic_mode=stochastic
    )
    layer = DeepSpeedTransformerLayer(config).cuda().half()
    x, dy = torch.randn(2, 4, 128, 256, device="cuda").half()
    x = x.clone().requires_grad_()
    exact = {
        name: tensor.detach().double().requires_grad_()
        for name, tensor in [("x", x), *layer.named_parameters()]
    }
    y, expected = layer(x, x.new_zeros(4, 1, 1, 128)), plain_layer(exact, exact["x"], 4)
    assert error(y, expected) < 0.01
    y.backward(dy.clone())
    expected.backward(dy.double())
    for name, tensor in [("x", x), *layer.named_parameters()]:
        assert error(tensor.grad, exact[name].grad) < 0.02, name


def test_evoformer_attention():
    from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention

    q, k, v = torch.randn(3, 1, 4, 64, 4, 32, device="cuda").half()
    heads_first = (t.double().transpose(2, 3) for t in (q, k, v))
    expected = functional.scaled_dot_product_attention(*heads_first).transpose(2, 3)
    assert error(DS4Sci_EvoformerAttention(q, k, v, []), expected) < 0.01


def test_async_io(tmp_path):
    handle = op_builder.AsyncIOBuilder().load().aio_handle()
    data, back = (handle.new_cpu_locked_tensor(2**20, torch.empty(0)) for _ in range(2))
    handle.sync_pwrite(data.normal_(), str(tmp_path / "data"))
    handle.sync_pread(back.zero_(), str(tmp_path / "data"))
    assert torch.equal(data, back)


def test_a_model_trains_under_zero_offload(monkeypatch, tmp_path):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    layers = (torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 1))
    model = torch.nn.Sequential(*layers).cuda()
    twin, options = copy.deepcopy(model), {"lr": 0.003, "weight_decay": 0.01}
    config = {
        "train_batch_size": 128,
        "optimizer": {"type": "AdamW", "params": options},
        "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
        "gradient_clipping": 0.0,
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    assert type(engine.basic_optimizer).__name__ == "DeepSpeedCPUAdam"
    optimizer, losses = torch.optim.AdamW(twin.parameters(), **options), []
    for x in torch.randn(100, 128, 64, device="cuda"):
        ours, torchs = (functional.mse_loss(m(x), x[:, :4].sum(1, True)) for m in (engine, twin))
        engine.backward(ours)
        engine.step()
        torchs.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append((ours.item(), torchs.item()))
    torch.distributed.destroy_process_group()
    print("first and last losses, DeepSpeed's and torch's:", losses[0], losses[-1])
    assert losses[-1][0] < 0.1 * losses[0][0]
    assert losses[-1][0] == pytest.approx(losses[-1][1], rel=0.02)
