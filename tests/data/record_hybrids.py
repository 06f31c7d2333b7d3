"""Writes hybrid_gradients.npz and hybrid-adapters/, for Qwen3.5 and Gemma 4. Needs torch and peft."""

import tempfile

import numpy as np
import torch
import transformers
from record_training import DATA, write_adapter  # It also puts the tests on the path.

# isort: split
from checkpoints import (
    CHECKPOINTS,
    HYBRID_ADAPTERS,
    HYBRID_GRADIENTS,
    gradient_tokens,
    probed_leaves,
)

import jaxllm


def auto_class(name):
    wrapped = name in ("qwen3_5-moe", "gemma4-moe")
    return transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM


def pretrained(name):
    kind = auto_class(name)
    return kind.from_pretrained(CHECKPOINTS / name, dtype=torch.float32, attn_implementation="eager")


def gradients(name):
    """Saved as weights and loaded again, they come apart as ours do. Loading zeros shows what it adds."""
    model, tokens = pretrained(name), torch.tensor(gradient_tokens(name))
    (-model(input_ids=tokens, labels=tokens).loss).backward()
    leaves = []
    for factor in (1, 0):
        for weight in model.state_dict(keep_vars=True).values():
            weight.data = torch.zeros_like(weight) if weight.grad is None else factor * weight.grad
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            leaves.append(probed_leaves(jaxllm.load(folder, dtype="float32")))
    return {name + path: leaf - leaves[1][path] for path, leaf in leaves[0].items()}


if __name__ == "__main__":
    recorded = {key: value for name in HYBRID_GRADIENTS for key, value in gradients(name).items()}
    np.savez_compressed(DATA / "hybrid_gradients.npz", **recorded)
    for name in ("qwen3_5", "gemma4-shared"):
        write_adapter(name, HYBRID_ADAPTERS / name, r=2, lora_alpha=1, target_modules="all-linear")
