"""Sampling inside a training step, and a trainer that takes turns with an engine."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine import tiny

import jaxllm

KEY = jax.random.key(0)
PROMPTS, LENGTHS = np.random.default_rng(0).integers(3, 256, (2, 70)), np.array([70, 9])


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_training_step_samples_with_the_logprobs_that_it_then_differentiates():
    def loss(trainable, frozen, key):
        model = jaxllm.combine(trainable, frozen)
        out = jaxllm.generate(model, PROMPTS, LENGTHS, key, max_tokens=6, n=4, stop_token_ids=range(30))
        starts = LENGTHS.repeat(4)
        scores = jaxllm.score(model, out.sequences, starts + out.lengths)
        trainers = jnp.take_along_axis(scores, starts[:, None] - 1 + jnp.arange(6), axis=1)
        return -jnp.exp(trainers - out.sampling_logprobs).sum(), (out, trainers)

    base = jaxllm.load(tiny.CHECKPOINT, dtype="float32", mesh=jaxllm.make_mesh(2, 2), quantize="int4")
    trainable, frozen = jaxllm.split(jaxllm.add_lora(base, KEY, rank=2))
    step = jax.jit(jax.grad(loss, has_aux=True))
    for key in jax.random.split(KEY, 2):
        gradients, (out, trainers) = step(trainable, frozen, key)
        np.testing.assert_allclose(trainers, out.logprobs, atol=1e-4, rtol=0)
        assert out.stopped.any() and np.abs(gradients.layers[0].mixer.q.lora.b).max() > 0
        trainable = jax.tree.map(lambda array, gradient: array - 0.01 * gradient, trainable, gradients)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_trainer_that_donates_its_weights_takes_turns_with_an_engine():
    mesh = jaxllm.make_mesh(model=2)

    @functools.partial(jax.jit, donate_argnums=0)
    def train(model):
        gradients = jax.grad(lambda model: jaxllm.score(model, PROMPTS).mean())(model)
        model = jax.tree.map(jnp.add, model, gradients)
        whole = jax.NamedSharding(mesh, jax.P())
        return model.replace(embedding=jax.lax.with_sharding_constraint(model.embedding, whole))

    model = jaxllm.load(tiny.CHECKPOINT, dtype="float32", mesh=mesh)
    llm, prompts = tiny.engine(model), tiny.prompts(20)
    (before,) = llm.generate(prompts, max_tokens=2, temperature=0)
    compiled = llm.stats.programs_compiled
    llm.release()
    trained = train(model)
    with pytest.raises(ValueError, match="was donated"):
        llm.update(model)
    llm.update(trained)
    (after,) = llm.generate(prompts, max_tokens=2, temperature=0)
    assert after.logprobs != before.logprobs and llm.stats.programs_compiled == compiled
    tiny.assert_right([after], source=trained)

    copy = jax.device_put(trained, may_alias=False)
    trained.final_norm.scale.delete()  # As a step does that no release() came before.
    with pytest.raises(ValueError, match="was donated"):
        llm.generate(prompts, max_tokens=2, temperature=0)
    llm.update(copy)
    assert llm.generate(prompts, max_tokens=2, temperature=0)[0].logprobs == after.logprobs


def test_donated_master_weights_are_named_before_they_are_rounded():
    model = jaxllm.load(tiny.CHECKPOINT, dtype="bfloat16", param_dtype="float32")
    llm = tiny.engine(model)
    model.embedding.delete()
    for call in (llm.update, tiny.engine):
        with pytest.raises(ValueError, match=r"model\.embedding was donated"):
            call(model)
