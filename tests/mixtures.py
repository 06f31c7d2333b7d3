"""A tiny random mixture of experts, and its routes worked out in float64 by a part of the tests' own."""

import functools

import jax
import numpy as np

import jaxllm
from jaxllm.model.experts import Experts

LAYERS, EXPERTS, TOP_K = 2, 8, 2
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
    "norm_topk_prob": True,
    "max_position_embeddings": 256,
}


@functools.cache
def model(mesh=None, **changes):
    return jaxllm.init(CONFIG | changes, jax.random.key(0), dtype="float32", mesh=mesh)


_SEEN = []


class Watched(Experts):
    def __call__(self, x, context):
        jax.debug.callback(lambda *arrays: _SEEN.append(arrays), x, self.router.weight, ordered=True)
        return super().__call__(x, context)


def expected_routes(tokens, source=None, padded=128):
    """[length, layers, top_k], from what each layer's experts read in the pass that has no cache."""
    source = source or model()
    layers = [
        layer.replace(ffn=Watched(**vars(layer.ffn))) if isinstance(layer.ffn, Experts) else layer
        for layer in source.layers
    ]
    _SEEN.clear()
    jaxllm.forward(
        source.replace(layers=layers), np.pad(tokens, (0, padded - len(tokens)))[None], remat=False
    )
    jax.effects_barrier()
    logits = np.stack([np.asarray(x, np.float64) @ np.asarray(weight).T for x, weight in _SEEN], 1)
    return np.argsort(-logits)[: len(tokens), :, :TOP_K]


def assert_routes(routes, tokens, source=None):
    """Those of a generated sequence, whose last token never passed through the layers."""
    np.testing.assert_array_equal(routes[: len(tokens) - 1], expected_routes(tokens, source)[:-1])
    assert (routes[len(tokens) - 1 :] == -1).all()


def with_trained_adapters(model, rank=4, **options):
    trainable, frozen = jaxllm.split(jaxllm.add_lora(model, jax.random.key(0), rank, alpha=6, **options))
    rng = np.random.default_rng(0)
    return jaxllm.combine(jax.tree.map(lambda x: x + rng.normal(0, 0.05, x.shape), trainable), frozen)
