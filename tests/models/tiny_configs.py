"""A small config for any causal language model in transformers, made from its default one."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MAX_PARAMETERS = 20_000_000
LAYERS, WIDTH, HEADS, VOCABULARY = 3, 128, 4, 160

SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    WIDTH: """hidden_size d_model n_embd dim emb_dim embedding_size word_embed_proj_dim lru_width
        attention_hidden_size hidden_size_global embedding_dim input_embedding_size
        output_embedding_size embed_dim""",
    2 * WIDTH: """intermediate_size ffn_dim n_inner d_inner dff d_ff decoder_ffn_dim encoder_ffn_dim
        ffn_hidden_size intermediate_size_mlp dim_ff feed_forward_size mamba_d_ssm
        dense_intermediate_size mlp_dim""",
    64: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank
        o_lora_rank""",
    WIDTH // HEADS: """head_dim d_head dim_head kv_channels global_head_dim qk_rope_head_dim
        qk_nope_head_dim v_head_dim index_head_dim linear_key_head_dim linear_value_head_dim
        hidden_size_per_layer_input attention_head_size mamba_d_head mamba_head_dim swa_head_dim""",
    16: "rotary_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    HEADS: """num_attention_heads n_head n_heads num_heads decoder_attention_heads
        encoder_attention_heads num_key_value_heads kv_n_heads index_n_heads linear_num_key_heads
        linear_num_value_heads""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads""",
    2: "num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
# What the rules above get wrong.
ZAMBA = {
    "layers_block_type": ["mamba", "hybrid", "hybrid"],
    "attention_hidden_size": 2 * WIDTH,
    "attention_head_dim": 64,
    "use_mamba_kernels": False,
}
EXCEPTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": HEADS, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {
            "hidden_size": 64,
            "ffn_hidden_size": WIDTH,
            "moe_num_experts": 8,
            "moe_top_k": 2,
        },
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"]},
    "hrm_text": {"num_layers_per_stack": None},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "ministral": {"head_dim": 32},
    "zamba": ZAMBA,
    "zamba2": ZAMBA | {"mamba_headdim": 32, "hybrid_layer_ids": [1, 2]},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": HEADS},
    "reformer": {"axial_pos_embds_dim": [64, 64]},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(options):
    """The same options, for each config that is nested in them too."""
    layers = options.get("num_hidden_layers") or options.get("num_layers")
    small = {}
    for name, value in options.items():
        if isinstance(value, dict):
            small[name] = _shrunk(value)
        elif name in SIZE_OF and type(value) is int:
            small[name] = SIZE_OF[name]
        elif isinstance(value, list) and len(value) == layers:  # an entry for each layer
            kinds = [entry for i, entry in enumerate(value) if entry not in value[:i]]
            small[name] = [SIZE_OF.get(name, kinds[i % len(kinds)]) for i in range(LAYERS)]
        elif str(name).endswith("token_id") and type(value) is int:
            small[name] = min(value, 2)
        else:
            small[name] = value
    return small


def config_of(family):
    default = transformers.AutoConfig.for_model(family)
    options = _shrunk(default.to_dict()) | copy.deepcopy(EXCEPTIONS.get(family, {}))
    options.pop("qk_head_dim", None)  # it is derived
    if "is_decoder" in options:
        options["is_decoder"] = True
    return type(default).from_dict(options)


def tiny_model(family):
    """Raises an error if the family's default config cannot be made small by these rules."""
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config_of(family)).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config_of(family), dtype="float32").eval()
