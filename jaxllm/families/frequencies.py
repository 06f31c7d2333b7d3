"""From the many spellings of RoPE in a config.json to frequencies."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float64

from jaxllm.checks import check_finite_number, check_positive, must_be
from jaxllm.model.config import Settings
from jaxllm.model.rope import Rope, Stretch

Frequencies = Float64[np.ndarray, " pairs"]

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"  # In `layer_types`.
MOST_POSITIONS = 2**30
TRAINED_LEN = "original_max_position_embeddings"
WORDS = {"rope_type", "type", "truncate", "finetuned", "short_factor", "long_factor"}
NUMBERS = {"rope_theta", "partial_rotary_factor", TRAINED_LEN, "factor", "attention_factor", "attn_factor"}
NUMBERS |= {"low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"}


def rope_parameters(s: Settings, layer_type: str) -> Settings:
    """One layer's RoPE settings, from the top level and from transformers 4's and 5's dictionaries."""
    local = layer_type == SLIDING and "rope_local_base_freq" in s
    p = {
        "rope_theta": s["rope_local_base_freq" if local else "rope_theta"],
        "partial_rotary_factor": s.get("partial_rotary_factor"),
    }
    for key in ("rope_parameters",) if local else ("rope_parameters", "rope_scaling"):
        given = s.get(key) or {}
        if not isinstance(given, dict):
            raise must_be(f"{key} in the configuration", "a dictionary", given)
        if given.keys() & {FULL, SLIDING}:
            given = given.get(layer_type) or {}
        p |= ({"rope_type": given["type"]} if "type" in given else {}) | given
    if p.get("rope_type") == "su" or (s["model_type"], p.get("rope_type")) == ("phi3", "yarn"):
        p["rope_type"] = "longrope"
    p[TRAINED_LEN] = s.get(TRAINED_LEN) or p.get(TRAINED_LEN) or s["max_position_embeddings"]
    return p


def _checked(given: Settings) -> Settings:
    """Without the settings that are None."""
    p = {key: value for key, value in given.items() if value is not None}
    kind = p.get("rope_type", "default")
    if kind not in KINDS:
        raise ValueError(f"RoPE of type {kind!r} is not supported")
    for key, value in p.items():
        if key not in WORDS | NUMBERS or (key == "attn_factor" and kind != "yarn"):
            raise ValueError(f"the RoPE setting {key} is not supported")
        if key in NUMBERS and key.startswith("mscale"):
            check_finite_number(f"the RoPE setting {key}", value)
        elif key in NUMBERS:
            check_positive(f"the RoPE setting {key}", value, 1e30)
    if p[TRAINED_LEN] > MOST_POSITIONS:
        raise ValueError(f"{TRAINED_LEN} is {p[TRAINED_LEN]}, more than the limit of {MOST_POSITIONS:,}")
    return p


def make_rope(given: Settings, head_dim: int, max_len: int) -> Rope:
    p = _checked(given)
    share = 1 if p.get("rope_type") == "proportional" else p.get("partial_rotary_factor", 1)
    dims = int(head_dim * share)
    if dims % 2 or not 0 < dims <= head_dim:
        raise ValueError(f"RoPE cannot turn {dims} of a head's {head_dim} dimensions in pairs")
    return KINDS[p.get("rope_type", "default")](
        p["rope_theta"] ** -(np.arange(0, dims, 2) / dims), p, max_len
    )


def _rope(frequencies: Frequencies, *rest: Any) -> Rope:
    return Rope(tuple(frequencies.tolist()), *rest)


def _llama3(plain: Frequencies, p: Settings, _: int) -> Rope:
    turns, low, high = p[TRAINED_LEN] * plain / (2 * math.pi), p["low_freq_factor"], p["high_freq_factor"]
    return _rope(plain * np.interp(turns, [low, high], [1 / p["factor"], 1]))


def _yarn(plain: Frequencies, p: Settings, max_len: int) -> Rope:
    pairs, factor = len(plain), p.get("factor", max_len / p[TRAINED_LEN])

    def pair_that_makes(turns: float) -> float:
        return pairs * math.log(p[TRAINED_LEN] / (2 * math.pi * turns), p["rope_theta"])

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    fast, slow = pair_that_makes(p.get("beta_fast", 32)), pair_that_makes(p.get("beta_slow", 1))
    if p.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - fast) / (slow - fast or 0.001), 0, 1)
    amplitude = (
        gain(p["mscale"]) / gain(p["mscale_all_dim"])
        if p.get("mscale") and p.get("mscale_all_dim")
        else gain(1)
    )
    amplitude *= p.get("attn_factor", 1)  # As in vLLM; transformers ignores it.
    return _rope(plain * (1 - slowed + slowed / factor), p.get("attention_factor", amplitude))


def _longrope(plain: Frequencies, p: Settings, max_len: int) -> Rope:
    for key in ("short_factor", "long_factor"):
        if np.shape(p[key]) != plain.shape:
            raise ValueError(f"the RoPE setting {key} must be a list of {len(plain)} numbers")
    growth = max(p.get("factor", max_len / p[TRAINED_LEN]), 1)
    amplitude = p.get("attention_factor", math.sqrt(1 + math.log(growth, p[TRAINED_LEN])))
    long = Stretch("longrope", p[TRAINED_LEN], long_frequencies=tuple((plain / p["long_factor"]).tolist()))
    return _rope(
        plain / p["short_factor"], amplitude, None if p["long_factor"] == p["short_factor"] else long
    )


def _proportional(plain: Frequencies, p: Settings, _: int) -> Rope:
    """The whole head's frequencies, of which only the highest turn."""
    turns = np.arange(len(plain)) < int(p.get("partial_rotary_factor", 1) * len(plain))
    return _rope(plain * turns / p.get("factor", 1))


KINDS: dict[str, Callable[[Frequencies, Settings, int], Rope]] = {
    "default": lambda plain, p, _: _rope(plain),
    "linear": lambda plain, p, _: _rope(plain / p["factor"]),
    "llama3": _llama3,
    "proportional": _proportional,
    "yarn": _yarn,
    "longrope": _longrope,
    "dynamic": lambda plain, p, max_len: _rope(plain, 1.0, Stretch("ntk", max_len, p["factor"])),
    "stepped_ntk": lambda plain, p, _: _rope(plain, 1.0, Stretch("stepped_ntk", p[TRAINED_LEN])),
}


def longest_sequence(p: Settings, max_len: int) -> int:
    """Dynamic NTK and YaRN reach `factor` times the trained length, whatever max_position_embeddings says."""
    trained = {"dynamic": max_len, "yarn": p[TRAINED_LEN]}.get(p.get("rope_type", "default"), 0)
    own = _checked(
        {key: p.get(key) for key in ("rope_type", "factor", TRAINED_LEN)}
    )  # A family may add others.
    return min(max(max_len, int(trained * own.get("factor", 1))), MOST_POSITIONS)
