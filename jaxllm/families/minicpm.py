"""MiniCPM and FM9G (Jiuge): a Llama with factors on its embedding, its branches and its logits."""

import math

from jaxllm.families.builders import attention, mlp, rms_norm
from jaxllm.families.family import Family, register_family
from jaxllm.model.block import Block, ScaledBlock
from jaxllm.model.config import Settings

SCALES = {"scale_emb": 1, "scale_depth": 1, "dim_model_base": 1}


def _is_scaled(s: Settings) -> bool:
    return s["model_type"] != "fm9g7b" or bool(s.keys() & SCALES)


def block(s: Settings, index: int) -> Block:
    parts = rms_norm(s), attention(s, bias=s["attention_bias"]), rms_norm(s), mlp(s)
    if not _is_scaled(s):
        return Block(*parts)
    return ScaledBlock(*parts, s["scale_depth"] / math.sqrt(s["num_hidden_layers"]))


def config(s: Settings) -> Settings:
    if not _is_scaled(s):
        return {}
    return {"embedding_scale": s["scale_emb"], "logit_scale": s["dim_model_base"] / s["hidden_size"]}


register_family("minicpm", Family(block, {"tie_word_embeddings": True, **SCALES}, config=config))
register_family("fm9g", Family(block, {"tie_word_embeddings": True}, config=config))
register_family("fm9g7b", Family(block, config=config))
