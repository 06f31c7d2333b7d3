"""Ids to text, against the tokenizer's own decoding of the whole sequence."""

import functools
import os
import random
import re
import time

import pytest
import vocabularies
from tokenizers import Tokenizer, decoders, models
from vocabularies import KINDS, SPECIAL

from jaxllm.tokenizer.detokenizer import Detokenizer, whole_text
from jaxllm.tokenizer.vocabulary import Vocabulary

A = SPECIAL.index("<|a|>")
ODD = (*SPECIAL, "\ufffd", "\n鳥😀", "<0x41>")


@functools.cache
def made(kind):
    backend = vocabularies.backend(kind)
    backend.add_tokens(["<think>", "naïve", " 鳥 "])
    return backend, Vocabulary(backend)


def encode(backend, text):
    return backend.encode(text, add_special_tokens=False).ids


def decode(backend, tokens, skip):
    """The tokenizer's text, except that one bad byte-fallback token does not spoil its whole run."""
    if backend.token_to_id("<0x41>") is None:
        return backend.decode(tokens, skip)
    names = [backend.id_to_token(token) or "" for token in tokens if not (skip and token < len(SPECIAL))]

    def mend(run):
        text = bytes.fromhex(re.sub("<0x|>|\0", "", run[0])).decode(errors="replace")
        return "".join(f"<0x{byte:02X}>\0" for byte in text.encode())

    mended = re.sub("(<0x..>\0)+", mend, "".join(f"{name}\0" for name in names if name))
    return backend.decoder.decode(mended.split("\0")[:-1])


def added(backend, prompt, tokens, skip):
    before, whole = decode(backend, prompt, skip), decode(backend, prompt + tokens, skip)
    return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071


def stream(vocabulary, prompt, tokens, min_tokens=0, **options):
    """The text, the stop string, and how many tokens it took. Checks that what was settled stays."""
    detokenizer, sent, stop, count = Detokenizer(vocabulary, prompt, **options), "", None, 0
    while count < len(tokens) and not stop:
        sent += detokenizer.between(len(sent), detokenizer.settled)
        count += 1
        stop = detokenizer.add([tokens[count - 1]], last=count == len(tokens), may_stop=count > min_tokens)
    assert detokenizer.text.startswith(sent)
    return detokenizer.text, stop, count


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_text_cut_anywhere_is_decoded_as_the_tokenizer_does(kind, skip):
    (backend, vocabulary), rng = made(kind), random.Random(0)
    for _ in range(300):
        tokens = encode(backend, vocabularies.random_text(rng, ODD))
        whole = backend.decode(tokens, skip)
        assert whole_text(vocabulary, [], tokens, skip) == decode(backend, tokens, skip) == whole
        first, last = sorted(rng.randint(0, len(tokens)) for _ in range(2))
        prompt, tokens = tokens[:first], tokens[first:last]
        text, _, _ = stream(vocabulary, prompt, tokens, skip_special_tokens=skip)
        assert text == whole_text(vocabulary, prompt, tokens, skip) == added(backend, prompt, tokens, skip)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_any_ids_add_to_the_prompt_what_the_whole_has(kind, skip):
    (backend, vocabulary), rng = made(kind), random.Random(1)
    pools = range(len(SPECIAL)), range(backend.get_vocab_size() + 5), encode(backend, "Ж😀 \ufffd\ud7ff")
    for _ in range(1000):
        prompt, tokens = ([rng.choice(rng.choice(pools)) for _ in range(rng.randint(1, 8))] for _ in range(2))
        text, _, _ = stream(vocabulary, prompt, tokens, skip_special_tokens=skip)
        assert text == whole_text(vocabulary, prompt, tokens, skip) == added(backend, prompt, tokens, skip)


