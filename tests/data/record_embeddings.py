"""Records transformers' `last_hidden_state`, pooled, for tests of `LLM.embed`. Writes embeddings.npz."""

from pathlib import Path

import numpy as np
import torch
import transformers

DATA = Path(__file__).parent
NAMES = ["llama3-rope", "gemma3", "gpt2", "granite-moe"]
TOKENS, LENGTHS = np.random.default_rng(0).integers(3, 248, 60), np.array([60, 1, 33, 7])


@torch.no_grad()
def record(name):
    """By pooling, an embedding of each of the `LENGTHS` of `TOKENS`. The model is causal."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        DATA / "checkpoints" / name, dtype=torch.float32, attn_implementation="eager"
    )
    states = model.base_model(torch.tensor(TOKENS[None])).last_hidden_state[0].numpy()
    means = [states[:length].mean(0) for length in LENGTHS]
    return {f"{name} last": states[LENGTHS - 1], f"{name} mean": np.stack(means)}


if __name__ == "__main__":
    recorded = {key: value for name in NAMES for key, value in record(name).items()}
    np.savez(DATA / "embeddings.npz", tokens=TOKENS, lengths=LENGTHS, **recorded)
