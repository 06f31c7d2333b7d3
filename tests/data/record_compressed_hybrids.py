"""Writes hybrid-int4/: Qwen3.5 and Gemma 4 as llm-compressor quantises and saves them. Needs llmcompressor.

Every linear layer that groups divide is rounded, also the routers and gates that publishers tend to leave.
"""

import shutil
import tempfile
from pathlib import Path

import llmcompressor.utils
import numpy as np
import torch
from llmcompressor.modifiers.quantization import QuantizationModifier
from record_hybrids import auto_class, pretrained  # It also puts the tests on the path.

# isort: split
from checkpoints import COMPRESSED_HYBRIDS, HYBRID_INT4, expected, of_next_tokens

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 16}


def write(name):
    with llmcompressor.utils.load_context(auto_class(name)):
        model = pretrained(name)
    ignore = ["lm_head", "re:.*vis.*"] + [
        path
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module.in_features % WEIGHTS["group_size"]
    ]
    groups = {"group_0": {"targets": ["Linear"], "weights": WEIGHTS}}
    llmcompressor.oneshot(model=model, recipe=QuantizationModifier(config_groups=groups, ignore=ignore))
    tokens, folder = expected(name)[0], HYBRID_INT4 / name
    with torch.no_grad():
        logits = model(input_ids=torch.tensor(tokens[None]).long()).logits[0]
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "logprobs.npy", of_next_tokens(logits.log_softmax(-1).numpy(), tokens))
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved, save_compressed=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(Path(saved) / file, folder / file)


if __name__ == "__main__":
    for name in COMPRESSED_HYBRIDS:
        write(name)
