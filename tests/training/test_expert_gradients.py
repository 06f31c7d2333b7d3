"""Mixtures of experts under `jax.grad`: the values, and a cost that follows the chosen experts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import DATA, SPARSE_GRADIENTS, gradient_tokens, on_mesh, probed_leaves, settings_of

import jaxllm

pytestmark = pytest.mark.slow


def loss(model, tokens):
    return jaxllm.score(model, tokens).mean()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *((name, (1, 1)) for name in SPARSE_GRADIENTS),
        ("qwen3-moe", (1, 1, 4)),
        ("qwen2-moe", (1, 2)),
        ("gpt-oss", (2, 2, 2)),
    ],
    ids=str,
)
def test_gradients_equal_pytorchs(name, sizes):
    """The meshes are of data by model by expert devices."""
    ours = probed_leaves(jax.jit(jax.grad(loss))(on_mesh(name, sizes), gradient_tokens(name)))
    with np.load(DATA / "expert_gradients.npz") as recorded:
        assert {name + path for path in ours} == {key for key in recorded if key.startswith(name)}
        for path, gradient in ours.items():
            theirs = recorded[name + path]
            assert np.abs(gradient - theirs).max() < 1e-4 * np.abs(theirs).max(), path


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("tokens", [2, 1024])
def test_an_adapters_gradient_costs_little_more_with_eight_times_the_experts(tokens, quantize):
    def costs(experts):
        settings = settings_of("qwen3-moe") | {
            "num_local_experts": experts,
            "max_position_embeddings": tokens,
        }
        settings |= {"hidden_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": 1}

        def adapted(key):
            return jaxllm.add_lora(
                jaxllm.init(settings, key, dtype="float32", quantize=quantize), key, rank=2
            )

        adapters, frozen = jaxllm.split(jax.eval_shape(adapted, jax.random.key(0)))
        run = jax.jit(jax.grad(lambda adapters, frozen, ids: loss(jaxllm.combine(adapters, frozen), ids)))
        compiled = run.lower(adapters, frozen, jax.ShapeDtypeStruct((1, tokens), jnp.int32)).compile()
        return compiled.cost_analysis()["flops"], compiled.memory_analysis()

    (few_flops, few), (many_flops, many) = costs(8), costs(64)
    assert many_flops < 1.25 * few_flops
    # Every expert has an adapter, whose gradient is summed in a temporary array.
    assert many.temp_size_in_bytes < 1.1 * few.temp_size_in_bytes + many.output_size_in_bytes
