"""Every mesh gives what one device gives."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import CHECKPOINTS, blueprint_of, log_softmax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxllm
from jaxllm import families
from jaxllm.model import Block
from jaxllm.model.placement import place

pytestmark = [pytest.mark.slow, pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")]

KEY = jax.random.key(0)
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
# All have 4 heads and 2 KV heads. The quantised ones have an MLP of 384: three groups in the AWQ one.
FLOAT, AWQ, ACT_ORDER = "llama3-rope", "awq-gemm-g128", "gptq-v1-asym-actorder-g64"
TOKENS = np.random.default_rng(0).integers(256, size=(4, 12))


def load(name, mesh=None):
    return jaxllm.load(CHECKPOINTS / name, mesh=mesh, dtype="float32")


def shape(heads, kv_heads, head_dim):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    others = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 257, "num_hidden_layers": 1}
    return {"model_type": "qwen2", **sizes, **others}


def block_with_sinks(s, index):
    return Block(
        families.rms_norm(s), families.attention(s, sinks=True), families.rms_norm(s), families.mlp(s)
    )


SINKS = {"model_type": "test_sinks"}


def two_prefills(model):
    """The second reads what the first cached."""
    cache, rows = jaxllm.init_cache(model, 4, 12), []
    for tokens, lengths in ((TOKENS[:, :8], [8, 3, 8, 1]), (TOKENS[:, 4:], [1, 1, 0, 5])):
        logits, cache = jaxllm.prefill(model, cache, tokens, lengths)
        rows.append(log_softmax(logits))
    return np.stack(rows)


@functools.cache
def on_one_device(name):
    return two_prefills(load(name))


def assert_same(actual, desired):
    np.testing.assert_allclose(actual, desired, atol=1e-4, rtol=0, equal_nan=False)


@pytest.mark.parametrize("name", [FLOAT, AWQ, ACT_ORDER])
@pytest.mark.parametrize("sizes", [(1, 2), (1, 4), (2, 2), (2, 4), (1, 8)], ids="{0[0]}x{0[1]}".format)
def test_logprobs_do_not_depend_on_the_mesh(sizes, name):
    model = load(name, jaxllm.make_mesh(*sizes))
    assert {"vocab", "heads"} <= model.placement.split_axes
    assert_same(two_prefills(model), on_one_device(name))


@pytest.mark.parametrize(
    ("settings", "devices", "split"),
    [
        (shape(9, 3, 32), 2, False),
        (shape(14, 2, 64), 4, True),
        (shape(4, 2, 32) | SINKS, 4, True),
        (shape(14, 2, 64) | SINKS, 4, False),
    ],
    ids=["9 heads over 2", "14 heads over 4", "sinks, 2 KV heads over 4", "sinks, 14 heads over 4"],
)
def test_heads_that_do_not_divide_give_the_same_logits_and_gradients(settings, devices, split, monkeypatch):
    monkeypatch.setitem(families.family.FAMILIES, "test_sinks", None)
    jaxllm.register_family("test_sinks", families.Family(block_with_sinks))

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradients(model):
        logits = jaxllm.forward(model, TOKENS)
        return jax.nn.log_softmax(logits)[..., 0].mean(), logits

    one, many = (
        jaxllm.init(settings, KEY, mesh=jaxllm.make_mesh(model=n), dtype="float32") for n in (1, devices)
    )
    q = many.layers[0].mixer.q.weight
    assert q.addressable_shards[0].data.size == q.size // (devices if split else 1)
    for actual, desired in zip(
        jax.tree.leaves(gradients(many)), jax.tree.leaves(gradients(one)), strict=True
    ):
        assert_same(actual, desired)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("llama-3.1-70b", (1, 8)),
        ("qwen2.5-7b", (2, 4)),
        (shape(9, 3, 64), (8, 1)),
        ("qwen3-30b-a3b", (2, 4, 1)),
        ("gpt-oss-120b", (1, 8, 1)),
    ],
)
def test_auto_splits_a_model_as_far_as_its_kv_heads(name, sizes):
    assert place(blueprint_of(name), "auto").mesh.axis_sizes == sizes


@pytest.mark.parametrize(
    ("axes", "model_axis", "replicas"),
    [
        ({"x": 4}, "x", 1),
        ({"batch": 4}, None, 4),
        ({"x": 4, "y": 2}, "y", 4),
        ({"tp": 2, "x": 4}, "tp", 4),
        ({"dp": 2, "x": 2, "fsdp": 2}, "x", 4),
    ],
)
def test_which_of_a_users_axes_splits_the_weights(axes, model_axis, replicas):
    mesh = jax.make_mesh(tuple(axes.values()), tuple(axes), (AUTO,) * len(axes))
    placement = place(blueprint_of("qwen3-8b"), mesh).placement
    assert (placement.roles.get("model"), placement.replicas) == (model_axis, replicas)


@pytest.mark.parametrize(
    ("axes", "types", "in_context"),
    [
        ({"batch": 2}, (EXPLICIT,), False),
        ({"x": 2, "y": 2}, (EXPLICIT, EXPLICIT), True),
        ({"dp": 2, "tp": 2, "fsdp": 2}, (AUTO, EXPLICIT, AUTO), True),
    ],
    ids=["one axis", "explicit", "three mixed axes"],
)
def test_a_users_mesh_inside_their_jit(axes, types, in_context):
    @jax.jit
    def run(model, tokens):
        _, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 4, 12), tokens[:, :10])
        cache = cache.take([3, 2, 1, 0]).truncate(9)
        logits, _ = jaxllm.decode(model, cache, TOKENS[::-1, 9])
        return logits, jaxllm.sample(logits, KEY, temperature=0, top_p=0.9)

    mesh = jax.make_mesh(tuple(axes.values()), tuple(axes), types)
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        model = load(FLOAT, mesh)
        logits, best = run(
            model, jax.device_put(TOKENS, NamedSharding(mesh, PartitionSpec(mesh.axis_names[0])))
        )
    assert {array.sharding.mesh for array in jax.tree.leaves(model)} == {mesh}
    desired = np.asarray(jaxllm.forward(load(FLOAT), TOKENS))[::-1, 9]
    assert_same(logits, desired)
    assert best.tolist() == desired.argmax(-1).tolist()


def test_everything_else_under_a_users_explicit_mesh(tmp_path):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (EXPLICIT, EXPLICIT))
    with jax.set_mesh(mesh):
        model = load(FLOAT, mesh)
        greedy = jax.device_put(np.zeros(4, np.float32), PartitionSpec("x"))
        out = jaxllm.generate(model, TOKENS, None, KEY, max_tokens=3, temperature=greedy)
        completions = jaxllm.LLM(model, max_len=64).generate(TOKENS.tolist(), max_tokens=1, temperature=0)
        step = jax.jit(
            lambda m: jax.tree.map(jnp.subtract, m, jax.grad(lambda m: jaxllm.forward(m, TOKENS).mean())(m))
        )
        assert jax.eval_shape(step, model).embedding.sharding.spec[0] == "y"
        jaxllm.save(jaxllm.quantize(model, "int8"), tmp_path / "int8")
    assert [c.tokens for c in completions] == np.asarray(out.tokens)[:, :1].tolist()
    assert_same([c.logprobs for c in completions], np.asarray(out.logprobs)[:, :1])
    saved = jaxllm.load(tmp_path / "int8", dtype="float32")
    jax.tree.map(np.testing.assert_array_equal, saved, jaxllm.quantize(load(FLOAT), "int8"))