@pytest.mark.parametrize(
    "decoder",
    [None, decoders.Metaspace(), decoders.WordPiece(), decoders.BPEDecoder(), decoders.Fuse()],
    ids=lambda decoder: type(decoder).__name__,
)
def test_other_decoders_keep_their_spaces(decoder):
    names = ["<s>", "▁", "▁a", "▁▁b", "c", "##d", "e</w>", ".", "\ufffd"]
    backend, rng = Tokenizer(models.BPE({name: id for id, name in enumerate(names)}, [])), random.Random(2)
    backend.add_special_tokens(["<s>"])
    backend.decoder = decoder
    vocabulary = Vocabulary(backend)
    for _ in range(200):
        prompt, tokens = (rng.choices(range(len(names)), k=rng.randint(1, 4)) for _ in range(2))
        tokens, skip = [*tokens, 4], rng.random() < 0.5
        prompt = [4, *prompt] if isinstance(decoder, decoders.BPEDecoder) else prompt  # It panics on no text.
        assert stream(vocabulary, prompt, tokens, skip_special_tokens=skip)[0] == added(
            backend, prompt, tokens, skip
        )


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_first_stop_string_to_end_cuts_the_text(kind, skip):
    """Here a skipped token is one character, so a stop string has all of it or none."""
    (backend, vocabulary), rng = made(kind), random.Random(3)
    mark, prompt = "§" if skip else "<|a|>", encode(backend, "Hello")
    for _ in range(300):
        tokens = encode(backend, "a" + vocabularies.random_text(rng, ["<|a|>"]))
        texts = [added(backend, prompt, tokens[:count], False) for count in range(len(tokens) + 1)]
        texts = [text.rstrip("\ufffd").replace("<|a|>", mark) for text in texts]
        stops = [texts[-1][at : at + rng.randint(1, 7)] for at in rng.choices(range(len(texts[-1])), k=2)]
        stops = [stop.strip("<|>") if "§" in stop else stop for stop in stops]  # Or it has part of another.
        include, least = rng.random() < 0.5, rng.randint(0, 3)

        def matches(count, stop, texts=texts):
            old, text = (
                each if "§" in stop else each.replace("§", "") for each in texts[count - 1 : count + 1]
            )
            if (start := text.find(stop, max(0, len(old) - len(stop) + 1))) >= 0:
                through, before = (text[:end].replace("§", "") for end in (start + len(stop), start))
                yield count, len(through), len(before), stop.replace("§", "<|a|>"), through, before

        found = [each for n in range(least + 1, len(texts)) for stop in stops for each in matches(n, stop)]
        whole = texts[-1].replace("§", "")
        count, _, _, stop, through, before = min(found, default=(len(tokens), 0, 0, None, whole, whole))
        options = {
            "stop": [each.replace("§", "<|a|>") for each in stops],
            "include_stop_str_in_output": include,
        }
        result = stream(vocabulary, prompt, tokens, least, skip_special_tokens=skip, **options)
        assert result == (through if include else before, stop, count)


def test_part_of_a_skipped_token_is_no_stop_string():
    backend, vocabulary = made("byte-level")
    tokens = encode(backend, "x<|a|>y<|a|>z")
    assert stream(vocabulary, [], tokens, stop=["a", "|>y", "<|a|>z"]) == ("xy", "<|a|>z", 5)
    cut_short = [*encode(backend, "x😀")[:-1], A]
    assert stream(vocabulary, [], [*cut_short, A], stop=["<|a|>"]) == ("x\ufffd", "<|a|>", 5)


@pytest.mark.parametrize("text", ["<|a|>", "😀", "Why"], ids=["special", "stray byte", "word"])
def test_a_token_costs_no_more_after_many_others(text):
    backend, vocabulary = made("sentencepiece")
    run = encode(backend, text)[-1:]
    detokenizer = Detokenizer(vocabulary, [], stop=["<|a|>!"])

    def seconds(count):
        started = time.process_time()
        for _ in range(count):
            detokenizer.add(run)
        return time.process_time() - started

    early = min(seconds(500) for _ in range(5))
    seconds(50_000)
    assert min(seconds(500) for _ in range(5)) < 4 * early
