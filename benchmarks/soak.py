"""Mixed requests with cancellations on a small pool, checked for leaks, compilation and wrong results.

    python benchmarks/soak.py [--requests 20000] [--model ID | --shape SHAPE | --kind KIND]
                              [--speculate ngram]

By default the model is a tiny random one, so that the engine is what is soaked.
"""

import argparse
import collections
import gc
import itertools
import random
import time

import jax
import numpy as np
from load import resident_bytes

import jaxllm

TINY = {
    "model_type": "qwen3",
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
WINDOWS = {
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window": 24,
    "sliding_window_pattern": 3,
    "query_pre_attn_scalar": 64,
}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
RECURRENT = {
    "model_type": "qwen3_5_text",
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SHARED = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 24,
    "global_head_dim": 128,
    "vocab_size_per_layer_input": 512,
    "hidden_size_per_layer_input": 128,
}
KINDS = {"windows": WINDOWS, "experts": EXPERTS, "recurrent": RECURRENT, "shared": SHARED}
SIZES = {"max_len": 256, "max_batch": 16, "max_batch_tokens": 128, "cache_tokens": 384, "page_size": 16}
OPTIONS = (
    {},
    {"temperature": 0},
    {"top_p": 0.9, "n": 3},
    {"top_k": 5, "top_logprobs": 3},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "min_p": 0.05},
    {"stop_token_ids": range(3, 40), "min_tokens": 1, "logit_bias": {7: 3.0}},
    {"allowed_token_ids": range(100, 140), "n": 2},
)
IN_FLIGHT, CANCELLED, CHECKED_EVERY = 40, 0.15, 50


def requests(count, vocab):
    rng = random.Random(0)
    prefixes = [rng.choices(range(vocab), k=length) for length in (0, 0, 0, 16, 50, 96)]
    for seed in range(count):
        prompt = rng.choice(prefixes) + rng.choices(range(vocab), k=1 + int(rng.random() ** 3 * 80))
        options = {"seed": seed, "max_tokens": 1 + int(rng.random() ** 3 * 70), **rng.choice(OPTIONS)}
        yield prompt, options, rng.randrange(30) if rng.random() < CANCELLED else -1


def run(llm, work):
    """Returns some requests with their completions, and how many ended in each way."""
    jobs, kept, ends = [], [], collections.Counter()
    while (arrival := next(work, None) if len(jobs) < IN_FLIGHT else None) or jobs:
        if arrival:
            prompt, options, patience = arrival
            jobs.append((llm.submit([prompt], **options), llm.stats.steps + patience, arrival))
            continue
        llm.step()
        steps, going = llm.stats.steps, []
        for job, deadline, (prompt, options, patience) in jobs:
            for piece in job.take():
                if piece.completion and options["seed"] % CHECKED_EVERY == 0:
                    kept.append((prompt, options, piece.sample, piece.completion))
            if job.done or (patience >= 0 and steps >= deadline):
                ends["finished" if job.done else "cancelled"] += 1
                job.close()
            else:
                going.append((job, deadline, (prompt, options, patience)))
        jobs = going
    while llm.step():
        pass
    return kept, ends


def worst_error(llm, kept):
    worst = 0.0
    for prompt, options, sample, completion in kept:
        (scores,) = llm.score([prompt + completion.tokens])
        worst = max(worst, np.abs(scores[len(prompt) - 1 :] - completion.logprobs).max())
        if llm.model.dtype == np.float32:
            alone = llm.generate([prompt], **options)[sample].tokens
            assert alone == completion.tokens or part_at_a_tie(llm, prompt, alone, completion.tokens), options
    return worst


def part_at_a_tie(llm, prompt, *completions):
    """Which of two equally likely tokens is the last that top-p keeps, rounding decides."""
    place, drawn = next(pair for pair in enumerate(zip(*completions, strict=False)) if len(set(pair[1])) > 1)
    logits = all_logits(llm, prompt + completions[0])[len(prompt) + place - 1]
    return any((np.abs(logits - logits[token]) < 1e-5).sum() > 1 for token in drawn)


def all_logits(llm, tokens):
    return np.asarray(jaxllm.forward(llm.model, [tokens + [0] * (SIZES["max_len"] - len(tokens))]))[0]


def memory():
    gc.collect()
    return np.array([resident_bytes(), sum(array.nbytes for array in jax.live_arrays())]) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=20000)
    parser.add_argument("--model", help="a hub id or a folder")
    parser.add_argument("--shape", help="random int4 weights of this shape")
    parser.add_argument("--kind", choices=KINDS, help="what the tiny model's layers have")
    parser.add_argument("--speculate")
    args = parser.parse_args()
    shape = args.shape or TINY | KINDS.get(args.kind, {})
    model = args.model or jaxllm.init(shape, jax.random.key(0), quantize="int4")
    llm = jaxllm.LLM(model, speculate=args.speculate, progress=False, **SIZES)
    llm.warmup()
    all_logits(llm, [])
    compilations = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compilations.extend([event] * event.endswith("backend_compile_duration"))
    )
    work, started, marks = requests(args.requests, llm.model.config.vocab_size), time.monotonic(), []
    for _ in range(4):
        kept, ends = run(llm, itertools.islice(work, -(-args.requests // 4)))
        error, stats = worst_error(llm, kept), llm.stats
        marks.append(memory())
        print(
            f"{time.monotonic() - started:4.0f} s: {dict(ends)}, {stats.preemptions} preemptions so far; "
            f"{len(kept)} checked, within {error:.1g}; {stats.pages_in_use} pages in use; "
            f"{len(compilations)} compilations; host {marks[-1][0]:.1f} MB, device {marks[-1][1]:.3f} MB",
            flush=True,
        )
        assert stats.pages_in_use == stats.running == stats.waiting == len(compilations) == 0
        states = [each.cache.states for each in llm._engine._started().replicas.schedulers]
        assert not any(own and any(own.pool.references) for own in states), "a state was lost"
        assert error < (1e-4 if llm.model.dtype == np.float32 else 0.25)
    host, device = marks[-1] - marks[1]
    assert host < 10 and device < 0.01, "memory grew"


if __name__ == "__main__":
    main()
