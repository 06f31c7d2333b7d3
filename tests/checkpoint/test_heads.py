"""Checkpoints with a classifier's head, or with none: reward and embedding models."""

import jax
import numpy as np
import pytest
from checkpoints import (
    CLASSIFIERS,
    DATA,
    assert_close,
    assert_is_checkpoint,
    expected,
    on_mesh,
    tensors_of,
    write_classifier,
    write_variant,
)

import jaxllm
from jaxllm.model import Classifier, NoHead

KEY = jax.random.key(0)


def tokens_of(name):
    return expected(name)[0][None, :16]


def write_trunk(folder, base, **settings):
    """As AutoModel saves it."""
    tensors = {name.removeprefix("model."): each for name, each in tensors_of(base).items()}
    tensors.pop("lm_head.weight", None)
    return write_variant(folder, base, settings, tensors, drop_tensors=".")


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifiers_outputs_are_transformers(name, tmp_path):
    labels, per_token = CLASSIFIERS[name]
    mesh = jaxllm.make_mesh(model=min(jax.device_count(), 2), fsdp=min(jax.device_count(), 2))
    model = jaxllm.load(write_classifier(tmp_path, name, labels, per_token), mesh=mesh, dtype="float32")
    outputs = jaxllm.forward(model, tokens_of(name))
    with np.load(DATA / "hidden_states.npz") as recorded:
        assert_close(outputs if per_token else outputs[:, -1], recorded[f"{name}/outputs"])
    np.testing.assert_allclose(
        jaxllm.unembed(model, jaxllm.hidden(model, tokens_of(name))), outputs, atol=1e-5
    )


def test_a_trunk_alone_has_no_head_unless_that_is_tied(tmp_path):
    assert_is_checkpoint(jaxllm.load(write_trunk(tmp_path / "tied", "qwen3"), dtype="float32"), "qwen3")
    model, tokens = (
        jaxllm.load(write_trunk(tmp_path / "own", "llama3-rope"), dtype="float32"),
        tokens_of("qwen3"),
    )
    assert model.head == NoHead()
    np.testing.assert_array_equal(jaxllm.hidden(model, tokens), jaxllm.hidden(on_mesh("llama3-rope"), tokens))


def test_a_language_model_that_has_lost_its_head_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"has no tensor lm_head\.weight"):
        jaxllm.load(write_variant(tmp_path, "llama3-rope", drop_tensors="lm_head"))


HEADS = {
    "reward": Classifier(np.ones((1, 64), np.float32)),
    "labels": Classifier(np.eye(3, 64, dtype=np.float32), np.arange(3, dtype=np.float32)),
    "none": NoHead(),
}


@pytest.mark.parametrize("format", ["orbax", "hf"])
@pytest.mark.parametrize("head", HEADS)
def test_a_head_survives_quantising_resizing_and_saving(head, format, tmp_path):
    model = jaxllm.resize_vocabulary(on_mesh("qwen3").replace(head=HEADS[head]), 264)
    model = jaxllm.quantize(model, group_size=32)
    jaxllm.save(model, tmp_path / "saved", format=format)
    loaded = jaxllm.load(tmp_path / "saved", dtype="float32")
    jax.tree.map(np.testing.assert_array_equal, loaded.head, HEADS[head])
    assert_close(jaxllm.hidden(loaded, [[1, 263]]), jaxllm.hidden(model, [[1, 263]]))


@pytest.mark.parametrize("head", HEADS)
def test_transformers_reads_an_exported_head(head, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model, tokens = on_mesh("qwen3").replace(head=HEADS[head]), tokens_of("qwen3")
    jaxllm.save(model, tmp_path / "saved", format="hf")
    (name,) = transformers.AutoConfig.from_pretrained(tmp_path / "saved").architectures
    theirs = getattr(transformers, name).from_pretrained(tmp_path / "saved", dtype=torch.float32)
    ours = (jaxllm.hidden if head == "none" else jaxllm.forward)(model, tokens)
    assert_close(ours[:, -1] if head == "reward" else ours, theirs(torch.tensor(tokens))[0].detach().numpy())


@pytest.mark.parametrize("head", ["reward", "none"])
@pytest.mark.parametrize(
    "call",
    [
        lambda model: jaxllm.score(model, [[1, 2]]),
        lambda model: jaxllm.generate(model, [[1, 2]], None, KEY, max_tokens=1),
        lambda model: jaxllm.prefill(model, jaxllm.init_cache(model, 1, 8), [[1, 2]]),
        lambda model: jaxllm.quantize(model, head=True),
    ],
)
def test_what_needs_tokens_says_that_there_are_none(head, call):
    with pytest.raises(ValueError, match="predicts no tokens"):
        call(on_mesh("qwen3").replace(head=HEADS[head]))


def test_a_language_head_is_exported_under_its_own_class(tmp_path):
    reward = jaxllm.load(write_classifier(tmp_path / "reward", "qwen3", 1), dtype="float32")
    jaxllm.save(reward.replace(head=None), tmp_path / "saved", format="hf")
    assert jaxllm.read_config(tmp_path / "saved").origin.settings["architectures"] == ["Qwen3ForCausalLM"]


def test_a_classifier_is_neither_left_out_of_an_adapter_nor_taken_transposed(tmp_path):
    model = jaxllm.add_lora(on_mesh("qwen3").replace(head=HEADS["reward"]), KEY)
    with pytest.raises(ValueError, match="would leave out the classifier's head"):
        jaxllm.save(model, tmp_path / "saved", format="peft")
    with pytest.raises(ValueError, match=r"must be \[labels, 64\], not \[64, 1\]"):
        jaxllm.forward(model.replace(head=Classifier(np.ones((64, 1), np.float32))), [[1]])
