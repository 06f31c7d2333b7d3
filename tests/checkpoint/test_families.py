"""The families that transformers lacks, against a NumPy forward pass; and what configurations mean."""

import dataclasses
import math

import jax
import numpy as np
import pytest
import transformers
from checkpoints import (
    DATA,
    LONG_TOKENS,
    assert_close,
    assert_is_checkpoint,
    blueprint_of,
    log_softmax,
    logprobs,
    references,
    settings_of,
    tensors_of,
)

import jaxllm
from jaxllm.tokenizer import load_tokenizer

HIDDEN, HEADS, DIM, MLP, LAYERS, VOCAB = 64, 4, 16, 96, 2, 256
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_hidden_layers": LAYERS,
}


class Weights(dict):
    """Makes each tensor when the forward pass first asks for it."""

    def draw(self, name, *shape):
        return self.setdefault(
            name, np.random.default_rng(len(self)).normal(size=shape) / math.sqrt(shape[-1]) * 1.5
        )

    def linear(self, module, x, outputs, bias=False):
        y = x @ self.draw(f"{module}.weight", outputs, x.shape[-1]).T
        return y + self.draw(f"{module}.bias", outputs) if bias else y

    def norm(self, module, x, eps=1e-6):
        scale = self.setdefault(
            f"{module}.weight", np.random.default_rng(len(self)).uniform(0.5, 1.5, HIDDEN)
        )
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * scale


