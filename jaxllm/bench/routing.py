"""How evenly a mixture's tokens choose. Those that crowd onto a few experts would flatter any engine."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float32, Int

from jaxllm.engine.outputs import Completion
from jaxllm.llm import LLM
from jaxllm.model.experts import Router, expected_experts
from jaxllm.model.replay import routes_shape
from jaxllm.model.transformer import Model
from jaxllm.scoring import score

_MOST_STEPS = 32  # That are counted, spread evenly over the call.


def measure_routing(llm: LLM, completions: Sequence[Completion]) -> dict[str, float]:
    """Means over the layers and steps of the call that gave these, from another pass over its tokens.

    Its steps are taken to be those that decode a full batch, or if there are none, a prompt's first chunk.
    """
    _, top_k, experts = routes_shape(llm.model.layers, "bench")
    batch = completions[: llm.limits.max_batch]
    decoded, prompt = min(len(each.tokens) for each in batch) - 1, min(len(c.prompt_tokens) for c in batch)
    if decoded:
        rows = [each.prompt_tokens[-prompt:] + each.tokens[:decoded] for each in batch]
        steps = np.stack([_routes(llm.model, row)[prompt :: -(-decoded // _MOST_STEPS)] for row in rows], 1)
    else:
        steps = _routes(llm.model, batch[0].prompt_tokens[: llm.limits.max_batch_tokens])[None]
    by_layer = steps.transpose(2, 0, 1, 3).reshape(-1, len(steps), steps.shape[1] * top_k)
    counts = np.apply_along_axis(np.bincount, -1, by_layer, minlength=experts)
    return {
        "experts_touched": float((counts > 0).sum(-1).mean()),
        "experts_if_uniform": expected_experts(experts, top_k, steps.shape[1]),
        "busiest_share": float(counts.sum(1).max(-1).mean() / by_layer[0].size),
    }


def _routes(model: Model, tokens: list[int]) -> Int[np.ndarray, "length layers top_k"]:
    """A row at a time, which needs no more memory than the engine leaves for a step."""
    return np.asarray(score(model, np.array([tokens]), return_routes=True)[1])[0]


def skewed(model: Model, busiest: float) -> Model:
    """Random weights whose experts' popularity follows a power law, with this share for the first."""
    _, top_k, experts = routes_shape(model.layers, "a skewed workload")
    rng, bias = np.random.default_rng(0), _power_law(experts, top_k, busiest)

    def biased(part: Any) -> Any:
        if not isinstance(part, Router):
            return part
        return part.replace(bias=jax.device_put(rng.permutation(bias), model.placement.sharding()))

    return jax.tree.map(biased, model, is_leaf=lambda part: isinstance(part, Router))


def _power_law(experts: int, top_k: int, busiest: float) -> Float32[np.ndarray, " experts"]:
    """A router's bias, found by bisection. A random router's logits are standard normal."""
    logits = np.random.default_rng(0).standard_normal((4096, experts))
    by_rank, low, high = -np.log(np.arange(1, experts + 1)), 0.0, 8.0
    for _ in range(12):
        biased = logits + (exponent := (low + high) / 2) * by_rank
        share = ((biased > biased[:, :1]).sum(1) < top_k).mean() / top_k
        low, high = (exponent, high) if share < busiest else (low, exponent)
    return (low * by_rank).astype(np.float32)
