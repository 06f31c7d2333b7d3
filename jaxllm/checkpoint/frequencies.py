"""From a configuration's RoPE settings to frequencies."""

from typing import Any

import numpy as np

from jaxllm.model.rope import Rope


def read_rope(s: dict[str, Any], head_dim: int) -> Rope:
    p = {"rope_theta": s["rope_theta"]} | (s.get("rope_parameters") or {}) | (s.get("rope_scaling") or {})
    kind = p.get("rope_type", p.get("type", "default"))
    plain = p["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    if kind == "llama3":
        low, high = p["low_freq_factor"], p["high_freq_factor"]
        kept = np.clip(
            (p["original_max_position_embeddings"] * plain / (2 * np.pi) - low) / (high - low), 0, 1
        )
        plain = plain * (kept + (1 - kept) / p["factor"])
    elif kind != "default":
        raise ValueError(f"RoPE of type {kind!r} is not supported")
    return Rope(tuple(plain.tolist()))
