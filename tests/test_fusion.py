"""The fused schedule computes what the plain blocks say, and leaves alone what it does not know."""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.families.family import FAMILIES
from jaxllm.model import MLP, LayerNorm, Router, fusion
from jaxllm.model.fusion import schedule
from jaxllm.model.specs import weights, with_weights
from pallas_kernels.experts.chain import chain_with_experts

SHAPE = {
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "vocab_size": 50,
}
KEY, TOKENS = jax.random.key(0), np.random.default_rng(0).integers(50, size=(2, 4))
SCALES = {"scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SPARSE = {name for name, family in FAMILIES.items() if "num_experts" in family.defaults}
OWN_SETTINGS = {"minicpm": SCALES, "fm9g": SCALES, **dict.fromkeys(SPARSE, EXPERTS)}
OWN_SETTINGS["granitemoe"] = EXPERTS | {"residual_multiplier": 0.5}
DELTA_NET = {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
OWN_SETTINGS |= {"qwen3_5_text": DELTA_NET, "qwen3_5_moe_text": DELTA_NET | EXPERTS}
OWN_SETTINGS["gemma4_text"] = {"vocab_size_per_layer_input": 50}
BUILT_IN = [name for name, family in FAMILIES.items() if family.block.__module__.startswith("jaxllm.")]
PLAIN = {
    "gpt2",
    "gpt_neox",
    "olmo3",
    "qwen3_5_text",
    "qwen3_5_moe_text",
    "gemma4_text",
    "gemma4_unified_text",
}
CHAINED = set(BUILT_IN) - PLAIN - {"internlm2", *OWN_SETTINGS}
_unused_lengths = itertools.count(1000)


class SquaredMLP(MLP):
    def __call__(self, x, context):
        return super().__call__(x, context) ** 2


def init(family="llama", **options):
    settings = {**SHAPE, "model_type": family, **OWN_SETTINGS.get(family, {}), **options.pop("settings", {})}
    model, rng = jaxllm.init(settings, KEY, **{"dtype": "float32"} | options), np.random.default_rng(0)
    # Norms start at one and biases at zero, where mixing them up would not show.
    return jax.tree.map(lambda a: a + rng.normal(0, 0.2, a.shape) if a.ndim == 1 else a, model)


def with_layer(model, index, **parts):
    layers = list(model.layers)
    layers[index] = layers[index].replace(**parts)
    return model.replace(layers=tuple(layers))


def squared(model, index):
    return with_layer(model, index, ffn=SquaredMLP(**vars(model.layers[index].ffn)))


@pytest.fixture
def both_ways(monkeypatch):
    """Checks that a model gives the same plain and fused. Returns its logits, and what the schedule did."""

    def run(model, **options):
        plain, done = jaxllm.forward(model, TOKENS, **options), collections.Counter()
        chain, block = schedule.chain, fusion.fused_block

        def noting_experts(x, before, *others, **options):
            done.update(["experts linked" if before else "experts alone"])
            return chain_with_experts(x, before, *others, **options)

        with monkeypatch.context() as patch:
            patch.setattr(fusion, "takes", lambda block, _: schedule.branches(block) is not None)
            patch.setattr(schedule, "takes_one_launch", lambda *_: True)
            patch.setattr(
                schedule, "chain", lambda x, links, **k: done.update([len(links)]) or chain(x, links, **k)
            )
            patch.setattr(fusion.experts, "takes_one_launch", lambda *_: True)
            patch.setattr(fusion.experts, "chain_with_experts", noting_experts)
            patch.setattr(fusion, "fused_block", lambda *given: done.update(["block"]) or block(*given))
            unseen = dataclasses.replace(model.config, max_len=next(_unused_lengths))  # So it is traced anew.
            fused = jaxllm.forward(model.replace(config=unseen), TOKENS, **options)
        np.testing.assert_allclose(*(jax.tree.leaves(each)[0] for each in (fused, plain)), atol=2e-5, rtol=0)
        return fused, set(done)

    return run


@pytest.mark.parametrize("family", BUILT_IN)
def test_every_family_gives_the_same_fused_and_plain(family, both_ways):
    _, done = both_ways(init(family))
    chains = {4} if family in CHAINED else {"experts alone"} if family == "granitemoe" else set()
    chains = chains or ({"experts linked"} if family in SPARSE - {"qwen2_moe"} else set())
    assert done == (set() if family in PLAIN else {"block", *chains})


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize(("family", "mlp_size", "chains"), [("gemma2", 192, {2}), ("qwen2", 200, set())])
def test_no_chain_crosses_an_all_reduce(family, mlp_size, chains, both_ways):
    model = init(family, settings={"intermediate_size": mlp_size}, mesh=jaxllm.make_mesh(model=2))
    assert both_ways(model)[1] == {"block", *chains}


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("axes", [{"expert": 2}, {"model": 2, "expert": 2}], ids=str)
def test_experts_on_several_devices_have_a_launch_of_their_own(axes, both_ways):
    assert both_ways(init("gpt_oss", mesh=jaxllm.make_mesh(**axes)))[1] == {"block", "experts alone"}


def test_the_schedule_reports_routes_and_steps_aside_for_given_ones_or_another_router(both_ways):
    class Reversed(Router):
        def __call__(self, x, context):
            return super().__call__(-x, context)

    model = init("mixtral", settings={"num_hidden_layers": 1})
    (_, routes), _ = both_ways(model, return_routes=True)
    np.testing.assert_array_equal(routes, jaxllm.forward(model, TOKENS, return_routes=True)[1])
    assert both_ways(model, routes=(routes + 1) % 4)[1] == {"block"}
    ffn = model.layers[0].ffn
    assert both_ways(with_layer(model, 0, ffn=ffn.replace(router=Reversed(**vars(ffn.router)))))[1] == {
        "block"
    }


def test_a_replaced_mlp_of_an_int4_model_shows_through_the_schedule(both_ways):
    model = init(quantize="int4")
    (usual, _), (changed, done) = both_ways(model), both_ways(squared(model, 1))
    assert done == {"block", 4} and np.abs(changed - usual).mean() > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["mlp", "activation"])
def test_a_change_shows_in_int4_decoding_on_the_kernels(change):
    def decoded(dtype, kernels, changed):
        sizes = {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 64, "intermediate_size": 1024}
        model = init(settings=sizes | {"num_hidden_layers": 4}, quantize="int4", dtype=dtype, kernels=kernels)
        if changed and change == "mlp":
            model = squared(model, 1)
        elif changed:
            model = with_layer(model, 1, ffn=model.layers[1].ffn.replace(activation=jnp.cos))
        _, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 2, 64), TOKENS)
        return np.asarray(jaxllm.decode(model, cache, TOKENS[:, 0])[0])

    exact = decoded("float32", "xla", True)
    fused, plain, usual = (
        np.abs(decoded("bfloat16", *case) - exact).mean()
        for case in (("hopper", True), ("xla", True), ("hopper", False))
    )
    assert fused < 1.5 * plain and usual > 10 * fused


