"""python -m benchmarks.finetune MODEL: the same fine-tuning in bf16 and in fp8."""

import argparse
import copy
import statistics
import sysconfig
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import dsops

HELD_OUT_BATCHES = 16
LAST_STEPS = 50  # whose losses are averaged


def standard_library() -> str:
    """Text that every machine has enough of."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py"))
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def shuffled_batches(tokens: list[int], count: int, batch: int, length: int) -> Tensor:
    """[count, batch, length], with no token twice."""
    if len(tokens) < count * batch * length:
        raise SystemExit(f"the text has {len(tokens)} tokens; expected {count * batch * length}")
    windows = torch.tensor(tokens[: len(tokens) // length * length]).view(-1, length)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    return windows[order[: count * batch]].view(count, batch, length)


def loss_of(model: Any, batch: Tensor) -> Any:
    with torch.autocast(batch.device.type, torch.bfloat16):
        return model(batch, labels=batch, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: Any, batches: Tensor) -> float:
    return statistics.fmean(loss_of(model.eval(), batch).item() for batch in batches)


def train(model: Any, batches: Tensor, rate: float) -> list[float]:
    optimizer = dsops.optim.AdamW(model.parameters(), rate, weight_decay=0.0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 20, len(batches))
    losses = []
    for batch in batches:
        loss = loss_of(model.train(), batch)
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, help="default: the source of Python's library")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--rate", type=float, default=1e-4)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = args.text.read_text(encoding="utf-8") if args.text else standard_library()
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    batches = shuffled_batches(tokens, HELD_OUT_BATCHES + args.steps, args.batch, args.length)
    held_out, batches = batches.to(device).split([HELD_OUT_BATCHES, args.steps])
    start: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    start.to(device)

    print(f"| Products | Layers in fp8 | Loss of the last {LAST_STEPS} steps | Held-out loss |")
    print("|---|--:|--:|--:|")
    print(f"| Before training | | | {held_out_loss(start, held_out):.4f} |", flush=True)
    for name in ("bf16", "fp8"):
        model = copy.deepcopy(start)
        report = dsops.patch(model, fp8=name == "fp8")
        fp8_layers = sum("fp8" in description for description in report.replaced.values())
        last = statistics.mean(train(model, batches, args.rate)[-LAST_STEPS:])
        after = held_out_loss(model, held_out)
        print(f"| {name} | {fp8_layers} | {last:.4f} | {after:.4f} |", flush=True)


if __name__ == "__main__":
    main()
