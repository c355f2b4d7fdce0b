"""Runs GPT-2 on dsops's norms, GELU and softmax, called by hand, and compares the logits.

pip install transformers && python examples/gpt2.py [--model NAME_OR_FOLDER] [--text FILE]
"""

import copy
from typing import Any

import torch
from perplexity import model_and_windows
from torch import Tensor

import dsops


def logits(model: Any, tokens: Tensor) -> Any:
    """Each residual addition is fused into the norm that follows it."""
    body, config = model.transformer, model.config
    update = body.wte(tokens)
    total = body.wpe.weight[: tokens.shape[1]].expand_as(update)

    def add_and_norm(norm: Any) -> tuple[Tensor, Tensor]:
        return dsops.add_layer_norm(update, total, norm.weight, norm.bias, norm.eps)

    for block in body.h:
        x, total = add_and_norm(block.ln_1)
        q, k, v = block.attn.c_attn(x).unflatten(-1, (3, config.n_head, -1)).permute(2, 0, 3, 1, 4)
        attention = dsops.softmax(q @ k.mT, scale=q.shape[-1] ** -0.5, causal=True)
        update = block.attn.c_proj((attention @ v).transpose(1, 2).flatten(2))
        x, total = add_and_norm(block.ln_2)
        update = block.mlp.c_proj(dsops.bias_gelu(x @ block.mlp.c_fc.weight, block.mlp.c_fc.bias))
    x, _ = add_and_norm(body.ln_f)
    return model.lm_head(x)


def compare(model: Any, tokens: Tensor) -> None:
    """The logits reach 300, so fp32's rounding shows. float64 tells which side it is from."""
    ours, theirs = logits(model, tokens), model(tokens).logits
    exact = copy.deepcopy(model).double()(tokens).logits
    print("| Tokens | dsops - transformers | dsops - float64 | transformers - float64 |")
    print("|--:|--:|--:|--:|")
    for count in (32, 128, 512):
        gaps = (ours - theirs, ours - exact, theirs - exact)
        cells = [f"{gap[:, :count].abs().max():.1e}" for gap in gaps]
        print(f"| {count} | {' | '.join(cells)} |")


if __name__ == "__main__":
    gpt2, windows = model_and_windows(__doc__)
    with torch.no_grad():
        compare(gpt2, windows[:1])
