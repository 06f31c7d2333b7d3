"""From a Hugging Face config.json to a Config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm.checkpoint.families import FAMILIES, Settings
from jaxllm.checkpoint.files import read_json
from jaxllm.checkpoint.frequencies import read_rope
from jaxllm.inputs import check_count
from jaxllm.model.config import Config, LayerConfig
from pallas_kernels.attention import Scoring

ConfigSource = str | os.PathLike | Mapping[str, Any] | Config

# A wheel has the shapes inside the package; a checkout has them beside it.
SHAPE_FOLDERS = tuple(parent / "configs" for parent in Path(__file__).parents[1:3])


def named_shapes() -> dict[str, Path]:
    folder = next(folder for folder in SHAPE_FOLDERS if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def read_config(source: ConfigSource) -> Config:
    """The Config of a shape's name, a config.json, its folder or its contents. No weights are read."""
    return source if isinstance(source, Config) else to_config(read_settings(source))


def read_settings(source: str | os.PathLike | Mapping[str, Any]) -> Settings:
    """config.json, with the EOS ids that a folder's generation_config.json adds."""
    if isinstance(source, Mapping):
        return dict(source)
    path = Path(source).expanduser()
    if not path.exists():
        if str(source) not in (shapes := named_shapes()):
            raise FileNotFoundError(
                f"there is no file {source}, and the named shapes are {', '.join(shapes)}"
            )
        path = shapes[str(source)]
    if not path.is_dir():
        return read_json(path)
    if not (path / "config.json").exists():
        raise FileNotFoundError(f"{path} has no config.json")
    settings = read_json(path / "config.json")
    if (generation := path / "generation_config.json").exists():
        settings["eos_token_id"] = list(dict.fromkeys(_eos_ids(settings) + _eos_ids(read_json(generation))))
    return settings


def to_config(settings: Settings) -> Config:
    name = settings.get("model_type")
    if name not in FAMILIES:
        raise ValueError(
            f"the architecture {name!r} is not supported; model_type may be {', '.join(FAMILIES)}"
        )
    family = FAMILIES[name]
    s = {**family.defaults, **settings}
    s |= family.traits(s)
    for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"):
        check_count(f"{key} in the configuration", s.get(key))
    if s["hidden_act"] != "silu":
        raise ValueError(f"the activation {s['hidden_act']!r} is not supported")
    return Config(
        family=name,
        vocab_size=s["vocab_size"],
        hidden_size=s["hidden_size"],
        max_len=s["max_position_embeddings"],
        layers=tuple(_layer(s, index) for index in range(s["num_hidden_layers"])),
        norm_eps=s["rms_norm_eps"],
        tied_head=s["tie_word_embeddings"],
        eos_token_ids=_eos_ids(s),
    )


def _layer(s: Settings, index: int) -> LayerConfig:
    heads = s["num_attention_heads"]
    head_dim = s.get("head_dim") or s["hidden_size"] // heads
    slides = (
        s["layer_types"][index] == "sliding_attention"
        if s.get("layer_types")
        else s.get("slides", lambda _: True)(index)
    )
    return LayerConfig(
        heads=heads,
        kv_heads=s.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        mlp_size=s["intermediate_size"],
        rope=read_rope(s, head_dim),
        scoring=Scoring(head_dim**-0.5, s.get("window") if slides else None),
        qkv_bias=s.get("qkv_bias", False),
        o_bias=s.get("o_bias", False),
        mlp_bias=s.get("biased_mlp", False),
        qk_norm=s.get("qk_norm", False),
    )


def _eos_ids(settings: Settings) -> tuple[int, ...]:
    ids = settings.get("eos_token_id")
    return () if ids is None else tuple(ids) if isinstance(ids, list | tuple) else (ids,)
