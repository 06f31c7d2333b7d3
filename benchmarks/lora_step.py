"""A LoRA step on a GPU, beside transformers with PEFT in bfloat16: tokens a second, and the peak of memory.

    python benchmarks/lora_step.py [--model qwen3-8b] [--rows 2] [--length 2048]

All have random weights, float32 adapters of rank 16 on every projection, and AdamW. All compute each block
again in the backward pass. Each runs in a process of its own, one after another.
"""

import argparse
import json
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np

RANK, REPEATS = 16, 3


def in_jaxllm(config, tokens, quantize):
    import jax
    import optax

    import jaxllm

    model = jaxllm.init(config, key := jax.random.key(0), dtype="bfloat16", quantize=quantize)
    (trainable, frozen), optimizer = jaxllm.split(jaxllm.add_lora(model, key, RANK)), optax.adamw(1e-4)
    with jax.set_mesh(model.mesh):
        carried = [trainable, optimizer.init(trainable)]

    def update(trainable, state, frozen, tokens):
        gradients = jax.grad(lambda ours: -jaxllm.score(jaxllm.combine(ours, frozen), tokens).mean())(
            trainable
        )
        updates, state = optimizer.update(gradients, state, trainable)
        return optax.apply_updates(trainable, updates), state

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step():
        carried[:] = jax.block_until_ready(compiled(*carried, frozen, tokens))

    return step, lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def in_peft(config, tokens):
    import peft
    import torch
    import transformers

    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        base = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config), dtype=torch.bfloat16
        )
        base.gradient_checkpointing_enable({"use_reentrant": False})
        model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
        ids = torch.tensor(tokens)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)

    def step():
        with torch.autocast(ids.device.type, torch.bfloat16):  # As transformers' Trainer does with bf16=True.
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for all of it.

    return step, torch.cuda.max_memory_allocated if on_gpu else lambda: 0


TRAINERS = {
    "peft bf16": in_peft,
    "jaxllm bf16": lambda *given: in_jaxllm(*given, None),
    "jaxllm int4": lambda *given: in_jaxllm(*given, "int4"),
}


def measure(trainer, model, rows, length):
    file = Path(model) if model.endswith(".json") else Path(__file__).parents[1] / "configs" / f"{model}.json"
    config = json.loads(file.read_text())
    tokens = np.random.default_rng(0).integers(config["vocab_size"], size=(rows, length))
    step, peak = TRAINERS[trainer](config, tokens)
    step()
    seconds = np.median(timeit.repeat(step, number=1, repeat=REPEATS))
    print(f"{trainer:12}{tokens.size / seconds:9,.0f} tok/s{peak() / 1e9:7.1f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="qwen3-8b", help="a shape's name or a config.json")
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--trainer", choices=TRAINERS, help="only this one")
    options = vars(parser.parse_args())
    if options["trainer"]:
        measure(**options)
    else:
        for name in TRAINERS:
            subprocess.run([sys.executable, *sys.argv, "--trainer", name], check=True)
