"""Weights, gradients and optimiser state split over `fsdp`, and `reshard`."""

import math

import described_gpus
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpoints import CHECKPOINTS, assert_is_checkpoint, on_mesh
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxllm
from jaxllm.model.fsdp import stored_specs

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(256, size=(8, 12))
LENGTHS = np.array([12, 5, 1, 9, 12, 12, 2, 7])


def load(name, **sizes):
    return jaxllm.load(CHECKPOINTS / name, mesh=jaxllm.make_mesh(**sizes), dtype="float32")


def bytes_per_device(tree):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def share_per_device(tree):
    """Of the matrices, since a tiny model's vectors are not negligible."""
    matrices = [x for x in jax.tree.leaves(tree) if x.ndim > 1]
    return bytes_per_device(matrices) / sum(x.nbytes for x in matrices)


@jax.jit
@jax.grad
def gradients(trainable, frozen, tokens, lengths):
    return jaxllm.score(jaxllm.combine(trainable, frozen), tokens, lengths).mean()


def adapted(model):
    """With a `b` that is not zero, so that `a` has a gradient."""
    trainable, frozen = jaxllm.split(jaxllm.add_lora(model, KEY, rank=8))
    return jaxllm.combine(jax.tree.map(lambda factor: factor + 0.01, trainable), frozen)


@pytest.mark.parametrize(
    ("name", "sizes", "rows"),
    [
        ("llama3-rope", {"fsdp": 8}, 8),
        ("awq-gemm-g128", {"fsdp": 4, "model": 2}, 8),
        pytest.param("gemma3", {"data": 2, "fsdp": 2, "model": 2}, 8, marks=pytest.mark.slow),
        pytest.param("gpt2", {"fsdp": 4}, 3, marks=pytest.mark.slow),
        pytest.param("qwen2-moe", {"fsdp": 2, "expert": 2, "model": 2}, 8, marks=pytest.mark.slow),
        pytest.param("gpt-oss-mxfp4", {"fsdp": 4, "expert": 2}, 8, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_gradients_equal_one_devices_and_are_split_like_the_weights(name, sizes, rows):
    models = on_mesh(name), load(name, **sizes)
    if name.startswith(("awq", "gpt-oss")):
        models = [adapted(model) for model in models]
    one, many = (gradients(*jaxllm.split(model), TOKENS[:rows], LENGTHS[:rows]) for model in models)
    for actual, desired in zip(jax.tree.leaves(many), jax.tree.leaves(one), strict=True):
        np.testing.assert_allclose(actual, desired, rtol=0, atol=1e-5 * max(np.abs(desired).max(), 0.1))
    assert share_per_device(models[1]) <= 1 / sizes["fsdp"] >= share_per_device(many)


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="XLA for CPU computes blocks again too early")
def test_a_device_never_holds_much_of_a_deep_model():
    settings = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 1024, "vocab_size": 512}
    settings |= {"num_attention_heads": 4, "num_hidden_layers": 24}
    model = jaxllm.init(settings, KEY, mesh=jaxllm.make_mesh(fsdp=8), dtype="float32")
    memory = gradients.lower(*jaxllm.split(model), TOKENS, LENGTHS).compile().memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    share = held / sum(array.nbytes for array in jax.tree.leaves(model))
    print(f"{share:.2f} of the model")
    assert share < 0.6


@pytest.mark.cuda_compiler
def test_an_adamw_step_of_qwen3_8b_fits_eight_h100s():
    devices = described_gpus.devices(90, 8)
    mesh, optimizer = Mesh(np.array(devices), ("fsdp",)), optax.adamw(1e-5)
    shapes = jax.eval_shape(lambda: jaxllm.init("qwen3-8b", KEY, mesh=mesh, param_dtype="float32"))

    def on_devices(array, spec=jax.P()):  # noqa: B008
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=NamedSharding(mesh, spec))

    def step(model, state, tokens):
        updates, state = optimizer.update(
            jax.grad(lambda m: -jaxllm.score(m, tokens).mean())(model), state, model
        )
        return optax.apply_updates(model, updates), state

    model = jax.tree.map(on_devices, shapes, stored_specs(shapes, shapes.placement))
    adam, *others = jax.eval_shape(optimizer.init, shapes)
    state = adam._replace(count=on_devices(adam.count), mu=model, nu=model), *others
    tokens = on_devices(jax.ShapeDtypeStruct((8, 4096), jnp.int32), jax.P("fsdp"))
    with jax.default_device(devices[0]):
        memory = jax.jit(step, donate_argnums=(0, 1)).lower(model, state, tokens).compile().memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    print(f"weights and state {held / 1e9:.1f} GB, temporaries {memory.temp_size_in_bytes / 1e9:.1f} GB")
    assert model.kernels == "hopper" and held + memory.temp_size_in_bytes < 0.75 * 80e9


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_whatever_makes_a_model_leaves_it_split(kind, tmp_path):
    mesh = jax.make_mesh((4, 2), ("fsdp", "model"), (kind, kind))
    model = jaxllm.load(CHECKPOINTS / "qwen3", mesh=mesh, dtype="float32")
    assert_is_checkpoint(model, "qwen3")
    with_lora = jaxllm.add_lora(jaxllm.quantize(model, group_size=32), KEY, rank=8)
    jaxllm.save(with_lora, tmp_path / "saved")
    made = [
        model,
        with_lora,
        jaxllm.merge_lora(with_lora),
        jaxllm.load(tmp_path / "saved", mesh=mesh),
        jaxllm.init(CHECKPOINTS / "qwen3", KEY, mesh=mesh, quantize="int8"),
        jaxllm.resize_vocabulary(model, 264),
    ]
    for each in made:
        specs = jax.tree.leaves(stored_specs(each, each.placement))
        for array, spec in zip(jax.tree.leaves(each), specs, strict=True):
            assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), array.ndim)
        assert share_per_device(each) < 0.25
    with jax.set_mesh(mesh):
        assert share_per_device(optax.adam(1e-3).init(model)) == share_per_device(model)


