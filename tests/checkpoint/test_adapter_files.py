"""Every file that comes with an adapter is applied as transformers and PEFT apply it, or refused."""

import json
import shutil

import numpy as np
import pytest
import tokenizers
from checkpoints import ADAPTERS, expected, tensors_of, write_variant

import jaxllm
from jaxllm.tokenizer import own_tokenizer

NAME = "llama3-rope"
SHORT = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
HELLO = [{"role": "user", "content": "w5"}]


def assert_is_adapted(model):
    scores = jaxllm.score(model, expected(NAME)[0][None])[0]
    np.testing.assert_allclose(scores, np.load(ADAPTERS / NAME / "logprobs.npy"), atol=1e-4)


def write_adapter(folder, **changes):
    file = shutil.copytree(ADAPTERS / NAME, folder, dirs_exist_ok=True) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


def template(first):
    return first + " {{ messages[0].content }}"


def write_tokenizer(folder, eos, words=range(256), **settings):
    model = tokenizers.models.WordLevel({f"w{word}": number for number, word in enumerate(words)}, "w0")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.fixture
def base(tmp_path):
    folder = write_variant(tmp_path / "base[1]*", NAME, {"eos_token_id": 2})
    write_tokenizer(folder, "w2")
    (folder / "chat_template.jinja").write_text(template("w10"))
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    return folder


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "adapter[2]?")


def prompt_of(model):
    return own_tokenizer(model.config).apply_chat_template(HELLO)["input_ids"]


def test_an_adapter_without_a_tokenizer_keeps_the_models(base, adapter):
    model = jaxllm.load(base, adapter=adapter)
    assert (prompt_of(model), model.config.eos_token_ids) == ([10, 5], (2,))


def test_an_adapters_tokenizer_template_and_eos_are_used_and_saved(base, adapter, tmp_path):
    write_tokenizer(adapter, "w200", range(255, -1, -1), chat_template=template("w30"))
    model = jaxllm.load(base, adapter=adapter)
    jaxllm.save(model, tmp_path / "saved")
    for each in (model, jaxllm.load(tmp_path / "saved")):
        assert (prompt_of(each), each.config.eos_token_ids) == ([225, 250], (2, 55))
    assert json.loads((tmp_path / "saved/generation_config.json").read_text()) == {"temperature": 0.5}


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapters_template_alone_goes_with_the_models_vocabulary(file, base, adapter):
    settings = json.loads((base / "tokenizer_config.json").read_text()) | {"chat_template": template("w30")}
    (adapter / file).write_text(json.dumps(settings) if file.endswith("json") else template("w30"))
    assert prompt_of(jaxllm.load(base, adapter=adapter)) == [30, 5]


@pytest.mark.slow
def test_chat_follows_an_adapters_template_and_stops_at_its_eos(base, adapter, tmp_path):
    (adapter / "chat_template.jinja").write_text(template("w30"))
    (adapter / "generation_config.json").write_text('{"eos_token_id": 77}')
    llm = jaxllm.LLM(base, adapter=adapter, max_len=32)
    (out,) = llm.chat(HELLO, max_tokens=4, logit_bias={77: 100})
    assert (list(out.prompt_tokens), out.finish_reason) == ([30, 5], "stop")
    jaxllm.save(llm.model, tmp_path / "saved")
    assert json.loads((tmp_path / "saved/generation_config.json").read_text()) == {"eos_token_id": 77}


@pytest.mark.slow
def test_a_tokenizer_that_is_named_beats_the_adapters_and_adds_its_eos(base, adapter, tmp_path):
    write_tokenizer(adapter, "w200", chat_template=template("w30"))
    write_tokenizer(tmp_path, "w77", chat_template=template("w40"))
    llm = jaxllm.LLM(base, adapter=adapter, tokenizer=tmp_path, max_len=32)
    (out,) = llm.chat(HELLO, max_tokens=4, logit_bias={77: 100})
    assert (out.prompt_tokens, out.finish_reason) == ([40, 5], "stop")


def test_an_adapter_beside_the_weights_is_applied_once(base, adapter):
    write_adapter(base)
    assert_is_adapted(jaxllm.load(base))
    assert_is_adapted(jaxllm.load(base, adapter=base))
    for call in (jaxllm.load, jaxllm.info):
        with pytest.raises(ValueError, match="has an adapter of its own"):
            call(base, adapter=adapter)


def test_an_adapter_beside_the_weights_is_not_dropped_in_silence(base):
    write_adapter(base, use_dora=True)
    for call in (jaxllm.load, jaxllm.info):
        with pytest.raises(ValueError, match="use_dora"):
            call(base)
    (base / "adapter_config.json").unlink()
    with pytest.warns(UserWarning, match="is not applied"):
        jaxllm.load(base)


def test_a_hub_id_with_merged_weights_and_their_adapter_runs_over_the_base_that_it_names(hub):
    write_variant(hub.root / "base", NAME)
    merged = write_variant(hub.root / "tuned", NAME, tensors={k: -v for k, v in tensors_of(NAME).items()})
    write_tokenizer(write_adapter(merged, base_model_name_or_path="someone/base"), "w9")
    jaxllm.info("someone/tuned")
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)
    for model in (jaxllm.load("someone/tuned"), jaxllm.load("someone/base", adapter="someone/tuned")):
        assert_is_adapted(model)
        assert own_tokenizer(model.config).eos_token_id == model.config.eos_token_ids[-1] == 9


@pytest.mark.parametrize("named", ["/content/model", None, "someone/absent"])
def test_a_hub_id_whose_adapter_has_no_base_is_refused(named, hub):
    write_adapter(write_variant(hub.root / "tuned", NAME), base_model_name_or_path=named)
    with pytest.raises(ValueError, match=r"has an adapter for .* give this as adapter="):
        jaxllm.load("someone/tuned")


@pytest.mark.parametrize(
    "changes",
    [
        {"unsloth_training_method": "lora", "note": {"by": "a trainer"}},
        {"unsloth_training_method": "lora", "peft_version": "1.0.0"},
        {"loftq_config": {"loftq_bits": 4}, "runtime_config": {"ephemeral_gpu_offload": False}},
        {"init_lora_weights": "mica"},
        {"target_modules": r".*\.\w+_proj"},
        {"layers_to_transform": [0, 1], "target_modules": SHORT, "exclude_modules": ["proj"]},
    ],
)
def test_settings_that_do_not_change_pefts_result_are_ignored(changes, base, tmp_path):
    assert_is_adapted(jaxllm.load(base, adapter=write_adapter(tmp_path / "adapter", **changes)))


@pytest.mark.parametrize(
    "changes",
    [
        {"target_modules": ["lm_head"]},
        {"exclude_modules": ".*q_proj"},
        {"layers_to_transform": 0, "target_modules": SHORT},
    ],
)
def test_weights_that_peft_would_leave_out_are_refused(changes, base, tmp_path):
    with pytest.raises(ValueError, match=f"its {next(iter(changes))} leaves out"):
        jaxllm.load(base, adapter=write_adapter(tmp_path / "adapter", **changes))


def test_an_adapter_loaded_later_brings_its_files_though_the_models_folder_is_gone(base, adapter):
    (adapter / "chat_template.jinja").write_text(template("w30"))
    (adapter / "generation_config.json").write_text('{"eos_token_id": 77}')
    plain = jaxllm.load(base)
    shutil.rmtree(base)
    model = jaxllm.load_adapter(plain, adapter)
    assert (prompt_of(model), model.config.eos_token_ids) == ([30, 5], (2, 77))
    assert (prompt_of(plain), plain.config.eos_token_ids) == ([10, 5], (2,))
