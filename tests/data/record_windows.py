"""Records transformers' logprobs far past a sliding window, for tests/test_rings.py. Writes windows.npz."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

DATA = Path(__file__).parent
sys.path[:0] = [str(DATA.parent), str(DATA.parent.parent)]

from checkpoints import write_variant  # noqa: E402
from windows import RECIPES, TOKENS  # noqa: E402


@torch.no_grad()
def record(recipe):
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            write_variant(Path(folder), **recipe), dtype=torch.float32, attn_implementation="eager"
        )
        tokens = torch.tensor(TOKENS)
        return model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0].numpy()


if __name__ == "__main__":
    np.savez(DATA / "windows.npz", **{name: record(recipe) for name, recipe in RECIPES.items()})
