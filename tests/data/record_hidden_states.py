"""Records transformers' hidden states and classifiers' outputs, in float32. Writes hidden_states.npz.

PYTHONPATH=.:tests python tests/data/record_hidden_states.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from checkpoints import CHECKPOINTS, CLASSIFIERS, DATA, HIDDEN_STATES, expected, write_classifier


def tokens_of(name):
    return torch.tensor(expected(name)[0][None, :16])


def states(name):
    model = transformers.AutoModel.from_pretrained(CHECKPOINTS / name, dtype=torch.float32)
    out = model(tokens_of(name), output_hidden_states=True)
    return {f"{name}/first": out.hidden_states[0].numpy(), f"{name}/last": out.last_hidden_state.numpy()}


def outputs(name, labels, per_token):
    kind = getattr(transformers, f"AutoModelFor{'Token' if per_token else 'Sequence'}Classification")
    with tempfile.TemporaryDirectory() as folder:
        model = kind.from_pretrained(
            write_classifier(Path(folder), name, labels, per_token), dtype=torch.float32
        )
        return {f"{name}/outputs": model(tokens_of(name)).logits.numpy()}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    parts = [*map(states, HIDDEN_STATES), *(outputs(name, *each) for name, each in CLASSIFIERS.items())]
    np.savez_compressed(DATA / "hidden_states.npz", **{key: part[key] for part in parts for key in part})
