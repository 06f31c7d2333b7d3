"""Small models with sliding windows, and a text that is far longer than those."""

import numpy as np

TOKENS = np.array([(37 * n * n + 11 * n + n // 7 + 5) % 251 for n in range(700)])
LONG = {"max_position_embeddings": 1024}
RECIPES = {
    "gemma3": {"base": "gemma3", "settings": LONG},
    "mistral": {"base": "mistral-window", "settings": LONG},
    "phi3": {
        "base": "phi3-longrope",
        "settings": {"sliding_window": 40, "original_max_position_embeddings": 600},
    },
}
