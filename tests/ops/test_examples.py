"""The examples and the benchmark, at sizes that take seconds."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(torch.__version__ < "2.4", reason="they use a recent torch's ops")


def python(*args):
    command, root = [sys.executable, *args], Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_training_follows_torchs_loss_curve_downwards():
    out = python("examples/train.py", "--steps", "30", "--width", "64", "--length", "32")
    first, *_, last = map(float, re.findall(r"([\d.]+) \|$", out, re.MULTILINE))
    assert last < 0.8 * first


def test_the_benchmark_writes_its_table(tmp_path):
    python("-m", "benchmarks", "cpu", "--only", "norm, bf16 512", "-o", tmp_path)
    rows = re.findall(r"^\| (\w+) \| bf16.*\d \|$", (tmp_path / "cpu.md").read_text(), re.MULTILINE)
    assert rows == ["layer_norm", "rms_norm"]


def test_the_benchmark_stops_at_a_wrong_result():
    from benchmarks import cases, contenders, measure

    case = cases.Case("softmax", "small", lambda: (torch.randn(4, 9),))
    field = {"peer": {"softmax": lambda x: contenders.Run(lambda: x.softmax(0))}}
    with pytest.raises(SystemExit, match="peer's softmax, small is wrong"):
        measure.measure(case, field, measure.cpu_clock)


@pytest.mark.slow
def test_gpt2():
    pytest.importorskip("transformers")
    out = python("examples/gpt2.py", "--windows", "1")
    _, ours, theirs = map(float, re.search(r"^\| 512 \| (.*) \|$", out, re.MULTILINE)[1].split("|"))
    assert ours <= max(1e-3, theirs)  # each against float64


@pytest.mark.slow
@pytest.mark.parametrize("model", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_models_perplexity(model):
    pytest.importorskip("transformers")
    out = python("examples/perplexity.py", "--model", model, "--windows", "4")
    full, patched, int8, fp8, int4, searched, *_ = map(float, re.findall(r"(\d+\.\d+) \|\n", out))
    assert patched == pytest.approx(full, rel=1e-4) and "cross_entropy" in out
    assert (int8, fp8) == pytest.approx((full, full), rel=0.02)
    assert full < searched < int4 < 1.5 * full
