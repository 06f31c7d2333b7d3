"""`load_adapter` gives what `load(adapter=...)` gives, over a model that is loaded already."""

import shutil

import jax
import numpy as np
import pytest
from checkpoints import ADAPTERS, CHECKPOINTS, expected
from jax.sharding import AxisType

import jaxllm

NAME = "llama3-rope"


def assert_scores_as_peft(model, name):
    scores = jaxllm.score(model, expected(name)[0][None])[0]
    np.testing.assert_allclose(scores, np.load(ADAPTERS / name / "logprobs.npy"), atol=1e-4)


def assert_same(model, other):
    assert jax.tree.structure(model) == jax.tree.structure(other)
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(other), strict=True):
        assert ours.sharding == theirs.sharding
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", [NAME, "gpt2", "phi3-longrope"])
def test_it_scores_as_peft_does_and_shares_the_base(name):
    base = jaxllm.load(CHECKPOINTS / name)
    model = jaxllm.load_adapter(base, ADAPTERS / name)
    assert_scores_as_peft(model, name)
    assert set(map(id, jax.tree.leaves(base))) < set(map(id, jax.tree.leaves(model)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_on_a_mesh_it_equals_loading_both_together(kind, quantize):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    options = {"mesh": mesh, "quantize": quantize, "group_size": quantize and 32}
    with jax.set_mesh(mesh):
        model = jaxllm.load_adapter(jaxllm.load(CHECKPOINTS / NAME, **options), ADAPTERS / NAME)
    assert_same(model, jaxllm.load(CHECKPOINTS / NAME, adapter=ADAPTERS / NAME, **options))


def test_refusals(tmp_path):
    base = jaxllm.load(CHECKPOINTS / NAME)
    for model, source, cause in [
        (jaxllm.load_adapter(base, ADAPTERS / NAME), ADAPTERS / NAME, "already has adapters"),
        (base, ADAPTERS / "gpt2", "only LoRA on the projections of this llama"),
        (base.replace(layers=base.layers[:1]), ADAPTERS / NAME, "model's 1 layers"),
        (base, tmp_path, "has no adapter_config.json"),
        (base, None, "expected a hub id or a folder"),
        (CHECKPOINTS / NAME, ADAPTERS / NAME, "needs a Model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jaxllm.load_adapter(model, source)


def test_from_the_hub(hub):
    shutil.copytree(ADAPTERS / NAME, hub.root / "tuned")
    assert_scores_as_peft(jaxllm.load_adapter(jaxllm.load(CHECKPOINTS / NAME), "someone/tuned"), NAME)