def attention(q, k, v, theta, query_scale=1):
    length = len(q)
    q, k, v = (y.reshape(length, -1, DIM) for y in (q, k, v))
    turn = np.exp(1j * np.arange(length)[:, None, None] * theta ** -np.arange(0, 1, 2 / DIM))
    q, k = ((y[..., : DIM // 2] + 1j * y[..., DIM // 2 :]) * turn for y in (q, k))
    heads = []
    for head in range(HEADS):
        shared = head * k.shape[1] // HEADS
        scores = (q[:, head] @ k[:, shared].conj().T).real * query_scale / math.sqrt(DIM)
        heads.append(np.exp(log_softmax(np.where(np.tri(length), scores, -np.inf))) @ v[:, shared])
    return np.hstack(heads)


def silu(x):
    return x / (1 + np.exp(-x))


def minicpm(w, tokens):
    table = w.draw("model.embed_tokens.weight", VOCAB, HIDDEN)
    x = table[tokens] * 12
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        h = w.norm(f"{layer}.input_layernorm", x)
        qkv = (w.linear(f"{layer}.self_attn.{name}_proj", h, HIDDEN) for name in "qkv")
        x = x + w.linear(f"{layer}.self_attn.o_proj", attention(*qkv, 1e4), HIDDEN) * 0.9 / math.sqrt(LAYERS)
        h = w.norm(f"{layer}.post_attention_layernorm", x)
        h = silu(w.linear(f"{layer}.mlp.gate_proj", h, MLP)) * w.linear(f"{layer}.mlp.up_proj", h, MLP)
        x = x + w.linear(f"{layer}.mlp.down_proj", h, HIDDEN) * 0.9 / math.sqrt(LAYERS)
    return w.norm("model.norm", x) / (HIDDEN / 16) @ table.T


def qwen1(w, tokens, trained=16):
    alpha = max(2 ** math.ceil(math.log2(len(tokens) / trained) + 1) - 1, 1)
    log_n = np.array([[math.log(n, trained) if n > trained else 1] for n in range(1, len(tokens) + 1)])
    x = w.draw("transformer.wte.weight", VOCAB, HIDDEN)[tokens]
    for layer in (f"transformer.h.{n}" for n in range(LAYERS)):
        qkv = w.linear(f"{layer}.attn.c_attn", w.norm(f"{layer}.ln_1", x, 1e-3), 3 * HIDDEN, bias=True)
        attended = attention(*np.split(qkv, 3, axis=1), 5e3 * alpha ** (DIM / (DIM - 2)), log_n)
        x = x + w.linear(f"{layer}.attn.c_proj", attended, HIDDEN)
        h = w.norm(f"{layer}.ln_2", x, 1e-3)
        h = w.linear(f"{layer}.mlp.w1", h, MLP) * silu(w.linear(f"{layer}.mlp.w2", h, MLP))
        x = x + w.linear(f"{layer}.mlp.c_proj", h, HIDDEN)
    return w.linear("lm_head", w.norm("transformer.ln_f", x, 1e-3), VOCAB)


def internlm2(w, tokens):
    theta = 1e6 * (2 * len(tokens) / 64 - 1) ** (DIM / (DIM - 2))
    x = w.draw("model.tok_embeddings.weight", VOCAB, HIDDEN)[tokens]
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        h = w.norm(f"{layer}.attention_norm", x)
        qkv = w.linear(f"{layer}.attention.wqkv", h, 8 * DIM, bias=True).reshape(len(x), 2, 4, DIM)
        attended = attention(qkv[:, :, :2], qkv[:, :, 2], qkv[:, :, 3], theta)
        x = x + w.linear(f"{layer}.attention.wo", attended, HIDDEN, bias=True)
        h = w.norm(f"{layer}.ffn_norm", x)
        h = silu(w.linear(f"{layer}.feed_forward.w1", h, MLP)) * w.linear(f"{layer}.feed_forward.w3", h, MLP)
        x = x + w.linear(f"{layer}.feed_forward.w2", h, HIDDEN)
    return w.linear("output", w.norm("model.norm", x), VOCAB)


MINICPM = {"intermediate_size": MLP, "scale_emb": 12, "scale_depth": 0.9, "dim_model_base": 16}
QWEN1 = {
    "intermediate_size": 2 * MLP,
    "kv_channels": DIM,
    "seq_length": 16,
    "rotary_emb_base": 5000,
    "layer_norm_epsilon": 1e-3,
}
INTERNLM2 = {"intermediate_size": MLP, "num_key_value_heads": 2, "bias": True, "rope_theta": 1e6}
INTERNLM2 |= {"max_position_embeddings": 64, "rope_scaling": {"type": "dynamic", "factor": 2.0}}


@pytest.mark.parametrize(
    ("family", "reference", "settings", "length"),
    [
        ("minicpm", minicpm, MINICPM, 40),
        ("fm9g", minicpm, MINICPM, 40),
        ("qwen", qwen1, QWEN1, 16),
        ("qwen", qwen1, QWEN1, 64),
        ("qwen", qwen1, QWEN1, 65),
        ("internlm2", internlm2, INTERNLM2, 100),
    ],
)
def test_against_numpy(family, reference, settings, length):
    weights, tokens = Weights(), LONG_TOKENS[:length]
    wanted = log_softmax(reference(weights, tokens))
    config = {"model_type": family, **SIZES, **settings}
    model = jaxllm.load(
        weights, config=config, mesh=jaxllm.make_mesh(model=min(jax.device_count(), 2)), dtype="float32"
    )
    assert_close(logprobs(model, tokens), wanted)


def test_fm9g7b_is_scaled_only_if_its_configuration_says_so():
    def read(family, settings):
        model = blueprint_of({"model_type": family, "tie_word_embeddings": False, **SIZES, **settings})
        return model.replace(config=dataclasses.replace(model.config, family=""))

    assert read("fm9g7b", MINICPM) == read("minicpm", MINICPM)
    assert read("fm9g7b", {"intermediate_size": MLP}) == read("llama", {"intermediate_size": MLP})


def test_an_early_minicpm_has_no_model_type_and_calls_longrope_su():
    factors = {"short_factor": [1.0] * (DIM // 2), "long_factor": [2.0] * (DIM // 2)}
    early = {"architectures": ["MiniCPMForCausalLM"], "rope_scaling": {"type": "su", **factors}}
    late = {"model_type": "minicpm", "rope_scaling": {"rope_type": "longrope", **factors}}
    assert blueprint_of(SIZES | MINICPM | early) == blueprint_of(SIZES | MINICPM | late)


def test_fused_rows_survive_an_awq_export(tmp_path):
    weights = Weights()
    internlm2(weights, LONG_TOKENS)
    model = jaxllm.load(
        weights, config={"model_type": "internlm2", **SIZES, **INTERNLM2}, quantize="int4", group_size=32
    )
    jaxllm.save(model, tmp_path, format="hf")
    for name in "qkv":
        before, after = (
            getattr(each.layers[1].mixer, name).weight for each in (model, jaxllm.load(tmp_path))
        )
        np.testing.assert_array_equal(before.arrays[0], after.arrays[0])


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2", "gemma3_text", "gpt2"]
)
def test_absent_keys_mean_what_they_do_to_transformers(family):
    given = {"vocab_size": 256, "hidden_size": 2048, "num_attention_heads": 32, "num_hidden_layers": 30}
    given |= {"eos_token_id": 3, "pad_token_id": 0, "bos_token_id": 1}
    given |= {} if family == "gpt2" else {"intermediate_size": 96, "use_sliding_window": True}
    spelt_out = transformers.AutoConfig.for_model(family, **given).to_dict()
    assert jaxllm.read_config({"model_type": family, **given}) == jaxllm.read_config(spelt_out)


def test_transformers_4_and_5_spell_the_same_model():
    old = settings_of("llama3-rope")
    new = {**old, "rope_parameters": {**old["rope_scaling"], "rope_theta": old["rope_theta"]}}
    del new["rope_theta"], new["rope_scaling"]
    assert jaxllm.read_config(new) == jaxllm.read_config(old)


def test_scaling_added_to_a_transformers_5_file_keeps_its_theta():
    yarn = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}}
    added = jaxllm.read_config(settings_of("qwen3") | yarn)
    assert added == jaxllm.read_config(
        settings_of("qwen3") | yarn | {"rope_parameters": None, "rope_theta": 1e6}
    )
    assert added.max_len == 2048


def test_attn_factor_multiplies_the_amplitude_of_yarn():
    """DeepSeek-R1-0528-Qwen3-8B cancels that amplitude in this way."""
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    model = blueprint_of(settings_of("qwen3") | {"rope_scaling": yarn | {"attn_factor": 0.8782488562869419}})
    assert model.layers[0].mixer.rope.amplitude == pytest.approx(1)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_3_inside_its_multimodal_wrapper(prefix):
    text = {
        key: value
        for key, value in settings_of("gemma3").items()
        if key not in ("rope_parameters", "layer_types")
    }
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    tensors = {name.replace("model.", prefix): tensor for name, tensor in tensors_of("gemma3").items()}
    tensors["vision_tower.patches.weight"] = np.ones(3)
    model = jaxllm.load(tensors, config={"model_type": "gemma3", "text_config": text}, dtype="float32")
    assert_is_checkpoint(model, "gemma3")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama-3.1-8b", 8_030_261_248),
        ("llama-3.1-70b", 70_553_706_496),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen2.5-32b", 32_763_876_352),
        ("llama-3.2-1b", 1_235_814_400),
        ("qwen3-8b", 8_190_735_360),
        ("qwen3-0.6b", 596_049_920),
        ("qwen2.5-1.5b", 1_543_714_304),
        ("qwen3-30b-a3b", 30_532_122_624),
    ],
)
def test_named_shapes_have_the_published_number_of_parameters(name, parameters):
    model = jax.eval_shape(lambda key: jaxllm.init(name, key), jax.random.key(0))
    assert sum(array.size for array in jax.tree.leaves(model)) == parameters


def test_qwen_1_tokenizer_gives_the_ids_of_tiktoken():
    tokenizer = load_tokenizer(DATA / "qwen-tokenizer")
    for text, ids in references()["tiktoken"].items():
        assert tokenizer(text)["input_ids"] == ids
        assert tokenizer.decode(ids) == text
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False, add_generation_prompt=True
    )
    assert chat == (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    )


def test_qwen_1_stops_at_the_end_of_a_turn():
    settings = {"model_type": "qwen", **SIZES, **QWEN1, "vocab_size": 151936, "eos_token_id": 151643}
    assert jaxllm.read_config(settings).eos_token_ids == (151643, 151645)
