"""Tiny models of transformers' families, with weights that no mistake can hide behind."""

import copy

import torch
import transformers

import dsops
from dsops._core import plans, registry

COMMON = {
    "vocab_size": 211,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma": {},
    "gemma2": {"final_logit_softcapping": 2.0, "sliding_window": 5},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {"partial_rotary_factor": 0.5},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


def model_of(family, device="cpu", dtype=torch.float32, **changed):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **COMMON | FAMILIES.get(family, {}) | changed
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for p in model.parameters():
            p.add_(torch.randn_like(p) * (0.3 if p.dim() == 1 else 0.1))
            p.copy_(p.to(dtype))
    return model.to(device, dtype)


@torch.no_grad()
def dequantized_twin(model, wide):
    """A copy of the wide model, with the values that the quantized one stands for."""
    twin = copy.deepcopy(wide)
    for module_name, module in model.named_modules():
        for name in getattr(module, "_layouts", ()):
            plain = twin.get_submodule(module_name)
            weight = getattr(module, name)
            is_conv1d = type(plain).__name__ == "Conv1D"
            getattr(plain, name).requires_grad_(False).copy_(weight.T if is_conv1d else weight)
    return twin


def batch_of(device="cpu", length=24):
    """Left-padded."""
    tokens = torch.randint(2, 211, (3, length), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(length) >= torch.tensor([[0], [3], [7]])
    labels = tokens.masked_fill(~mask.roll(1, 1) | ~mask, -100)
    batch = {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": labels}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def results(model, batch, **options):
    """The loss, the real tokens' logits, and all gradients as one vector."""
    model.zero_grad()
    output = model(**batch, **options)
    output.loss.backward()
    gradients = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    return output.loss.detach(), output.logits[batch["attention_mask"].bool()].detach(), gradients


def pair(family, *args, **kwargs):
    """A patched model, and its unpatched twin."""
    model = model_of(family, *args, **kwargs)
    twin = copy.deepcopy(model)
    dsops.patch(model)
    return model, twin


def assert_same(ours, theirs, tolerance=2e-4):
    for got, expected in zip(ours, theirs, strict=True):
        assert got.dtype == expected.dtype
        assert (got - expected).float().norm() <= tolerance * expected.float().norm()


def assert_as_close_to_float64(model, twin, batch, loss_floor=3e-7):
    """In the loss, logits and gradients of training, and in the logits of decoding."""
    wide = copy.deepcopy(twin).double()
    wide.config._experts_implementation = "eager"  # grouped_mm has no float64

    def everything(model):
        with torch.no_grad():  # the last tokens again, one by one from a cache
            tokens, mask, cache, steps = batch["input_ids"], batch["attention_mask"], None, []
            for start, end in ((0, 21), (21, 22), (22, 23), (23, 24)):
                output = model(
                    tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache
                )
                cache = output.past_key_values
                steps.append(output.logits[:, -1])
        return *results(model, batch), torch.stack(steps)

    exact = everything(wide)
    ours, theirs = (
        [((got - e).norm() / e.norm()).item() for got, e in zip(everything(m), exact, strict=True)]
        for m in (model, twin)
    )
    # The loss is one number, whose error can be small by chance. The logits' bounds it.
    assert ours[0] <= max(theirs[0], theirs[1] / 4, loss_floor)
    assert all(a <= 1.25 * b for a, b in zip(ours[1:], theirs[1:], strict=True)), (ours, theirs)


def record_launches(monkeypatch):
    """A list that collects the names of the ops that reach a kernel."""
    names, real_make_plan = [], plans.make_plan

    def recording_make_plan(op, args):
        names.append(op.name)
        return real_make_plan(op, args)

    # A call that cannot be scanned reuses no plan, so every launch makes one.
    monkeypatch.setattr(plans, "scan", lambda args: None)
    monkeypatch.setattr(registry, "scan", lambda args: None)
    monkeypatch.setattr(plans, "make_plan", recording_make_plan)
    return names
