"""CPU seconds for each kind of request of lm-evaluation-harness, through `jaxllm` and its `hf` model.

The requests are cut from the Python language reference. It needs PyTorch and accelerate. Run it on one core,
where no thread spins while it waits for another:

    OMP_NUM_THREADS=1 taskset -c 0 python benchmarks/evaluation.py [--model ID] [--batch-size 8]
"""

import argparse
import time

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from perplexity import python_reference

from jaxllm.evaluation import HarnessModel


def workloads():
    words = iter(python_reference()[0].split())

    def text(count):
        return "".join(f" {next(words)}" for _ in range(count))

    endings = [(context, text(8)) for context in map(text, [50] * 24) for _ in range(4)]
    shots = text(250)
    letters = [(shots + question, f" {letter}") for question in map(text, [50] * 16) for letter in "ABCD"]
    options = {"until": ["\n\n"], "max_gen_toks": 32}
    return {
        "24 contexts of 50 words, 4 endings of 8": ("loglikelihood", endings),
        "16 of 50 words after the same 250, 4 letters": ("loglikelihood", letters),
        "2 documents of 1,000 words": ("loglikelihood_rolling", [(text(1000),) for _ in range(2)]),
        "16 prompts of 50 words, 32 new tokens": ("generate_until", [(text(50), options) for _ in range(16)]),
    }


def timed(model, method, arguments):
    requests = [Instance(method, {}, each, index) for index, each in enumerate(arguments)]
    start = time.process_time()
    return getattr(model, method)(requests, disable_tqdm=True), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch-size", type=int, default=8, help="of `hf`")
    options = parser.parse_args()

    common = {"dtype": "float32", "max_length": 1024}
    ours = HarnessModel(options.model, **common)
    theirs = HFLM(options.model, device="cpu", batch_size=options.batch_size, **common)
    for name, work in workloads().items():
        _, first = timed(ours, *work)
        ours.llm.update(ours.llm.model)  # Empties the prefix cache.
        (answers, compiled), (expected, hf) = timed(ours, *work), timed(theirs, *work)
        if work[0] == "generate_until":
            agreement = f"{sum(map(str.__eq__, answers, expected))} of {len(answers)} texts equal"
        else:
            agreement = f"greatest difference {np.abs(np.subtract(answers, expected)).max():.1e}"
        print(f"{name}: hf {hf:.1f}, jaxllm {compiled:.1f} ({first:.1f} at first); {agreement}", flush=True)


if __name__ == "__main__":
    main()
