"""A block's projections as a chain give what they give one by one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.model import fusion

# No other test has these sizes, so none finds a block that was traced here.
SHAPE = {
    "hidden_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "vocab_size": 50,
}
KEY, TOKENS = jax.random.key(0), np.random.default_rng(0).integers(50, size=(2, 4))


@pytest.fixture
def chain_lengths(monkeypatch):
    """Makes every back end take chains."""
    lengths, chain = [], fusion.chain
    monkeypatch.setattr(fusion, "takes_one_launch", lambda *_: True)
    monkeypatch.setattr(
        fusion, "chain", lambda x, links, **k: lengths.append(len(links)) or chain(x, links, **k)
    )
    return lengths


def disturbed(model):
    """Norms start at one and biases at zero, where mixing them up would not show."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda a: a + rng.normal(0, 0.2, a.shape) if a.ndim == 1 else a, model)


def assert_as_with_a_hook(model):
    one_by_one, _ = jaxllm.forward(model, TOKENS, hook=lambda state, layer, x, positions: (x, state))
    np.testing.assert_allclose(jaxllm.forward(model, TOKENS), one_by_one, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("shards", "length"), [(1, 4), (2, 2)])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_chain_reaches_the_next_attention_or_all_reduce(family, shards, length, chain_lengths):
    if jax.device_count() < shards:
        pytest.skip("needs two devices")
    mesh = jaxllm.make_mesh(model=shards)
    assert_as_with_a_hook(
        disturbed(jaxllm.init({**SHAPE, "model_type": family}, KEY, mesh=mesh, dtype="float32"))
    )
    assert set(chain_lengths) == {length}


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "llama", "mlp_bias": True},
        {"model_type": "llama", "attention_bias": True},
        {"model_type": "gemma2"},
        {"model_type": "minicpm", "scale_depth": 1.4},
    ],
    ids=["mlp bias", "attention bias", "branch norms", "branch scale"],
)
def test_what_a_chain_cannot_do_is_left_to_the_block(settings, chain_lengths):
    assert_as_with_a_hook(disturbed(jaxllm.init({**SHAPE, **settings}, KEY, dtype="float32")))
    assert not chain_lengths


@pytest.mark.parametrize("target", ["q", "o", "up", "down"])
def test_adapters_are_left_to_the_block(target, chain_lengths):
    model = jaxllm.init({**SHAPE, "model_type": "llama"}, KEY, dtype="float32")
    jaxllm.forward(jaxllm.add_lora(model, KEY, targets=[target]), TOKENS)
    assert not chain_lengths


@pytest.mark.parametrize(
    ("part", "extra"),
    [("q", "bias"), ("k", "order"), ("down", "order"), ("mlp_norm", "bias"), ("attention_norm", "bias")],
)
def test_a_lone_bias_an_order_of_inputs_or_a_layer_norm_is_left_to_the_block(part, extra, chain_lengths):
    def changed(layer):
        node = getattr(layer, part)
        sizes = node.scale.shape if "norm" in part else node.weight.shape
        value = np.arange(sizes[1])[::-1] if extra == "order" else np.ones(sizes[0], np.float32)
        return layer.replace(**{part: node.replace(**{extra: jnp.asarray(value)})})

    model = jaxllm.init({**SHAPE, "model_type": "llama"}, KEY, dtype="float32")
    assert_as_with_a_hook(model.replace(layers=tuple(map(changed, model.layers))))
    assert not chain_lengths


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_no_chain_crosses_the_all_reduce_after_attention(chain_lengths):
    settings = {**SHAPE, "model_type": "llama", "intermediate_size": 200}
    model = jaxllm.init(settings, KEY, mesh=jaxllm.make_mesh(model=2), dtype="float32")
    assert model.placement.split_axes & {"heads", "mlp"} == {"heads"}
    assert_as_with_a_hook(model)
    assert not chain_lengths
