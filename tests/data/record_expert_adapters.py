"""Writes expert-adapters/: PEFT's adapters on experts, and its logprobs. Needs PyTorch and PEFT."""

import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import safetensors.torch
import torch
from record_training import pretrained

DATA = Path(__file__).parent
sys.path[:0] = [str(DATA.parent), str(DATA.parent.parent)]

from checkpoints import EXPERT_ADAPTERS, expected, tensors_of  # noqa: E402

BOTH = ["experts.gate_up_proj", "experts.down_proj"]
STACKED = {
    "gpt-oss": {"target_modules": ["q_proj"], "target_parameters": BOTH, "rank_pattern": {"down_proj": 3}},
    "granite-moe": {"target_modules": [], "target_parameters": BOTH, "use_rslora": True},
    "mixtral": {"target_modules": [], "target_parameters": [f"0.mlp.{BOTH[0]}", f"1.mlp.{BOTH[1]}"]},
    "qwen2-moe": {"target_modules": ["gate_proj", "up_proj", "down_proj"]},  # The shared expert too.
}
# As PEFT wrote them for transformers 4, whose experts were modules. Today it only reads these.
ONE_BY_ONE = {"mixtral": ["w1", "w2", "w3"], "qwen3-moe": ["v_proj", "gate_proj", "up_proj", "down_proj"]}


def write_stacked(name, folder):
    settings = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **STACKED[name])
    model = peft.get_peft_model(pretrained(name), settings)
    settings.base_model_name_or_path = model.base_model.model.name_or_path = None  # Paths on this machine.
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()


def write_one_by_one(name, folder):
    peft.LoraConfig(r=2, lora_alpha=3, target_modules=ONE_BY_ONE[name]).save_pretrained(folder)
    tensors, weights = {}, tensors_of(name)
    for key in [key for key in weights if key.endswith("experts.down_proj")]:  # The checkpoint is stacked.
        for expert, down in enumerate(weights[key]):
            for own, weight in {"gate_proj": down.T, "up_proj": down.T, "down_proj": down}.items():
                weights[key.replace("down_proj", f"{expert}.{own}.weight")] = weight
    for key, weight in weights.items():
        if key.split(".")[-2] in ONE_BY_ONE[name]:
            module = f"base_model.model.{key.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(2, weight.shape[1]) / 8
            tensors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 2) / 8
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")


if __name__ == "__main__":
    shutil.rmtree(EXPERT_ADAPTERS, ignore_errors=True)
    for form, names, write in (("stacked", STACKED, write_stacked), ("each", ONE_BY_ONE, write_one_by_one)):
        for name in names:
            torch.manual_seed(0)
            write(name, folder := EXPERT_ADAPTERS / f"{name}.{form}")
            tokens = torch.tensor(expected(name)[0]).long()
            model = peft.PeftModel.from_pretrained(pretrained(name), folder)
            logprobs = model(tokens[None]).logits[0].log_softmax(-1).detach()
            np.save(folder / "logprobs.npy", logprobs[range(len(tokens) - 1), tokens[1:]].numpy())
