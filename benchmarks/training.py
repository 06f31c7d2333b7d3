"""What a trainer meets: the sampler's logprobs against its own, `LLM.update`, and a LoRA gradient's time.

    python benchmarks/training.py [agreement] [update] [gradient] [--model SHAPE] [--quantize none]
                                  [--rows 2] [--targets q k v o]

Weights are random, of the real shape. The gradient is over 4,096 tokens in `--rows` rows, with adapters on
`--targets`: by default on all projections, which for `--model qwen3-30b-a3b` include the experts.
"""

import argparse
import functools
import statistics
import time

import jax
import numpy as np

import jaxllm
from jaxllm.model.replay import routers

KEY = jax.random.key(0)
PROMPTS, PROMPT_TOKENS, NEW_TOKENS, TRAINED_TOKENS = 8, 128, 128, 4096


def random_tokens(model, *shape):
    return np.random.default_rng(0).integers(model.config.vocab_size, size=shape)


def median_seconds(action, repeats):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times), max(times)


def agreement(model):
    prompts = random_tokens(model, PROMPTS, PROMPT_TOKENS)
    options = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "return_routes": bool(routers(model))}
    out = jaxllm.generate(model, prompts, None, KEY, **options)
    for routes in [None] if out.routes is None else [None, out.routes]:
        scores = scores_under_a_gradient(*jaxllm.split(model), out.sequences, routes)
        gaps = np.abs(np.asarray(scores)[:, -NEW_TOKENS:] - np.asarray(out.logprobs))
        how = f"in {model.dtype}" + ("" if routes is None else " with its routes")
        print(f"sampler against trainer {how}: mean {gaps.mean():.2g}, most {gaps.max():.2g}")


@jax.jit
def scores_under_a_gradient(trainable, frozen, tokens, routes):
    """There quantised weights are unpacked, and do not go through the kernel."""
    return jax.vjp(lambda ours: jaxllm.score(jaxllm.combine(ours, frozen), tokens, routes=routes), trainable)[
        0
    ]


def update(model):
    llm, prompts = jaxllm.LLM(model), random_tokens(model, 1, 8).tolist()
    other = jax.block_until_ready(jax.tree.map(lambda array: array.copy(), model))
    llm.generate(prompts, max_tokens=1)
    compiled = llm.stats.programs_compiled

    def after_release():
        llm.release()
        llm.update(model)

    for name, action in (("update", lambda: llm.update(other)), ("release and update", after_release)):
        usual, longest = median_seconds(action, 5)
        print(f"{name}: {1e3 * usual:.1f} ms, at most {1e3 * longest:.1f}")
    llm.generate(prompts, max_tokens=1)
    print(f"{llm.stats.programs_compiled - compiled} programs compiled")


def gradient(model, rows, targets):
    step = jax.jit(
        jax.grad(lambda ours, frozen, tokens: jaxllm.score(jaxllm.combine(ours, frozen), tokens).mean())
    )
    adapted = jaxllm.add_lora(model, KEY, targets=targets)
    arguments = *jaxllm.split(adapted), random_tokens(model, rows, TRAINED_TOKENS // rows)
    jax.block_until_ready(step(*arguments))
    seconds, _ = median_seconds(lambda: jax.block_until_ready(step(*arguments)), 3)
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    memory = f", with at most {peak / 1e9:.1f} GB in use so far" if peak else ""
    print(f"LoRA gradient: {TRAINED_TOKENS / seconds:,.0f} tok/s{memory}")


PARTS = {part.__name__: part for part in (agreement, update, gradient)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--model", default="llama-3.1-8b", help="a shape's name or a config.json")
    parser.add_argument("--quantize", default="int4")
    parser.add_argument("--rows", type=int, default=2, choices=[2**power for power in range(8)])
    parser.add_argument("--targets", nargs="+")
    options = parser.parse_args()
    PARTS["gradient"] = functools.partial(gradient, rows=options.rows, targets=options.targets)
    weights = jaxllm.init(
        options.model, KEY, quantize=None if options.quantize == "none" else options.quantize
    )
    for name in options.parts or PARTS:
        PARTS[name](weights)
