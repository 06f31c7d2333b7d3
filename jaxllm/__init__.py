"""Sharded language-model inference for JAX."""

from jaxllm.cache import init_cache
from jaxllm.generation import generate
from jaxllm.model.placement import make_mesh
from jaxllm.sampling import sample
from jaxllm.steps import decode, forward, prefill

__all__ = ["decode", "forward", "generate", "init_cache", "make_mesh", "prefill", "sample"]
