"""Has transformers write a small checkpoint of each of these families, with its logprobs. Needs PyTorch."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

CHECKPOINTS = Path(__file__).parent / "checkpoints"
SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 16}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
EXPERTS = GROUPED | {"hidden_size": 64, "intermediate_size": 64, "num_experts_per_tok": 2}
GEMMA4 = GROUPED | {"hidden_size": 64, "intermediate_size": 32, "head_dim": 16, "global_head_dim": 32}
GEMMA4 |= {"sliding_window": 12, "final_logit_softcapping": 10.0}
CONFIGS = {
    "qwen3_5": transformers.Qwen3_5TextConfig(
        **GROUPED | {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 3},
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        head_dim=32,
        linear_num_key_heads=4,
        linear_num_value_heads=8,
        linear_key_head_dim=8,
        linear_value_head_dim=16,
        tie_word_embeddings=True,
    ),
    "gemma4-shared": transformers.Gemma4TextConfig(
        **GEMMA4 | {"num_hidden_layers": 5},
        layer_types=[f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        vocab_size_per_layer_input=256,
        hidden_size_per_layer_input=8,
    ),
    "gemma4-unified": transformers.Gemma4UnifiedTextConfig(
        **GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1
    ),
    "gpt-neox": transformers.GPTNeoXConfig(**SIZES),
    "smollm3": transformers.SmolLM3Config(
        **GROUPED, no_rope_layer_interval=2, use_sliding_window=True, sliding_window=12
    ),
    "olmo3": transformers.Olmo3Config(**GROUPED, **ALTERNATING, rope_scaling=dict(YARN)),
    "ministral": transformers.MinistralConfig(**GROUPED, **ALTERNATING, head_dim=32),
    "mistral3": transformers.Mistral3Config(
        text_config=GROUPED
        | {
            "model_type": "ministral3",
            "head_dim": 32,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        },
        vision_config=VISION | {"model_type": "pixtral", "patch_size": 2, "image_size": 4},
        image_token_index=3,
    ),
    "qwen3-moe": transformers.Qwen3MoeConfig(
        **EXPERTS | {"num_hidden_layers": 3, "num_experts_per_tok": 3},
        head_dim=32,
        num_experts=8,
        moe_intermediate_size=32,
        mlp_only_layers=[1],
        norm_topk_prob=True,
    ),
    "qwen2-moe": transformers.Qwen2MoeConfig(
        **EXPERTS | {"num_hidden_layers": 4},
        num_experts=6,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=96,
        decoder_sparse_step=2,
        use_sliding_window=True,
        sliding_window=12,
    ),
    "mixtral": transformers.MixtralConfig(**EXPERTS, num_local_experts=4, sliding_window=12),
    "granite-moe": transformers.GraniteMoeConfig(
        **EXPERTS,
        num_local_experts=4,
        embedding_multiplier=3.0,
        attention_multiplier=0.4,
        residual_multiplier=0.6,
        logits_scaling=0.7,
        tie_word_embeddings=True,
    ),
    # A limit of 7 would never be reached.
    "gpt-oss": transformers.GptOssConfig(
        **EXPERTS | {"intermediate_size": 96},
        head_dim=16,
        num_local_experts=4,
        sliding_window=12,
        swiglu_limit=1.5,
    ),
}


def record(name, config):
    torch.manual_seed(0)
    wrapped = hasattr(config, "text_config")
    kind = transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.bfloat16)
    for key, weight in model.named_parameters():  # Lively, with norms and biases that would show if mixed up.
        centre = weight.ndim == 1 and key.endswith("weight")
        weight.normal_(float(centre), 0.2 if weight.ndim == 1 else weight.shape[-1] ** -0.5)
    for key, weight in model.state_dict().items():
        if key.endswith("layer_scalar"):
            weight.uniform_(0.5, 1.5)
        elif key.endswith("A_log"):  # From heads that remember for long to ones that soon forget.
            weight.copy_(torch.linspace(-5, 2, len(weight)))
        elif key.endswith("norm.weight") and name == "qwen3_5" and "linear_attn" not in key:
            weight -= 1  # It multiplies by 1 + weight.
        elif key.endswith("_norm.weight") and name.startswith("gemma4") and "self_attn" in key:
            weight *= 0.5  # Its scores are not scaled.
    model.save_pretrained(
        CHECKPOINTS / name, save_original_format=name != "qwen3-moe"
    )  # That one is stacked.
    model = kind.from_pretrained(CHECKPOINTS / name, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.randint(4, 256, (48,))
    logprobs = model(input_ids=tokens[None]).logits[0].log_softmax(-1)
    np.savez(CHECKPOINTS / name / "expected.npz", tokens=tokens.int().numpy(), logprobs=logprobs.numpy())


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CONFIGS:
        record(name, CONFIGS[name])