def test_the_samplers_take_a_split_model():
    one, many = on_mesh("qwen3"), load("qwen3", fsdp=4, model=2)
    options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    desired = jaxllm.generate(one, TOKENS, LENGTHS, KEY, **options)
    sample = jax.jit(lambda model: jaxllm.generate(model, TOKENS, LENGTHS, KEY, **options))
    np.testing.assert_allclose(sample(many).logprobs, desired.logprobs, atol=1e-4)
    logits, _ = jaxllm.prefill(many, jaxllm.init_cache(many, 8, 16), TOKENS, LENGTHS)
    np.testing.assert_array_equal(logits.argmax(-1), desired.tokens[:, 0])
    (completion,) = jaxllm.LLM(many, max_len=32, max_batch=1).generate([TOKENS[0].tolist()], **options)
    assert completion.tokens == desired.tokens[0].tolist()


@pytest.mark.parametrize(
    "name", ["qwen3", "gptq-v1-asym-actorder-g64", pytest.param("gpt-oss-mxfp4", marks=pytest.mark.slow)]
)
def test_reshard_gives_the_bits_that_load_does(name):
    model = on_mesh(name)
    for sizes in ({"model": 2, "fsdp": 4}, {"expert": 2, "model": 2}, {"fsdp": 2}, {}):
        model, loaded = jaxllm.reshard(model, jaxllm.make_mesh(**sizes)), load(name, **sizes)
        assert jax.tree.structure(model) == jax.tree.structure(loaded)
        for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(loaded), strict=True):
            np.testing.assert_array_equal(ours, theirs)
            assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


def test_reshard_keeps_adapters_and_repacks_for_other_kernels(tpu_kernels_anywhere):
    options = {"quantize": "int4", "group_size": 32, "dtype": "bfloat16", "kernels": "xla"}
    model = adapted(jaxllm.load(CHECKPOINTS / "qwen3", **options))
    elsewhere = jaxllm.reshard(model, jaxllm.make_mesh(model=2), kernels="tpu")
    assert elsewhere.layers[0].ffn.up.weight.layout != model.layers[0].ffn.up.weight.layout
    back = jaxllm.reshard(elsewhere, None, kernels="xla")
    jax.tree.map(np.testing.assert_array_equal, back, model)
