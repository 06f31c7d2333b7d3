"""Reading and steering the residual stream."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import CHECKPOINTS, on_mesh
from engine import tiny

import jaxllm

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
TOKENS, LENGTHS = np.random.default_rng(0).integers(256, size=(2, 10)), np.array([10, 4])
DIRECTION = np.random.default_rng(1).normal(size=128).astype(np.float32)
MESHES = pytest.mark.parametrize("sizes", [(1, 1), (2, 2)], ids="{0[0]}x{0[1]}".format)


load = functools.partial(on_mesh, "llama3-rope")


def with_bias(vector):
    """Steering after the first block, by another route."""
    model = load()
    first, *rest = model.layers
    ffn = first.ffn.replace(down=first.ffn.down.replace(bias=vector))
    return model.replace(layers=(first.replace(ffn=ffn), *rest))


def steer_and_count(state, layer, x, positions):
    vector, seen = state
    return x + vector * (layer == 0), (vector, seen + (positions >= 0).sum())


def assert_same(actual, desired):
    np.testing.assert_allclose(actual, desired, atol=1e-4, rtol=0, equal_nan=False)


@MESHES
def test_a_hook_reads_the_same_stream_with_and_without_a_cache(sizes):
    def record(streams, layer, x, positions):
        rows = jnp.arange(len(x))[:, None]
        return x, streams.at[layer, rows, positions].set(x, mode="drop", wrap_negative_indices=False)

    model, empty = load(sizes), {"hook": record, "hook_state": np.zeros((2, 2, 10, 128), np.float32)}
    logits, streams = jax.device_get(jaxllm.forward(model, TOKENS, **empty))
    last = streams[-1] / np.sqrt((streams[-1] ** 2).mean(-1, keepdims=True) + model.final_norm.eps)
    assert_same(logits, (last * np.asarray(model.final_norm.scale)) @ np.asarray(model.head.weight).T)

    _, cache, state = jaxllm.prefill(model, jaxllm.init_cache(model, 2, 16), TOKENS, [9, 4], **empty)
    *_, state = jaxllm.decode(model, cache, TOKENS[:, 9], active=[True, False], hook=record, hook_state=state)
    assert_same(state, streams * (np.arange(10) < LENGTHS[:, None])[..., None])


@MESHES
def test_steering_during_generation_equals_a_bias(sizes):
    options = {"max_tokens": 8, "n": 2, "temperature": 0}
    unstopped = jaxllm.generate(with_bias(DIRECTION), TOKENS, LENGTHS, KEY, **options)
    options["stop_token_ids"] = [int(unstopped.tokens[0, 1])]  # One replica is done before the other.
    desired = jaxllm.generate(with_bias(DIRECTION), TOKENS, LENGTHS, KEY, **options)
    hook = {"hook": steer_and_count, "hook_state": (DIRECTION, 0)}
    out, (_, seen) = jaxllm.generate(load(sizes), TOKENS, LENGTHS, KEY, **options, **hook)
    assert out.tokens.tolist() == desired.tokens.tolist() and len(set(out.lengths.tolist())) > 1
    assert_same(out.logprobs, desired.logprobs)
    assert seen == 2 * (LENGTHS.sum() + (np.asarray(out.lengths) - 1).sum())


@MESHES
def test_a_gradient_reaches_what_a_hook_closes_over(sizes):
    def steered(vector):
        def hook(total, layer, x, positions):
            return x + vector * (layer == 0), total + x.mean() * (layer == 1)

        scores, mean = jaxllm.score(load(sizes), TOKENS, LENGTHS, hook=hook, hook_state=0.0)
        return scores.sum() + mean

    def biased(vector):
        def hook(total, layer, x, positions):
            return x, x.mean()

        scores, mean = jaxllm.score(with_bias(vector), TOKENS, LENGTHS, hook=hook, hook_state=0.0)
        return scores.sum() + mean

    assert_same(*(jax.jit(jax.grad(function))(DIRECTION) for function in (steered, biased)))


def test_generate_takes_no_gradient_from_what_a_hook_closes_over():
    def total(vector):
        def hook(seen, layer, x, positions):
            return x + vector, seen + vector.sum()

        out, seen = jaxllm.generate(load(), TOKENS, LENGTHS, KEY, max_tokens=2, hook=hook, hook_state=0.0)
        return out.logprobs.sum() + seen

    assert jax.eval_shape(jax.grad(total), DIRECTION).shape == DIRECTION.shape


@dataclasses.dataclass
class Steer:
    vector: np.ndarray

    def __call__(self, state, layer, x, positions):
        return x + self.vector * (layer == 0), state


def through(name, model, **hook):
    """The function's first result."""
    if name == "generate":
        out = jaxllm.generate(model, TOKENS, LENGTHS, KEY, max_tokens=2, temperature=0, **hook)
        return (out[0] if hook else out).logprobs
    if name == "prefill":
        return jaxllm.prefill(model, jaxllm.init_cache(model, 2, 16), TOKENS, LENGTHS, **hook)[0]
    out = jaxllm.score(model, TOKENS, LENGTHS, **hook)
    return out[0] if hook else out


