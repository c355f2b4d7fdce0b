"""A pretrained model's perplexity: as it is, patched, and with its weights quantized.

pip install transformers && python examples/perplexity.py [--model NAME_OR_FOLDER] [--text FILE]
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import dsops

SCHEMES: dict[str, dict[str, Any]] = {
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8"},
    "int4, rounded to nearest": {"search": False},
    "int4": {},
}


def default_text() -> str:
    pages = " ".join(topics[name] for name in ("objects", "execmodel", "types"))
    return " ".join(pages.split())  # without line breaks and indentation


def model_and_windows(description: str | None) -> tuple[Any, Tensor]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens each (default: 8)")
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig") if args.text else default_text()
    encoded = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False)
    tokens = torch.tensor(encoded.input_ids[: 512 * args.windows])
    if len(tokens) < 512:
        parser.error(f"the text has {len(tokens)} tokens; expected at least 512")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    return model.float().eval(), tokens.unfold(0, 512, 512)


@torch.no_grad()
def main() -> None:
    model, windows = model_and_windows(__doc__)

    def print_row(name: str, model: Any) -> None:
        losses = torch.stack([model(batch, labels=batch).loss for batch in windows[:, None]])
        size = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
        print(f"| {name} | {size / 2**20:.0f} | {losses.mean().exp():.4f} |", flush=True)

    print(f"| Weights | MiB | Perplexity on {windows.numel()} tokens |\n|---|--:|--:|")
    print_row("fp32", model)
    report = dsops.patch(model)
    print_row("fp32, patched", model)
    for name, options in SCHEMES.items():
        print_row(name, dsops.quantize_model(copy.deepcopy(model), progress=False, **options))
    print(f"\n{report}")


if __name__ == "__main__":
    main()
