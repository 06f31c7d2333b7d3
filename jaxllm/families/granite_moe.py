"""Granite's mixtures of experts, with factors on the embedding, the scores, the branches and the logits."""

from jaxllm.families.builders import attention, experts, rms_norm
from jaxllm.families.family import Family, register_family
from jaxllm.model.block import ScaledBlock
from jaxllm.model.config import Settings


def block(s: Settings, index: int) -> ScaledBlock:
    mixer = attention(s, bias=s["attention_bias"], scale=s["attention_multiplier"])
    return ScaledBlock(rms_norm(s), mixer, rms_norm(s), experts(s), s["residual_multiplier"])


def config(s: Settings) -> Settings:
    return {"embedding_scale": s["embedding_multiplier"], "logit_scale": 1 / s["logits_scaling"]}


FACTORS = "embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"
STACK_NAMES = {
    **dict.fromkeys(("ffn.gate", "ffn.up"), "block_sparse_moe.input_linear.weight"),
    "ffn.down": "block_sparse_moe.output_linear.weight",
}
# What transformers 5 calls them in memory.
RENAMES = {
    r"\.experts\.gate_up_proj$": ".input_linear.weight",
    r"\.experts\.down_proj$": ".output_linear.weight",
    r"\.router\.weight$": ".router.layer.weight",
}

register_family(
    "granitemoe",
    Family(
        block,
        {"num_experts": 8, "num_experts_per_tok": 2, **dict.fromkeys(FACTORS, 1.0)},
        names={"ffn.router": "block_sparse_moe.router.layer"},
        expert_names={f"ffn.{x}": f"block_sparse_moe.experts.{{}}.{x}_proj" for x in ("gate", "up", "down")},
        stack_names=STACK_NAMES,
        renames=RENAMES,
        config=config,
        stacked=True,
        experts_module="block_sparse_moe.experts",
    ),
)
