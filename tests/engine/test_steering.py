"""`LLM(hook=)`, judged by the pure functions with the same hook and by weights that steer alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import on_mesh

import jaxllm
from engine import tiny
from jaxllm.model.hooks import RowState
from jaxllm.model.hooks.steering import steering

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 8}
DIRECTION = np.random.default_rng(0).normal(size=128).astype(np.float32)


def steer(direction, layer, x, positions):
    return x + direction if layer == 0 else x, direction


def with_bias(model):
    first, *rest = model.layers
    ffn = first.ffn.replace(down=first.ffn.down.replace(bias=DIRECTION))
    return model.replace(layers=(first.replace(ffn=ffn), *rest))


def test_only_the_layers_that_a_hook_changes_are_wrapped():
    model = tiny.model()
    steered = steering(steer, DIRECTION, model)(model)
    assert steered.layers[1] is model.layers[1]
    (tokens,) = tiny.prompts(20)
    np.testing.assert_allclose(tiny.logits(tokens, steered), tiny.logits(tokens, with_bias(model)), atol=1e-4)


def engine(source=None, **options):
    return tiny.engine(source, hook=steer, hook_state=DIRECTION, **options)


def test_steering_holds_through_the_prefix_cache_an_update_and_a_release():
    llm, model, prompts = engine(), tiny.model(), tiny.prompts(40, 5)
    tiny.assert_right(llm.generate(prompts, **GREEDY), source=with_bias(model))
    again = llm.generate(prompts, **GREEDY)
    assert again[0].cached_tokens == 32
    tiny.assert_right(again, source=with_bias(model))
    assert jax.tree.structure(llm.model) == jax.tree.structure(model)

    trained = jax.tree.map(lambda weight: weight * 1.1, model)
    llm.release()
    llm.update(trained)
    tiny.assert_right(llm.generate(prompts, **GREEDY), source=with_bias(trained))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "sizes"), [("llama3-rope", (2, 2)), ("mixtral", (1, 1, 2))], ids=str)
def test_hooks_at_every_place_give_what_generate_gives(name, sizes):
    def wave(strength, layer, x, positions):
        change = jax.nn.relu(jnp.cos(positions[..., None] + jnp.arange(x.shape[-1]) + layer))
        return x * (1 + strength * change), strength

    places = ["embedding", "mixer", "activations", "ffn", "block", *["router"] * (name == "mixtral")]
    hook, (prompt,) = {"hook": dict.fromkeys(places, wave), "hook_state": 0.5}, tiny.prompts(40)
    out, _ = jaxllm.generate(on_mesh(name), [prompt], None, jax.random.key(0), **GREEDY, **hook)
    (completion,) = tiny.engine(on_mesh(name, sizes), **hook).generate([prompt], **GREEDY)
    assert completion.tokens == out.tokens[0].tolist()
    np.testing.assert_allclose(completion.logprobs, out.logprobs[0], atol=1e-4)


@pytest.mark.slow
def test_a_requests_adapter_is_steered_too():
    trainable, frozen = jaxllm.split(jaxllm.add_lora(tiny.model(), jax.random.key(0), 4))
    adapted = jaxllm.combine(jax.tree.map(lambda factor: factor + 0.02, trainable), frozen)
    sampling = [jaxllm.Sampling(adapter=name, **GREEDY) for name in ("a", None)]
    completions = engine(adapters={"a": adapted}).generate(tiny.prompts(9, 9), sampling=sampling)
    for completion, source in zip(completions, (adapted, tiny.model()), strict=True):
        tiny.assert_right([completion], source=with_bias(source))


@pytest.mark.slow
def test_drafts_of_an_unsteered_model_are_verified_by_the_steered_one():
    llm = engine(speculate=tiny.model())
    tiny.assert_right(llm.generate(tiny.prompts(9), **GREEDY), source=with_bias(tiny.model()))


@pytest.mark.slow
def test_the_hook_and_its_state_stay_as_they_were_when_the_llm_was_made():
    def hook(direction, layer, x, positions):
        return steer(strength * direction, layer, x, positions)[0], direction

    strength, direction = 1, DIRECTION.copy()
    llm = tiny.engine(hook=hook, hook_state=direction)
    strength, direction[:] = 5, 0
    tiny.assert_right(llm.generate(tiny.prompts(9), **GREEDY), source=with_bias(tiny.model()))


def test_what_an_engine_cannot_do_is_named():
    for hook, state, message in (
        (lambda state, layer, x, positions: (x, state + 1), 0, "must return its state unchanged"),
        ({"probabilities": steer}, DIRECTION, "'probabilities' needs whole sequences"),
        (steer, RowState(rows=np.zeros(4)), "can have no rows"),
        (None, DIRECTION, "hook must be a function"),
    ):
        with pytest.raises(ValueError, match=message):
            tiny.engine(hook=hook, hook_state=state)


@pytest.mark.parametrize("on_the_mesh", [False, True])
def test_arrays_that_the_hook_closes_over_are_copied(on_the_mesh):
    model, tokens = on_mesh("qwen3", (1, 2)), [[5, 6, 7, 8]]
    direction = jaxllm.hidden(model, tokens).mean((0, 1))
    direction = direction if on_the_mesh else np.array(direction)

    def add_direction(state, layer, x, positions):
        return x + direction, state

    desired = np.array(jaxllm.score(model, tokens, hook=add_direction)[0])
    llm = jaxllm.LLM(model, hook=add_direction, max_len=16, progress=False)
    direction.delete() if on_the_mesh else direction.fill(0)
    np.testing.assert_allclose(llm.score(tokens), desired, atol=1e-4)
