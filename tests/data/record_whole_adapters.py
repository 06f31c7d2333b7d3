"""Writes whole-adapters/: PEFT's adapters on embeddings and heads, or with whole modules, and its logprobs.

Needs PyTorch and PEFT. A folder's name starts with its checkpoint's.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import safetensors.torch
import torch
import transformers
from record_training import pretrained

DATA = Path(__file__).parent
sys.path[:0] = [str(DATA.parent), str(DATA.parent.parent)]

import jax  # noqa: E402
from checkpoints import CHECKPOINTS, WHOLE_ADAPTERS  # noqa: E402

import jaxllm  # noqa: E402

QUANTIZED = "gptq-v1-asym-actorder-g64"
ENDS = ["embed_tokens", "lm_head"]
# The vocabulary's size, the targets, the modules to save, and other settings.
RECIPES = {
    "llama3-rope.lora": (256, [*ENDS, "v_proj"], None, {"alpha_pattern": {"embed_tokens": 5}}),
    "llama3-rope.added": (259, ["q_proj"], [*ENDS, "norm", "1.self_attn.k_proj"], {}),
    "gemma3.embedding": (256, ["embed_tokens"], ["post_feedforward_layernorm", "q_norm"], {}),
    "qwen3.head": (256, ["lm_head", "o_proj"], None, {}),
    "qwen3.copy": (260, ["o_proj"], ["embed_tokens"], {}),
    "qwen3.added": (260, ["embed_tokens"], None, {}),
    "qwen3.added-head": (258, ["lm_head"], None, {}),
    "qwen3.tied-lora": (256, ENDS, None, {"ensure_weight_tying": True}),
    "qwen3.tied-copy": (250, ["o_proj"], ENDS, {"ensure_weight_tying": True}),
    "gpt2.fused": (256, ["wte"], ["wpe", "ln_f", "0.attn.c_attn"], {}),
    "mixtral.router": (256, ["q_proj"], ["gate"], {}),
    f"{QUANTIZED}.lora": (256, [*ENDS, "q_proj"], ["0.self_attn.k_proj", "input_layernorm"], {}),
}


def base(name, size):
    """A quantised one is given to PyTorch as the floats that it stands for."""
    if name == QUANTIZED:
        floats = jaxllm.merge_lora(jaxllm.add_lora(jaxllm.load(CHECKPOINTS / name), jax.random.key(0)))
        with tempfile.TemporaryDirectory() as folder:
            jaxllm.save(floats, Path(folder, "model"), format="hf")
            return transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model", dtype=torch.float32)
    model = pretrained(name)
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


def write(name, folder, size, targets, saved, others):
    settings = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=targets, modules_to_save=saved and list(saved), **others
    )
    model, seen = peft.get_peft_model(base(name, size), settings), set()
    for weight in model.parameters():
        if weight.requires_grad and weight.data_ptr() not in seen:
            seen.add(weight.data_ptr())
            weight.data += torch.randn_like(weight) / 20
    settings.base_model_name_or_path = model.base_model.model.name_or_path = None  # Paths on this machine.
    model.save_pretrained(folder, save_embedding_layers=size != 256)
    (folder / "README.md").unlink()
    tensors = safetensors.torch.load_file(file := folder / "adapter_model.safetensors")
    safetensors.torch.save_file({key: tensor.bfloat16() for key, tensor in tensors.items()}, file)


if __name__ == "__main__":
    shutil.rmtree(WHOLE_ADAPTERS, ignore_errors=True)
    for key, (size, *recipe) in RECIPES.items():
        torch.manual_seed(0)
        write(name := key.partition(".")[0], folder := WHOLE_ADAPTERS / key, size, *recipe)
        tokens = torch.arange(size - 1, 0, -11).flip(0).roll(3)
        model = peft.PeftModel.from_pretrained(base(name, size), folder)
        logprobs = model(tokens[None]).logits[0].log_softmax(-1).detach()
        np.savez(folder / "expected.npz", tokens=tokens.numpy(), logprobs=logprobs[-4:].numpy())
