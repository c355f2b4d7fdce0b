"""python -m benchmarks.accuracy MODEL --text FILE [--plot FILE.svg]"""

import argparse
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.accuracy.methods import METHODS

LENGTH = 512


def windows_of(text: str, tokenizer: Any, count: int) -> list[Tensor]:
    ids = tokenizer(" ".join(text.split()), verbose=False).input_ids[: count * LENGTH]
    if len(ids) < count * LENGTH:
        raise SystemExit(f"the text has {len(ids)} tokens; expected at least {count * LENGTH}")
    return list(torch.tensor(ids).view(count, 1, LENGTH))


def log_probabilities(model: Any, windows: list[Tensor]) -> Tensor:
    logits = model(torch.cat(windows).to(model.device), use_cache=False).logits
    return logits[:, :-1].log_softmax(-1)  # type: ignore[no-any-return]


def perplexity(log_p: Tensor, windows: list[Tensor]) -> float:
    next_tokens = torch.cat(windows)[:, 1:, None].to(log_p.device)
    return float(log_p.gather(2, next_tokens).mean().neg().exp())


def plot(points: dict[str, list[tuple[float, float]]], model_name: str, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(6.4, 4), layout="constrained")
    for family, family_points in points.items():
        style = "o-" if family.startswith("dsops") else "s--"
        axes.plot(*zip(*sorted(family_points), strict=True), style, label=family)
    axes.set(title=model_name, xlabel="Stored bits for each weight", ylabel="KL divergence, nats")
    axes.set_ylim(bottom=0)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="what is measured on")
    parser.add_argument("--windows", type=int, default=8, help=f"of {LENGTH} tokens (default: 8)")
    parser.add_argument("--only", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--plot", type=Path, help="also try other group sizes, and draw them")
    args = parser.parse_args()

    def load() -> Any:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
        return model.cuda() if torch.cuda.is_available() else model

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    windows = windows_of(args.text.read_text(encoding="utf-8-sig"), tokenizer, args.windows)
    python_reference = " ".join(topics[name] for name in ("objects", "execmodel", "types"))
    calibration = windows_of(python_reference, tokenizer, count=8)
    exact = log_probabilities(load(), windows)
    print("| Weights | Bits | KL divergence | Perplexity |\n|---|--:|--:|--:|")
    print(f"| fp32 | 32 | 0 | {perplexity(exact, windows):.2f} |", flush=True)

    points = defaultdict(list)
    for family in args.only:
        for method in METHODS[family] if args.plot else METHODS[family][:1]:
            model = load()
            bits = method(model, calibration)
            log_p = log_probabilities(model, windows)
            divergence = float((exact - log_p).mul_(exact.exp()).sum(-1).mean())
            points[family].append((bits, divergence))
            row = f"{family} | {bits:.2f} | {divergence:.4f} | {perplexity(log_p, windows):.2f}"
            print(f"| {row} |", flush=True)
            del model, log_p
    if args.plot:
        plot(points, args.model, args.plot)


if __name__ == "__main__":
    main()
