"""Writes generations.json: what transformers generates, in float32. Needs PyTorch, which the tests do not."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parent.parent)]

from checkpoints import LONG_TOKENS, references, write_variant  # noqa: E402

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, in a village by the sea,"]
CONVERSATION = [{"role": "user", "content": "What is 2 + 2? Answer briefly."}]


def greedy(model, ids, max_tokens, **options):
    out = model.generate(
        torch.tensor([ids]),
        do_sample=False,
        max_new_tokens=max_tokens,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    tokens = out.sequences[0, len(ids) :].tolist()
    logprobs = torch.cat(out.logits).log_softmax(-1)[range(len(tokens)), tokens]
    return {"prompt": ids, "tokens": tokens, "logprobs": [round(value, 6) for value in logprobs.tolist()]}


def beams(model, ids, eos, width, max_tokens, length_penalty=1.0):
    out = model.generate(
        torch.tensor([ids]),
        do_sample=False,
        max_new_tokens=max_tokens,
        num_beams=width,
        num_return_sequences=width,
        length_penalty=length_penalty,
        eos_token_id=eos,
        pad_token_id=eos[0],
        output_scores=True,
        return_dict_in_generate=True,
    )
    lengths = (out.beam_indices >= 0).sum(1)
    return {
        "prompt": ids,
        "eos": eos,
        "options": {"width": width, "max_tokens": max_tokens, "length_penalty": length_penalty},
        "tokens": [
            row[len(ids) :][:length].tolist() for row, length in zip(out.sequences, lengths, strict=True)
        ],
        "scores": [round(value, 6) for value in out.sequences_scores.tolist()],
    }


def past_the_trained_length(variant, trained_len):
    """Prompts that end before it, at it and after it. Dynamic NTK has state, so each gets a new model."""

    def model():
        with tempfile.TemporaryDirectory() as folder:
            write_variant(Path(folder), **references()["variants"][variant]["recipe"])
            return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    prompts = [LONG_TOKENS[:length] for length in (26, trained_len, trained_len + 6)]
    return {
        "greedy": [greedy(model(), ids, 48, eos_token_id=None) for ids in prompts],
        "beams": beams(model(), LONG_TOKENS[: trained_len - 4], [2], 2, 10),
    }


def main():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    smol = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompts = [tokenizer(text)["input_ids"] for text in PROMPTS]
    chat = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    tiny = AutoModelForCausalLM.from_pretrained(HERE / "checkpoints" / "llama3-rope", dtype=torch.float32)
    tiny_prompts = [list(range(start, start + length)) for start, length in ((10, 5), (60, 16), (100, 39))]
    many_eos = list(range(2, 256, 12))  # So that beams end at all lengths.
    record = {
        "texts": PROMPTS,
        "conversation": CONVERSATION,
        "smollm2_greedy": [greedy(smol, ids, 24) for ids in [*prompts, chat]],
        "smollm2_beams": [beams(smol, ids, [2], 4, 16) for ids in (prompts[0], chat)],
        "tiny_greedy": [greedy(tiny, ids, 24) for ids in tiny_prompts],
        "tiny_repetition_penalty": [greedy(tiny, ids, 24, repetition_penalty=1.7) for ids in tiny_prompts],
        "tiny_beams": [
            beams(tiny, ids, many_eos, 4, 20, penalty) for penalty in (1.0, 0.0, 2.0) for ids in tiny_prompts
        ],
        "longrope": past_the_trained_length("longrope", 64),
        "dynamic": past_the_trained_length("dynamic", 40),
    }
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in record.items())
    (HERE / "generations.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
