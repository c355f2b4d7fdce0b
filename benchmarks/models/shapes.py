"""Models with random weights. Their speed does not depend on what they have learnt."""

from typing import Any

import torch
import transformers

VOCABULARY = 128256
LAYERS_OF_8B = "4 layers of the 8B"  # with so small a vocabulary that the loss hardly counts
# Layers, width, MLP width, heads, vocabulary, and whether the output layer is the embedding.
SHAPES = {
    "1.2B": (16, 2048, 8192, 32, VOCABULARY, True),
    "8B": (32, 4096, 14336, 32, VOCABULARY, False),
    LAYERS_OF_8B: (4, 4096, 14336, 32, 1024, True),
}
# Each has only some of its layers, so that it fits on a GPU twice.
MIXTURES = {
    "Mixtral 8x7B, 8 of its 32 layers": ("mixtral", {"num_hidden_layers": 8}),
    "Qwen3 30B-A3B, 24 of its 48 layers": ("qwen3_moe", {"num_hidden_layers": 24, "head_dim": 128}),
}


def llama(size: str, device: str, dtype: torch.dtype = torch.bfloat16) -> Any:
    layers, width, wide, heads, vocabulary, is_tied = SHAPES[size]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=wide,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        tie_word_embeddings=is_tied,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def mixture(name: str) -> Any:
    family, options = MIXTURES[name]
    config = transformers.AutoConfig.for_model(family, **options)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def tiny_llama() -> Any:
    """So small that its time is all Python's."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(batch: int, length: int, device: str) -> torch.Tensor:
    return torch.randint(
        VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(0)
    ).to(device)


def gibibytes(model: Any) -> float:
    return int(sum(t.nbytes for t in (*model.parameters(), *model.buffers()))) / 2**30
