"""What speculative decoding gives with real weights, and what verifying drafts costs.

python benchmarks/speculation.py acceptance [--model ID] [--draft ID] [--temperature T] [--batch N]
python benchmarks/speculation.py check [--model SHAPE] [--batch N] [--context N]

`--draft ""` leaves the draft model out.
"""

import argparse
import contextlib
import math
import statistics
import time
from unittest import mock

import jax
import numpy as np

import jaxllm
from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.limits import MAX_DRAFTS
from jaxllm.engine.speculation import speculator as speculation
from jaxllm.engine.speculation.draft_model import DraftModel
from jaxllm.engine.speculation.ngrams import Ngrams

LETTER = """Dear Ms. Okafor, thank you for you're letter of 3 March. We have looked at the roof of the \
north warehouse and found that the gutters is blocked and that eleven tiles are cracked. We can began the \
repairs on Monday, and we expects them to take four days. The price includes scaffolding, labour and the \
removal of waste. Please tell us wether that week suits you."""
CODE = '''def summarise(rows):
    """Return the total and the mean price of the rows that are in stock."""
    total = 0
    count = 0
    for row in rows:
        if row["stock"] > 0:
            total += row["price"]
            count += 1
    if count == 0:
        return 0, None
    return total, total / count'''
RECORDS = """[{"name": "kettle", "colour": "red", "price": 24, "stock": 3},
 {"name": "toaster", "colour": "white", "price": 31, "stock": 0},
 {"name": "blender", "colour": "red", "price": 58, "stock": 12}]"""
BRIDGE = """The town council voted on Tuesday to close the Mill Street bridge for eighteen months, after \
engineers found corrosion in its steel supports. The repairs will cost 4.2 million pounds, half of which \
will come from the regional transport fund. Buses will be sent along the ring road, adding about ten \
minutes to each journey, and a temporary footbridge will open in May. Shop owners on Mill Street said that \
they feared losing a third of their trade, and asked the council to suspend their business rates."""
BEES = """Honey bees keep the centre of their nest close to 35 degrees all year. In summer, workers spread \
water over the combs and fan their wings at the entrance, so that evaporation cools the hive. In winter, \
they gather in a tight cluster and shiver their flight muscles to make heat, taking turns on the cold \
outside. A colony eats about twenty kilograms of honey over one winter to fuel this. Beekeepers who take \
too much honey in the autumn must therefore feed the colony with sugar syrup."""
OUTAGE = """At 09:14 the payment service began to refuse about a fifth of all requests. The engineer on call \
found that a database certificate had expired on two of the ten servers, because the renewal job had been \
failing silently since January. She renewed the certificate by hand, and the service had recovered by \
09:52. No payments were lost or charged twice. The team will add an alert for certificates that expire \
within thirty days, and will test the renewal job every week."""
TASKS = {
    "editing": [
        f"Correct the spelling and grammar of this letter, and write it out in full.\n\n{LETTER}",
        f"Rename the variable `rows` to `items`, and show the whole function.\n\n```python\n{CODE}\n```",
        f'Change every "red" to "blue" in this JSON, and show the result.\n\n{RECORDS}',
        f"Rewrite this report with Thursday in place of Tuesday. Change nothing else.\n\n{BRIDGE}",
    ],
    "summarising": [
        f"Summarise this text in three sentences.\n\n{text}" for text in (BRIDGE, BEES, OUTAGE, LETTER)
    ],
    "writing": [
        "Tell a short story about a lighthouse keeper.",
        "Why is the sea salty?",
        "Give me advice on learning to play the violin as an adult.",
        "Describe a market on a rainy morning.",
    ],
}


@contextlib.contextmanager
def always_drafting():
    """Seven drafts whenever there are any, so that the figures do not depend on the chip."""
    with (
        mock.patch.multiple(speculation, _LEAST_SPEEDUP=0.0, _LEAST_CHANCE=1e-30),
        mock.patch.object(DraftModel, "prices", lambda *_: {MAX_DRAFTS: 0.0}),
    ):
        yield


