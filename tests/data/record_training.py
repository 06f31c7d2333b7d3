"""Records PyTorch's gradients and PEFT's adapters, for the tests in tests/training.

Needs torch, transformers and peft. Writes gradients.npz, expert_gradients.npz and adapters/.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

DATA = Path(__file__).parent
sys.path[:0] = [str(DATA.parent), str(DATA.parent.parent)]

from checkpoints import (  # noqa: E402
    ADAPTERS,
    CHECKPOINTS,
    GRADIENT_LENGTHS,
    SPARSE_GRADIENTS,
    expected,
    gradient_tokens,
    probed,
    probed_leaves,
)

import jaxllm  # noqa: E402

RECIPES = {
    "llama3-rope": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {r"layers\.1\.mlp\..*": 3},
    },
    "phi3-longrope": {"target_modules": ["qkv_proj", "gate_up_proj"]},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
}


def pretrained(name):
    return transformers.AutoModelForCausalLM.from_pretrained(
        CHECKPOINTS / name, dtype=torch.float32, attn_implementation="eager"
    )


def with_gradients(name):
    """Of the mean logprob of the tokens."""
    model, tokens = pretrained(name), torch.tensor(gradient_tokens(name))
    (-model(tokens, labels=tokens).loss).backward()
    return model


def gradients(name):
    parameters = with_gradients(name).named_parameters()
    return {f"{name}/{key}": probed(weight.grad.numpy()) for key, weight in parameters}


def expert_gradients(name):
    """PyTorch fuses `gate` with `up`. Saved as weights and loaded again, its gradients come apart."""
    model = with_gradients(name)
    for weight in model.parameters():
        weight.data = weight.grad
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        leaves = probed_leaves(jaxllm.load(folder, dtype="float32"))
    return {name + path: leaf for path, leaf in leaves.items()}


def write_adapter(name, folder, **recipe):
    torch.manual_seed(0)
    settings = peft.LoraConfig(init_lora_weights=False, **recipe)
    model = peft.get_peft_model(pretrained(name), settings)
    settings.base_model_name_or_path = None  # A path on the machine that ran this.
    shutil.rmtree(folder, ignore_errors=True)
    model.base_model.model.name_or_path = None
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    tokens = torch.tensor(expected(name)[0]).long()
    logprobs = model(tokens[None]).logits[0].log_softmax(-1).detach()
    np.save(folder / "logprobs.npy", logprobs[range(len(tokens) - 1), tokens[1:]].numpy())


if __name__ == "__main__":
    recorded = {key: value for name in GRADIENT_LENGTHS for key, value in gradients(name).items()}
    np.savez_compressed(DATA / "gradients.npz", **recorded)
    recorded = {key: value for name in SPARSE_GRADIENTS for key, value in expert_gradients(name).items()}
    np.savez_compressed(DATA / "expert_gradients.npz", **recorded)
    for name in RECIPES:
        write_adapter(name, ADAPTERS / name, r=4, lora_alpha=6, **RECIPES[name])
