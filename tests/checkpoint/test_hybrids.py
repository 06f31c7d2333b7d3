"""Qwen3.5 and Gemma 4 through the pure functions, against transformers and PEFT."""

import jax
import numpy as np
import pytest
import safetensors.numpy
from checkpoints import (
    CHECKPOINTS,
    COMPRESSED_HYBRIDS,
    DATA,
    GEMMA4,
    HYBRID_ADAPTERS,
    HYBRID_GRADIENTS,
    HYBRID_INT4,
    RECURRENT,
    assert_close,
    assert_is_checkpoint,
    cached_logprobs,
    expected,
    gradient_tokens,
    log_softmax,
    logprobs,
    of_next_tokens,
    on_mesh,
    probed_leaves,
    settings_of,
    tensors_of,
    write_variant,
)
from mixtures import with_trained_adapters

import jaxllm
from jaxllm.model.specs import weights

ALL = [*RECURRENT, *GEMMA4]
UNUSUAL = ["qwen3_5", "gemma4-shared"]  # In what their layers keep.
KEY, TOKENS = jax.random.key(0), np.random.default_rng(0).integers(3, 256, (2, 150))
slow = pytest.mark.slow


@pytest.mark.parametrize("sizes", [(1, 1), pytest.param((1, 4), marks=slow)], ids=str)
@pytest.mark.parametrize("name", ALL)
def test_whole_and_cached_logprobs_are_transformers(name, sizes):
    tokens, recorded = expected(name)
    assert_is_checkpoint(model := on_mesh(name, sizes), name)
    assert_close(cached_logprobs(model, tokens), recorded)


@slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *((name, (1, 1)) for name in HYBRID_GRADIENTS),
        ("qwen3_5", (1, 2, 1, 2)),
        ("gemma4-shared", (1, 2, 1, 2)),
    ],
    ids=str,
)
def test_gradients_equal_pytorchs(name, sizes):
    """The meshes are of data by model by expert by fsdp devices."""
    gradient = jax.jit(jax.grad(lambda model, tokens: jaxllm.score(model, tokens).mean()))
    ours = probed_leaves(gradient(on_mesh(name, sizes), gradient_tokens(name)))
    with np.load(DATA / "hybrid_gradients.npz") as recorded:
        for path, leaf in ours.items():
            theirs = recorded[name + path]
            assert np.abs(leaf - theirs).max() <= 1e-3 * np.abs(theirs).max(), path


@slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_pefts_adapters_on_every_linear_layer(name, tmp_path):
    tokens, _ = expected(name)
    jaxllm.save(jaxllm.load_adapter(on_mesh(name), HYBRID_ADAPTERS / name), tmp_path / "out")
    model, recorded = (
        jaxllm.load(tmp_path / "out", dtype="float32"),
        np.load(HYBRID_ADAPTERS / name / "logprobs.npy"),
    )
    assert_close(of_next_tokens(logprobs(model, tokens), tokens), recorded)
    llm = jaxllm.LLM(on_mesh(name), adapters={"tuned": model}, max_len=64, max_batch=1)
    assert_close(llm.score([tokens.tolist()], adapter="tuned")[0], recorded)


@slow
@pytest.mark.parametrize("name", ["qwen3_5-moe", "gemma4-moe"])
def test_adapters_on_a_multimodal_models_experts_keep_their_ranks_and_scales(name, tmp_path):
    """`gate` and `up` share a stack of twice the rank, which the settings name as the wrapper does."""
    model = with_trained_adapters(on_mesh(name))
    jaxllm.save(model, tmp_path / "out", format="peft")
    again = jaxllm.load_adapter(on_mesh(name), tmp_path / "out")
    ours, theirs, base = (logprobs(each, TOKENS[0, :48]) for each in (again, model, on_mesh(name)))
    assert_close(ours, theirs)
    assert np.abs(ours - base).max() > 0.1


@slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_packed_sequences_score_as_they_do_alone(name):
    packed = jaxllm.score(
        on_mesh(name), TOKENS, segment_ids=np.tile(np.arange(150) >= 70, (2, 1)).astype(int)
    )
    np.testing.assert_allclose(packed[:, 70:], jaxllm.score(on_mesh(name), TOKENS[:, 70:]), atol=1e-4)


@slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_samples_of_one_prompt_have_the_logprobs_that_scoring_gives(name):
    model, lengths = on_mesh(name), np.array([150, 3])
    out = jaxllm.generate(model, TOKENS, lengths, KEY, n=3, max_tokens=90, ignore_eos=True)
    scores = np.asarray(jaxllm.score(model, out.sequences))
    for row, length in enumerate(lengths.repeat(3)):
        np.testing.assert_allclose(out.logprobs[row], scores[row, length - 1 :][:90], atol=1e-4)
    assert len(np.unique(out.tokens, axis=0)) == 6


def test_a_recurrent_cache_is_copied_by_take_and_rewinds_only_to_nothing():
    model, (tokens, recorded) = on_mesh("qwen3_5"), expected("qwen3_5")
    _, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 1, 48), tokens[None, :-4], all_logits=True)
    for _ in range(2):
        logits, longer = jaxllm.decode(model, cache.take([0]), tokens[-4:-3])
        assert_close(log_softmax(logits)[0], recorded[-4])
    with pytest.raises(ValueError, match=r"rewound by 1 tokens.*recurrent layer's state cannot forget"):
        longer.truncate(44)
    logits, longer = jaxllm.decode(model, jax.jit(lambda cache: cache.truncate(44))(longer), tokens[:1])
    assert np.isnan(logits).all()
    assert_close(log_softmax(jaxllm.decode(model, longer.truncate(0), tokens[:1])[0])[0], recorded[0])


@slow
def test_attention_probabilities_of_layers_that_share_keys():
    def keep(state, layer, x, positions):
        return x, state.at[layer].set(x.sum(-1).mean())

    tokens, recorded = expected("gemma4-shared")
    model = on_mesh("gemma4-shared")
    logits, sums = jaxllm.forward(
        model, tokens[None], hook={"probabilities": keep}, hook_state=jax.numpy.zeros(5)
    )
    assert_close(log_softmax(logits[0]), recorded)
    np.testing.assert_allclose(sums, 1, atol=1e-5)


@slow
@pytest.mark.parametrize("name", ALL)
def test_an_export_has_the_files_own_tensors(name, tmp_path):
    jaxllm.save(on_mesh(name), tmp_path / "out", format="hf")
    ours = safetensors.numpy.load_file(tmp_path / "out" / "model.safetensors")
    theirs = {key.replace(".language_model", ""): value for key, value in tensors_of(name).items()}
    assert {key for key in theirs if "vis" not in key} == set(ours)
    for key, tensor in ours.items():
        np.testing.assert_allclose(
            np.float32(tensor), np.float32(theirs[key]), atol=2e-7, rtol=0, err_msg=key
        )
    assert_is_checkpoint(jaxllm.load(tmp_path / "out", dtype="float32"), name)


@slow
@pytest.mark.parametrize("name", UNUSUAL)
def test_a_calibrated_model_is_close_and_is_saved_whole(name, tmp_path):
    model = jaxllm.quantize(source := on_mesh(name, (1, 2)), "int8", np.tile(TOKENS, (2, 1)))
    linears = [each for each in weights(model).values() if hasattr(each, "exact")]
    assert all(bool(each.group_size) != each.exact for each in linears)
    ours, theirs = (logprobs(each, TOKENS[0, :48]) for each in (model, source))
    assert 0 < (np.exp(theirs) * (theirs - ours)).sum(-1).mean() < 1e-2
    jaxllm.save(model, tmp_path / "out")
    jax.tree.map(
        np.testing.assert_array_equal,
        *map(jax.tree.leaves, (jaxllm.load(tmp_path / "out", mesh=model.mesh, dtype="float32"), model)),
    )


@slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("name", COMPRESSED_HYBRIDS)
def test_llm_compressors_files_score_as_in_transformers_after_a_save(name, tmp_path):
    jaxllm.save(jaxllm.load(HYBRID_INT4 / name, dtype="float32"), tmp_path / "out")
    model = jaxllm.load(tmp_path / "out", mesh=jaxllm.make_mesh(1, 2), dtype="float32")
    assert model.layers[0].ffn.down.group_size == 16
    scores = jaxllm.LLM(model, max_len=64, max_batch=1).score([expected(name)[0].tolist()])
    assert_close(scores[0], np.load(HYBRID_INT4 / name / "logprobs.npy"))


@slow
def test_changed_models_are_saved_and_loaded(tmp_path):
    qwen = on_mesh("qwen3_5")
    changed = qwen.replace(layers=qwen.layers[::2]), jaxllm.resize_vocabulary(on_mesh("gemma4-shared"), 260)
    odd = qwen.layers[0].replace(mixer=qwen.layers[0].mixer.replace(eps=0.1))
    for index, model in enumerate([*changed, qwen.replace(layers=[odd])]):
        jaxllm.save(model, folder := tmp_path / str(index))
        again = jaxllm.load(folder, dtype="float32")
        np.testing.assert_array_equal(logprobs(again, TOKENS[0, :8]), logprobs(model, TOKENS[0, :8]))


@pytest.mark.parametrize(
    ("name", "extra"),
    [
        ("qwen3_5", ["mtp.fc.weight", "model.visual.merger.norm.weight"]),
        (
            "gemma4-shared",
            ["model.layers.3.self_attn.k_proj.weight", "model.layers.4.self_attn.k_norm.weight"],
        ),
    ],
)
def test_tensors_that_text_does_not_use_are_passed_over(name, extra, tmp_path):
    folder = write_variant(tmp_path, name, tensors=dict.fromkeys(extra, np.ones(3, np.float32)))
    assert_is_checkpoint(jaxllm.load(folder, dtype="float32"), name)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("qwen3_5", {"linear_num_key_heads": 3}, "does not divide the 8 value heads"),
        ("qwen3_5", {"linear_conv_kernel_dim": 10**6}, "linear_conv_kernel_dim"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "'sliding_attention' are not supported"),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}, "'linear_attention' are not supported"),
        ("gemma4-shared", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-shared", {"num_kv_shared_layers": 4}, "layer 1 shares keys and values, but no earlier"),
        ("gemma4-shared", {"per_layer_config": {"1": {"hidden_size": 8}}}, "per-layer setting 'hidden_size'"),
        ("gemma4-shared", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gemma4-shared", {"enable_moe_block": True}, "num_experts"),
    ],
)
def test_settings_that_would_change_the_result_are_refused(name, settings, message):
    with pytest.raises(ValueError, match=message):
        jaxllm.read_config(settings_of(name) | settings)


def test_per_layer_embeddings_need_tokens_and_all_their_layers():
    model = on_mesh("gemma4-shared")
    with pytest.raises(ValueError, match="embeds cannot stand for tokens"):
        jaxllm.forward(model, None, embeds=np.zeros((1, 2, 64), np.float32))
    with pytest.raises(ValueError, match="layer_embedding is for 5 layers, but there are 4"):
        jaxllm.forward(model.replace(layers=model.layers[:4]), TOKENS)


def test_info_gives_the_states_beside_the_pages():
    info = jaxllm.info(CHECKPOINTS / "qwen3_5", max_batch=3)
    assert info.state_bytes == 2 * 4 * (8 * 8 * 16 + 3 * (2 * 32 + 128 + 16) + 1)
    assert info.token_bytes == 2 * 2 * 32 * 4 and "GB for 6 states" in repr(info)
