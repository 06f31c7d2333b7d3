"""Sharded language-model inference for JAX."""

from jaxllm.cache.rows import init_cache
from jaxllm.checkpoint.configuration import read_config
from jaxllm.checkpoint.loading import init, load, load_adapter
from jaxllm.checkpoint.saving import save
from jaxllm.engine.options import Sampling
from jaxllm.engine.outputs import Completion
from jaxllm.families import register_family
from jaxllm.generation import generate
from jaxllm.llm import LLM
from jaxllm.lora import add_lora, combine, merge_lora, split
from jaxllm.model.hooks import RowState
from jaxllm.model.placement import make_mesh
from jaxllm.model.resharding import reshard
from jaxllm.model.vocabulary import resize_vocabulary
from jaxllm.quantization.quantizing import quantize
from jaxllm.report import info
from jaxllm.sampling import sample
from jaxllm.scoring import embed, forward, hidden, map_logits, score, unembed
from jaxllm.steps import decode, prefill

__all__ = [
    "LLM",
    "Completion",
    "RowState",
    "Sampling",
    "add_lora",
    "combine",
    "decode",
    "embed",
    "forward",
    "generate",
    "hidden",
    "info",
    "init",
    "init_cache",
    "load",
    "load_adapter",
    "make_mesh",
    "map_logits",
    "merge_lora",
    "prefill",
    "quantize",
    "read_config",
    "register_family",
    "reshard",
    "resize_vocabulary",
    "sample",
    "save",
    "score",
    "split",
    "unembed",
]
