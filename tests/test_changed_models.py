"""A model with a user's own parts runs everywhere, as NumPy says it should, and is saved and loaded."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from checkpoints import (
    assert_close,
    assert_is_checkpoint,
    cached_logprobs,
    expected,
    log_softmax,
    logprobs,
    on_mesh,
    settings_of,
    tensors_of,
)
from engine import tiny

import jaxllm
from jaxllm import families
from jaxllm.model import MLP, Attention, Block, Linear, Part, abstract, parameter, register, static
from jaxllm.model.part import REGISTRY

pytestmark = pytest.mark.slow

KEY, NAME, VOCAB = jax.random.key(0), "llama3-rope", 262
TOKENS = np.random.default_rng(0).integers(VOCAB, size=40)


@register("test.SquaredMLP")
class SquaredMLP(Part):
    up: Linear
    down: Linear
    gains: jax.Array = parameter("mlp", initial="ones")

    def __call__(self, x, context):
        return self.down(self.gains * jax.nn.relu(self.up(x, context)) ** 2, context)


@register("test.DynamicTanh")
class DynamicTanh(Part):
    scale: jax.Array
    alpha: float = static()

    def __call__(self, x):
        return self.scale * jnp.tanh(self.alpha * x)


@register("test.GatedAttention")
class GatedAttention(Part):
    inner: Attention
    gate: Linear

    def __call__(self, x, cache, context):
        y, cache = self.inner(x, cache, context)
        return y * jax.nn.sigmoid(self.gate(x, context)), cache


@register("test.ByPosition")
class ByPosition(Part):
    """A mixer with no cache."""

    def __call__(self, x, cache, context):
        return x * jnp.cos(context.positions)[:, None], cache


@register("test.first_and_near")
def first_and_near(query, key):
    return (key < 2) | (query - key < 5)


register("test.tanh")(jnp.tanh)


@functools.cache
def changed(sizes=(1, 1)):
    model, rng = on_mesh(NAME, sizes), np.random.default_rng(0)
    first, second = model.layers
    gains = rng.uniform(0.5, 1, first.ffn.up.weight.shape[0]).astype(np.float32)
    gate = Linear(rng.normal(0, 0.1, (128, 128)).astype(np.float32))
    sinks = np.float32([2, -1, 4, 0.5])
    layers = (
        first.replace(mixer=ByPosition(), ffn=SquaredMLP(first.ffn.up, first.ffn.down, gains)),
        first.replace(
            mixer=GatedAttention(first.mixer, gate), ffn_norm=DynamicTanh(first.ffn_norm.scale, 0.7)
        ),
        second.replace(
            mixer=second.mixer.replace(mask=first_and_near, sinks=sinks),
            ffn=second.ffn.replace(activation=jnp.tanh),
        ),
    )
    return jaxllm.resize_vocabulary(model.replace(layers=layers), VOCAB)


def in_numpy(model, tokens):
    """The logprobs of `changed`, in float64."""
    m, at = jax.tree.map(lambda array: np.asarray(array, np.float64), model), np.arange(len(tokens))

    def norm(x, part):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + part.eps) * part.scale

    def attention(x, a, allowed=True):
        q, k, v = ((x @ each.weight.T).reshape(len(x), -1, a.head_dim) for each in (a.q, a.k, a.v))
        turn = np.exp(1j * at[:, None, None] * np.array(a.rope.frequencies))
        q, k = ((y[..., : a.head_dim // 2] + 1j * y[..., a.head_dim // 2 :]) * turn for y in (q, k))
        k, v = (y.repeat(a.heads // a.kv_heads, 1) for y in (k, v))
        scores = np.einsum("qhd,khd->hqk", q, k.conj()).real / np.sqrt(a.head_dim)
        weights = np.exp(scores) * ((at[:, None] >= at) & allowed)
        sinks = 0 if a.sinks is None else np.exp(a.sinks)[:, None, None]
        chances = weights / (weights.sum(-1, keepdims=True) + sinks)
        return np.einsum("hqk,khd->qhd", chances, v).reshape(len(x), -1) @ a.o.weight.T

    def mlp(x, part, activation):
        return (activation(x @ part.gate.weight.T) * (x @ part.up.weight.T)) @ part.down.weight.T

    x, (a, b, c) = m.embedding[tokens], m.layers
    x = x + norm(x, a.mixer_norm) * np.cos(at)[:, None]
    x = x + (a.ffn.gains * np.maximum(norm(x, a.ffn_norm) @ a.ffn.up.weight.T, 0) ** 2) @ a.ffn.down.weight.T
    h = norm(x, b.mixer_norm)
    x = x + attention(h, b.mixer.inner) / (1 + np.exp(-h @ b.mixer.gate.weight.T))
    x = x + mlp(b.ffn_norm.scale * np.tanh(0.7 * x), b.ffn, lambda y: y / (1 + np.exp(-y)))
    x = x + attention(norm(x, c.mixer_norm), c.mixer, first_and_near(at[:, None], at))
    x = x + mlp(norm(x, c.ffn_norm), c.ffn, np.tanh)
    return log_softmax(norm(x, m.final_norm) @ m.head.weight.T)


@pytest.mark.parametrize("sizes", [(1, 1), (2, 4)], ids="{0[0]}x{0[1]}".format)
def test_it_runs_through_every_function_and_the_engine(sizes):
    model, desired = changed(sizes), in_numpy(changed(), TOKENS)
    assert_close(logprobs(model, TOKENS), desired)
    assert_close(cached_logprobs(model, TOKENS), desired)
    options = {"max_tokens": 9, "ignore_eos": True}
    pure = jaxllm.generate(model, [TOKENS], None, KEY, **options)
    (out,) = tiny.engine(model, speculate="ngram").generate([TOKENS], seed=0, **options)
    for tokens, chosen in ((pure.tokens[0].tolist(), pure.logprobs[0]), (out.tokens, out.logprobs)):
        assert_close(chosen, in_numpy(changed(), [*TOKENS, *tokens[:-1]])[np.arange(-9, 0), tokens])


@pytest.mark.parametrize("sizes", [(1, 1), (1, 2)], ids="{0[0]}x{0[1]}".format)
def test_its_gradient_is_the_slope_in_numpy(sizes):
    rng, start = np.random.default_rng(1), jax.device_get(changed())
    direction = [rng.normal(size=array.shape) for array in jax.tree.leaves(start)]

    def moved(step):
        arrays = (a + step * d for a, d in zip(jax.tree.leaves(start), direction, strict=True))
        return in_numpy(jax.tree.structure(start).unflatten(arrays), TOKENS)[np.arange(39), TOKENS[1:]].mean()

    gradient = jax.grad(lambda model: jaxllm.score(model, [TOKENS]).mean())(changed(sizes))
    slope = sum(np.vdot(g, d) for g, d in zip(jax.tree.leaves(gradient), direction, strict=True))
    assert slope == pytest.approx((moved(1e-7) - moved(-1e-7)) / 2e-7, rel=1e-3)


def test_it_is_quantised_adapted_saved_and_loaded_on_another_mesh(tmp_path):
    model = jaxllm.add_lora(jaxllm.quantize(changed((1, 2)), "int8"), KEY, rank=2)
    assert model.layers[1].mixer.gate.weight.bits == 8 and model.layers[0].ffn.up.lora
    trainable, frozen = jaxllm.split(model)
    model = jaxllm.combine(jax.tree.map(lambda array: array + 0.003, trainable), frozen)
    jaxllm.save(model, tmp_path / "saved")
    loaded = jaxllm.load(tmp_path / "saved", dtype="float32")
    assert_close(logprobs(loaded, TOKENS), in_numpy(jaxllm.merge_lora(model), TOKENS))
    size = sum(array.nbytes for array in jax.tree.leaves(jaxllm.split(loaded)[1]))
    assert jaxllm.info(tmp_path / "saved", dtype="float32").model_bytes == size


def test_awq_moves_scales_only_where_the_parts_allow_it():
    rounded, calibrated = (
        np.abs(
            logprobs(jaxllm.quantize(changed(), "int8", text), TOKENS) - in_numpy(changed(), TOKENS)
        ).mean()
        for text in (None, np.random.default_rng(0).integers(VOCAB, size=(1, 512)).tolist())
    )
    assert calibrated < 1.2 * rounded


def test_a_checkpoint_has_names_and_runs_no_code(tmp_path, monkeypatch):
    jaxllm.save(changed(), tmp_path)
    manifest = json.loads((tmp_path / "jaxllm.json").read_text())
    manifest["structure"]["final_norm"] = {"name": "test.first_and_near", "fields": {"query": 1, "key": 1}}
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"named 'test\.DynamicTanh'"):
        patch.delitem(REGISTRY, "test.DynamicTanh")
        jaxllm.load(tmp_path)
    (tmp_path / "jaxllm.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="is no dataclass"):
        jaxllm.load(tmp_path)


@pytest.mark.parametrize("format", ["orbax", "hf"])
@pytest.mark.parametrize("name", ["gemma3", "gpt2", "smollm3"])
def test_a_model_with_a_layer_dropped_and_a_smaller_vocabulary_is_saved(name, format, tmp_path):
    model = on_mesh(name)
    model = jaxllm.resize_vocabulary(model.replace(layers=model.layers[1:]), 200)
    jaxllm.save(model, tmp_path, format=format)
    jax.tree.map(np.testing.assert_array_equal, jaxllm.load(tmp_path, dtype="float32").layers, model.layers)
    assert jaxllm.read_config(tmp_path).vocab_size == 200


def test_new_ids_start_at_the_mean_and_leave_the_old_logits_alone():
    model, tokens = on_mesh("qwen3", (1, 4)), [expected("qwen3")[0]]
    before, after = (jaxllm.forward(each, tokens) for each in (model, jaxllm.resize_vocabulary(model, 259)))
    assert_close(after, np.concatenate([before, np.repeat(before.mean(-1, keepdims=True), 3, -1)], -1))


@register("test.Scaled")
class Scaled(Part):
    inner: Linear
    factors: list

    def __call__(self, x, context):
        return self.inner(x, context) * self.factors[0]


@register("test.LoudAttention")
class LoudAttention(Attention):
    gain: jax.Array = parameter("heads")

    def attend(self, q, k, v, cache, context):
        out, cache = super().attend(q, k, v, cache, context)
        return out * self.gain, cache


def with_mixer(model, change):
    first, *rest = model.layers
    return model.replace(layers=[first.replace(mixer=change(first.mixer)), *rest])


def test_wrapped_and_subclassed_parts_and_a_changed_config_lose_nothing(tmp_path):
    def change(mixer):  # Each cancels the other, and `v` is whole on each device.
        loud = LoudAttention(**vars(mixer), gain=np.full(128, 2.0))
        return loud.replace(v=Scaled(Linear(np.asarray(mixer.v.weight)), [0.5]))

    model = with_mixer(on_mesh(NAME, (1, 2)), change)
    assert_is_checkpoint(model, NAME)
    model = model.replace(
        head=Scaled(model.head, [1.0]), config=dataclasses.replace(model.config, logit_cap=5.0)
    )
    assert jaxllm.add_lora(model, KEY, targets=["v"]).layers[0].mixer.v.inner.lora
    assert jaxllm.quantize(model, head=True).head.inner.weight.bits == 4
    jaxllm.save(model, tmp_path / "base")
    loaded, llm = jaxllm.load(tmp_path / "base", mesh=model.mesh, dtype="float32"), tiny.engine(model)
    assert_close(logprobs(loaded, TOKENS % 256), logprobs(model, TOKENS % 256))
    for each in (loaded, model):
        llm.update(each)
    jaxllm.save(adapted := jaxllm.add_lora(loaded, KEY, targets=["q"]), tmp_path / "lora", format="peft")
    again = jaxllm.load(tmp_path / "base", adapter=tmp_path / "lora")
    np.testing.assert_array_equal(again.layers[0].mixer.q.lora.a, adapted.layers[0].mixer.q.lora.a)


class Misused(Part):
    inner: Attention
    how: str = static()

    def __call__(self, x, cache, context):
        inner = self.inner.replace(mask=first_and_near) if self.how == "hidden mask" else self.inner
        y, written = inner(x, cache, context)
        return (
            inner(y, cache, context)
            if self.how == "twice"
            else (y, cache if self.how == "stale" else written)
        )


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("twice", "attends twice"),
        ("stale", "must return the cache"),
        ("hidden mask", "cache_spec with no window"),
    ],
)
def test_a_cache_that_would_give_a_wrong_result_is_refused(how, message):
    model = with_mixer(on_mesh(NAME), lambda mixer: Misused(mixer.replace(window=8), how))
    with pytest.raises(ValueError, match=message):
        cached_logprobs(model, TOKENS % 256)


def test_what_cannot_be_done_with_a_change_is_named(tmp_path):
    class Nameless(MLP):
        pass

    model = on_mesh(NAME, (1, 2))
    first = model.layers[0]

    def with_first(**parts):
        return model.replace(layers=(first.replace(**parts),))

    odd = MLP(
        None, Linear(jnp.ones((7, 128)), axes=("mlp", None)), Linear(jnp.ones((128, 7)), axes=(None, "mlp"))
    )
    for action, message in [
        (
            lambda: jaxllm.save(with_first(ffn=Nameless(**vars(first.ffn))), tmp_path),
            "layers.0.ffn is Nameless",
        ),
        (lambda: jaxllm.save(changed(), tmp_path, format="hf"), "cannot hold layers.0.mixer"),
        (lambda: jaxllm.forward(with_first(ffn=odd), [[1]]), "layers.0.ffn.up does not divide"),
        (lambda: jaxllm.LLM(with_first(ffn=lambda x, context: x)), "layers.0.ffn is a function"),
        (lambda: jaxllm.forward(model.replace(embedding=model.embedding[:100]), [[1]]), "resize_vocabulary"),
        (lambda: jaxllm.resize_vocabulary(model, 2), "lose the EOS"),
        (lambda: jaxllm.forward(with_first(mixer=first.mixer.replace(window=0)), [[1]]), "window must be"),
        (
            lambda: jaxllm.forward(
                with_first(ffn=first.ffn.replace(down=odd.down.replace(axes=(None, None)))), [[1]]
            ),
            "matching axes",
        ),
        (
            lambda: jaxllm.save(jaxllm.add_lora(with_first(), KEY), tmp_path, format="peft"),
            "change to layers",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            action()
    assert not list(tmp_path.iterdir())


def test_a_registered_family_loads_its_own_tensors(tmp_path, monkeypatch):
    class GainMLP(Part):
        inner: MLP
        gain: jax.Array

        def __call__(self, x, context):
            return self.gain * self.inner(x, context)

    def block(s, index):
        ffn = GainMLP(families.mlp(s), abstract(s["hidden_size"]))
        return Block(families.rms_norm(s), families.attention(s), families.rms_norm(s), ffn)

    names = {f"ffn.inner.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")} | {
        "ffn.gain": "gain"
    }
    monkeypatch.setitem(families.family.FAMILIES, "gained", None)
    jaxllm.register_family("gained", families.Family(block, names=names))
    tensors = {name: each * (0.5 if "down_proj" in name else 1) for name, each in tensors_of(NAME).items()}
    tensors |= {f"model.layers.{index}.gain": np.full(128, 2, np.float32) for index in range(2)}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(settings_of(NAME) | {"model_type": "gained"}))
    model = jaxllm.load(tmp_path, dtype="float32", mesh=jaxllm.make_mesh(model=2))
    assert_is_checkpoint(model, NAME)
    for format in ("orbax", "hf"):
        jaxllm.save(model, tmp_path / format, format=format)
        assert_is_checkpoint(jaxllm.load(tmp_path / format, dtype="float32"), NAME)