@pytest.mark.parametrize("name", ["score", "prefill", "generate"])
def test_a_call_sees_the_hook_as_it_is_now_and_an_unchanged_one_compiles_nothing(name):
    def steer(state, layer, x, positions):
        return x + alpha * jax.nn.relu(DIRECTION) * (layer == 0), state

    for alpha in (0, 1, 5):
        desired = through(name, with_bias(alpha * np.maximum(DIRECTION, 0)))
        assert_same(through(name, load(), hook=steer), desired)
    with tiny.no_compilation():
        assert_same(through(name, load(), hook=steer), desired)
        assert_same(through(name, load(), hook=lambda *given: steer(*given)), desired)


def test_an_objects_arrays_may_be_replaced_or_changed_in_place():
    hook = Steer(DIRECTION.copy())
    for change in (
        lambda: None,
        lambda: hook.vector.fill(0.5),
        lambda: setattr(hook, "vector", jnp.ones(128)),
    ):
        change()
        assert_same(through("score", load(), hook=hook), through("score", with_bias(np.array(hook.vector))))


def test_a_callback_reaches_the_objects_that_the_hook_has_now_and_may_change_them_freely():
    def watch(state, layer, x, positions):
        def add(_):
            nonlocal calls
            calls += 1
            totals[place] += 1

        place = (0, layer)
        jax.debug.callback(seen.append, x.sum())
        jax.debug.callback(add, x.sum())
        return x, state

    calls, totals = 0, np.zeros((1, 2))
    for _ in range(2):
        seen = []
        jax.block_until_ready(through("score", load(), hook=watch))
        with tiny.no_compilation():
            jax.block_until_ready(through("score", load(), hook=watch))
        assert len(seen) == 4
    assert (calls, totals.tolist()) == (8, [[4, 4]])


def test_a_custom_derivative_is_the_one_that_the_hook_has_now():
    scaled, settings = jax.custom_vjp(lambda x: x), {"strength": 1.0}
    scaled.defvjp(lambda x: (x, None), lambda _, cotangent: (settings["strength"] * cotangent,))

    def steer(vector, layer, x, positions):
        return x + scaled(vector), vector

    gradient = jax.grad(lambda vector: through("score", load(), hook=steer, hook_state=vector).sum())
    first, settings["strength"] = gradient(DIRECTION), -2.0
    assert_same(gradient(DIRECTION), -2 * first)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_closing_over_an_array_on_explicit_axes_is_explained():
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])
    model = jaxllm.load(CHECKPOINTS / "llama3-rope", mesh=mesh, dtype="float32")
    with pytest.raises(ValueError, match="pass that array in hook_state"):
        jaxllm.forward(model, TOKENS, hook=Steer(model.final_norm.scale))


def test_a_hook_that_is_not_one_is_named():
    for hook, message in (
        (None, "hook must be a function"),
        (lambda state, layer, x, positions: x, r"must return \(x, state\)"),
        (lambda state, layer, x, positions: (x[:, 0], state), r"but returned \(2, 128\)"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxllm.forward(load(), TOKENS, hook=hook, hook_state=0)
