"""A small checkpoint, a tokenizer for it, and references that share no code with the engine."""

import contextlib
import functools
import json
from pathlib import Path

import jax
import numpy as np
from scipy import special
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import jaxllm

DATA = Path(__file__).parents[1] / "data"
CHECKPOINT = DATA / "checkpoints" / "llama3-rope"
RECORDED = json.loads((DATA / "generations.json").read_text())
VOCAB, TOKENIZER_IDS, BOS, EOS = 256, 248, 1, 2
PAGE = 16
# Engines of these sizes share their programs: two bodies for decoding, one for prefill.
SIZES = {"max_len": 128, "max_batch": 4, "max_batch_tokens": 32, "cache_tokens": 512, "page_size": PAGE}
FLAGS = ["--dtype=float32", *(f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items())]
TEMPLATE = (
    "{{ bos_token }}{{ prefix }}{% for tool in tools or [] %}[{{ tool.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


@functools.cache
def model():
    return jaxllm.load(CHECKPOINT, dtype="float32")


@functools.cache
def tokenizer():
    """A token's id is its byte. It adds a BOS, and has fewer ids than the model's head has rows."""
    from transformers import PreTrainedTokenizerFast

    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    names = [chr(byte if byte in printable else 256 + others.index(byte)) for byte in range(TOKENIZER_IDS)]
    names[BOS], names[EOS] = "<s>", "</s>"
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def engine(source=None, **options):
    return jaxllm.LLM(source or model(), **{**SIZES, **options})


def prompts(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, TOKENIZER_IDS, length).tolist() for length in lengths]


def logits(tokens, source=None):
    """After each of the tokens, from the forward pass that has no cache."""
    padded = np.pad(tokens, (0, SIZES["max_len"] - len(tokens)))[None]
    return np.asarray(jaxllm.forward(source or model(), padded), np.float64)[0, : len(tokens)]


def logprobs(completion, source=None):
    """The distribution that each of the completion's tokens followed."""
    rows = logits(completion.prompt_tokens + completion.tokens, source)
    return special.log_softmax(rows[len(completion.prompt_tokens) - 1 : -1], -1)


def assert_right(completions, greedy=True, source=None):
    for completion in completions:
        expected = logprobs(completion, source)
        chosen = expected[np.arange(len(expected)), completion.tokens]
        np.testing.assert_allclose(completion.logprobs, chosen, atol=1e-4, rtol=0)
        assert not greedy or completion.tokens == expected.argmax(-1).tolist()


def spelling(tokens):
    """Options that make any model write these distinct tokens, if the prompt has none of them."""
    bias = {token: 100.0 * (len(tokens) - place) for place, token in enumerate(tokens)}
    return {"logit_bias": bias, "repetition_penalty": 1e4, "temperature": 0, "max_tokens": len(tokens)}


@contextlib.contextmanager
def no_compilation():
    events = []

    def listen(event, duration, **details):
        if event.endswith("to_mlir_module_duration"):  # XLA may still be at work for an earlier call.
            events.append((event, details))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not events


def assert_beams(beams, case):
    assert [beam.tokens for beam in beams] == case["tokens"]
    scores = [sum(beam.logprobs) / len(beam.tokens) ** case["options"]["length_penalty"] for beam in beams]
    np.testing.assert_allclose(scores, case["scores"], atol=1e-4)
    assert all((beam.finish_reason == "stop") == (beam.tokens[-1] in case["eos"]) for beam in beams)