def acceptance(arguments):
    model = jaxllm.load(arguments.model, dtype=arguments.dtype)
    sizes = {"max_len": 512, "max_batch": arguments.batch, "max_batch_tokens": 128, "prefix_cache": False}
    drafters = {"none": None, "ngram": "ngram", "ahead": "ngram", "draft": arguments.draft}
    engines = {
        name: jaxllm.LLM(model, speculate=each, **sizes) for name, each in drafters.items() if each != ""
    }

    def run(llm, prompts):
        before, started = vars(llm.stats), time.perf_counter()
        conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
        completions = llm.chat(conversations, max_tokens=128, temperature=arguments.temperature, seed=0)
        seconds = time.perf_counter() - started
        counts = {name: count - before[name] for name, count in vars(llm.stats).items()}
        return [completion.tokens for completion in completions], seconds, counts

    def describe(counts):
        tokens, accepted = counts["tokens_generated"], counts["drafts_accepted"]
        return (
            f"{accepted:4} of {counts['tokens_drafted']:4} right, {tokens / (tokens - accepted):.2f} a step"
        )

    for name, llm in engines.items():
        with mock.patch.object(speculation, "_MOST_WAIT", 0 if name == "ahead" else math.inf):
            llm.warmup([[0] * 256] * arguments.batch, temperature=arguments.temperature)
    for task, prompts in TASKS.items():
        expected, plain_seconds, counts = run(engines["none"], prompts)
        print(f"{task}: {counts['tokens_generated']} tokens in {plain_seconds:.1f} s", flush=True)
        for name in list(engines)[1:]:
            with always_drafting():
                forced_tokens, _, forced = run(engines[name], prompts)
            tokens, seconds, chosen = run(engines[name], prompts)
            print(
                f"  {name}   always: {describe(forced)}   as chosen: {describe(chosen)}, "
                f"{plain_seconds / seconds:.2f} times as fast   "
                f"{'same' if tokens == forced_tokens == expected else 'other'} tokens",
                flush=True,
            )


def check(arguments):
    """Random weights will do: every draft is rejected, so each kind of step gives one token a sequence."""
    model = jaxllm.init(arguments.model, jax.random.key(0), quantize="int4")
    rng, launch, steps = np.random.default_rng(0), Runner.launch, arguments.steps
    room = arguments.batch * (arguments.context + steps + 256)

    def milliseconds(llm, queued=False):
        """Between steps: as the engine runs them, or with the eighth launched again and again."""
        times = []

        def timed_launch(runner, step):
            launched = launch(runner, step)
            decoding = all(chunk.start >= arguments.context for chunk in step[0].chunks)
            times.extend([time.perf_counter()] * decoding)
            if queued and len(times) == 8:
                launched.results.block_until_ready()
                started = time.perf_counter()
                for _ in range(steps):
                    launched = launch(runner, step)
                launched.results.block_until_ready()
                gaps.append((time.perf_counter() - started) / steps)
            return launched

        gaps = []
        prompts = rng.integers(model.config.vocab_size, size=(arguments.batch, arguments.context)).tolist()
        with mock.patch.object(Runner, "launch", timed_launch):
            llm.generate(prompts, max_tokens=steps + 24, ignore_eos=True, seed=0)
        return 1e3 * statistics.median(gaps or np.diff(times[8 : 8 + steps]))

    def report(name, llm, plain=None):
        milliseconds(llm)  # Compiles.
        found = [statistics.median(milliseconds(llm, queued) for _ in range(3)) for queued in (True, False)]
        cells = [f"{ms:8.3f} ms ({ms / base:.2f})" for ms, base in zip(found, plain or found, strict=True)]
        print(f"{name:22} queued {cells[0]}   in the engine's loop {cells[1]}", flush=True)
        return found

    plain = report("plain", jaxllm.LLM(model, cache_tokens=room))
    llm = jaxllm.LLM(model, cache_tokens=room, speculate="ngram")
    report("ngram, left to itself", llm, plain)
    wrong = {"chances": lambda *_: [1.0] * MAX_DRAFTS, "_draft": lambda _, request, count: [0] * count}
    with always_drafting(), mock.patch.multiple(Ngrams, **wrong):
        before = llm.stats
        report("verifying drafts", llm, plain)
    drafts = llm.stats.tokens_drafted - before.tokens_drafted
    print(f"{drafts / (llm.stats.tokens_generated - before.tokens_generated):.1f} drafts a token")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    modes = parser.add_subparsers(required=True)
    for mode, options in {
        acceptance: {
            "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
            "draft": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "dtype": "float32",
            "temperature": 0.0,
            "batch": 1,
        },
        check: {"model": "llama-3.1-8b", "batch": 1, "context": 128, "steps": 100},
    }.items():
        own = modes.add_parser(mode.__name__)
        own.set_defaults(run=mode)
        for name, default in options.items():
            own.add_argument(f"--{name}", type=type(default), default=default)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