def test_each_norm_keeps_its_own_eps_and_another_type_is_called_plainly(both_ways):
    model = init()
    norm = model.layers[1].mixer_norm
    assert both_ways(with_layer(model, 1, mixer_norm=norm.replace(eps=0.5)))[1] == {"block", 4}
    assert both_ways(with_layer(model, 1, mixer_norm=LayerNorm(norm.scale, norm.scale)))[1] == {"block", 4}


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        *((path, "bias") for path in ("mixer.q", "mixer.o", "ffn.up")),
        *((path, "order") for path in ("mixer.k", "ffn.down")),
        *((path, "lora") for path in ("mixer.k", "mixer.o", "ffn.up", "ffn.down")),
    ],
)
def test_a_lone_bias_or_an_order_of_inputs_is_in_no_chain_but_an_adapter_is(path, extra, both_ways):
    def changed(layer):
        linear = weights(layer)[path]
        outputs, inputs = linear.weight.shape
        lora = jaxllm.model.linear.Lora(jnp.full((1, inputs), 0.1), jnp.full((outputs, 1), 0.1), 1.0)
        values = {"bias": jnp.ones(outputs), "order": jnp.arange(inputs)[::-1], "lora": lora}
        return with_weights(layer, {path: linear.replace(**{extra: values[extra]})})

    model = init()
    _, done = both_ways(model.replace(layers=tuple(map(changed, model.layers))))
    assert done == ({"block", 4} if extra == "lora" else {"block"})


def test_a_hook_or_an_activation_that_the_kernel_lacks_is_in_no_chain(both_ways):
    model = init(settings={"num_hidden_layers": 1})
    assert both_ways(model, hook=lambda state, layer, x, positions: (2 * x + 1, state))[1] == {"block"}
    assert both_ways(with_layer(model, 0, ffn=model.layers[0].ffn.replace(activation=jnp.cos)))[1] == {
        "block"
    }
