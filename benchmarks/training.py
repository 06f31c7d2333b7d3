"""What a trainer meets: the sampler's logprobs against its own, `LLM.update`, and a LoRA gradient's time.

    python benchmarks/training.py [agreement] [update] [gradient] [--model SHAPE] [--quantize none]

Weights are random, of the real shape.
"""

import argparse
import statistics
import time

import jax
import numpy as np

import jaxllm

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
    out = jaxllm.generate(model, prompts, None, KEY, max_tokens=NEW_TOKENS, ignore_eos=True)
    scores = scores_under_a_gradient(*jaxllm.split(model), out.sequences)
    gaps = np.abs(np.asarray(scores)[:, -NEW_TOKENS:] - np.asarray(out.logprobs))
    print(f"sampler against trainer in {model.dtype}: mean {gaps.mean():.2g}, most {gaps.max():.2g}")


@jax.jit
def scores_under_a_gradient(trainable, frozen, tokens):
    """There quantised weights are unpacked, and do not go through the kernel."""
    return jax.vjp(lambda trainable: jaxllm.score(jaxllm.combine(trainable, frozen), tokens), trainable)[0]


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


def gradient(model):
    step = jax.jit(
        jax.grad(lambda ours, frozen, tokens: jaxllm.score(jaxllm.combine(ours, frozen), tokens).mean())
    )
    arguments = *jaxllm.split(jaxllm.add_lora(model, KEY)), random_tokens(model, 2, TRAINED_TOKENS // 2)
    jax.block_until_ready(step(*arguments))
    seconds, _ = median_seconds(lambda: jax.block_until_ready(step(*arguments)), 3)
    print(f"LoRA gradient: {TRAINED_TOKENS / seconds:,.0f} tok/s")


PARTS = {part.__name__: part for part in (agreement, update, gradient)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--model", default="llama-3.1-8b", help="a shape's name or a config.json")
    parser.add_argument("--quantize", default="int4")
    options = parser.parse_args()
    weights = jaxllm.init(
        options.model, KEY, quantize=None if options.quantize == "none" else options.quantize
    )
    for name in options.parts or PARTS:
        PARTS[name](weights)
