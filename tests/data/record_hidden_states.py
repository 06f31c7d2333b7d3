"""Records transformers' hidden states in float32, before the first block and after the final norm.

PYTHONPATH=tests python tests/data/record_hidden_states.py
"""

import numpy as np
import torch
import transformers
from checkpoints import CHECKPOINTS, DATA, HIDDEN_STATES, expected

recorded = {}
for name in HIDDEN_STATES:
    model = transformers.AutoModel.from_pretrained(CHECKPOINTS / name, dtype=torch.float32)
    with torch.no_grad():
        out = model(torch.tensor(expected(name)[0][None, :16]), output_hidden_states=True)
    recorded[f"{name}/first"], recorded[f"{name}/last"] = (
        out.hidden_states[0].numpy(),
        out.last_hidden_state.numpy(),
    )
np.savez_compressed(DATA / "hidden_states.npz", **recorded)
