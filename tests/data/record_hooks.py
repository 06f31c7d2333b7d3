"""Records what transformers has in float32 at each place for a hook, with eager attention.

PYTHONPATH=tests python tests/data/record_hooks.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from checkpoints import DATA
from hooked import CASES, MASKED, TOKENS, every_other_key, write_case

# The last names of transformers' modules. Activations are their module's input; the rest are outputs.
MODULES = {
    "mixer": ("self_attn", "attn", "attention"),
    "ffn": ("mlp", "block_sparse_moe"),
    "router": ("mlp.gate", "mlp.router", "block_sparse_moe.router"),
    "activations": ("mlp.down_proj", "mlp.c_proj", "mlp.dense_4h_to_h"),
}
recorded = {}


def watch(module, place, key):
    def keep(module, inputs, output):
        if place == "router":
            value = torch.nn.functional.linear(inputs[0], module.weight, getattr(module, "bias", None))
            results = [each for each in output if each.shape == value.shape]
            assert any(torch.equal(each, value) for each in results), key  # Their order differs by family.
        else:
            value = inputs[0] if place == "activations" else output
            value = value[0] if isinstance(value, tuple) else value
        recorded[key] = value.reshape(*TOKENS.shape, -1).numpy().copy()

    module.register_forward_hook(keep)


for name in CASES:
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModel.from_pretrained(
            write_case(Path(folder), name), dtype=torch.float32, attn_implementation="eager"
        )
    layers = model.h if hasattr(model, "h") else model.layers
    kept = {0, len(layers) - 1}
    for index in kept:
        modules = dict(layers[index].named_modules())
        for place, paths in MODULES.items():
            for path in set(paths) & set(modules):
                watch(modules[path], place, f"{name}/{place}/{index}")
    mask, columns = None, np.arange(TOKENS.shape[1])
    if name == MASKED:
        sees = every_other_key(columns[:, None], columns) & (columns <= columns[:, None])
        mask = torch.tensor(np.where(sees, 0, -np.inf), dtype=torch.float32)[None, None]
    with torch.no_grad():
        out = model(torch.tensor(TOKENS), attention_mask=mask, output_attentions=True)
    recorded |= {f"{name}/probabilities/{index}": out.attentions[index].numpy() for index in kept}
np.savez_compressed(DATA / "hooks.npz", **recorded)
