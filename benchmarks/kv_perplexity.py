"""What an int8 KV cache does to a model's perplexity, on English prose that comes with Python.

python benchmarks/kv_perplexity.py [--model ID] [--text FILE]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import jaxllm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="default: the topics of Python's help()")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--window-tokens", type=int, default=1024)
    args = parser.parse_args()

    plain = jaxllm.LLM(args.model, max_len=args.window_tokens)
    text = args.text.read_text() if args.text else "\n\n".join(dict.fromkeys(topics.values()))
    ids = plain.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    starts = np.linspace(0, len(ids) - args.window_tokens, args.windows, dtype=int)
    windows = [ids[start : start + args.window_tokens] for start in starts]

    quantized = jaxllm.LLM(plain.model, max_len=args.window_tokens, kv_dtype="int8")
    exact, lossy = (np.concatenate(llm.score(windows)) for llm in (plain, quantized))
    print(f"{len(exact)} tokens in windows of {args.window_tokens}")
    print(f"{plain.model.dtype} KV: perplexity {np.exp(-exact.mean()):.4f}")
    print(f"int8 KV: perplexity {np.exp(-lossy.mean()):.4f}")
    print(f"a logprob moves by {np.abs(lossy - exact).mean():.4f} on average")


if __name__ == "__main__":
    main()
