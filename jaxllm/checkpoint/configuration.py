"""From a Hugging Face config.json to a Config."""

import copy
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm.checkpoint.eos import eos_ids, with_eos_ids_of
from jaxllm.checkpoint.families import FAMILIES, Family, Settings
from jaxllm.checkpoint.files import ADAPTER_CONFIG, local_path, read_json
from jaxllm.checkpoint.frequencies import MOST_POSITIONS, longest_sequence, make_rope, rope_parameters
from jaxllm.inputs import check_count
from jaxllm.model.config import Config, LayerConfig, Origin
from pallas_kernels.attention import Scoring

ConfigSource = str | os.PathLike | Mapping[str, Any] | Config

# A wheel has the shapes inside the package; a checkout has them beside it.
SHAPE_FOLDERS = tuple(parent / "configs" for parent in Path(__file__).parents[1:3])

SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
OPTIONAL_SIZES = ("intermediate_size", "num_key_value_heads", "head_dim")
# Far beyond any real model, and small enough that describing one is quick and positions fit 32 bits.
LARGEST = {
    "vocab_size": 2**24,
    "hidden_size": 2**17,
    "intermediate_size": 2**20,
    "num_hidden_layers": 1024,
    "num_attention_heads": 4096,
    "head_dim": 4096,
    "max_position_embeddings": MOST_POSITIONS,
    "sliding_window": MOST_POSITIONS,
}
MAY_BE_OFF = ("sliding_window", "max_window_layers", "attn_logit_softcapping", "final_logit_softcapping")
ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
LAYER_TYPES = ("full_attention", "sliding_attention")

# Keys that would change the result, each with the one value besides null that is implemented.
NOT_IMPLEMENTED = {
    "add_cross_attention": False,
    "alibi": False,
    "apply_residual_connection_post_layernorm": False,
    "dual_chunk_attention_config": {},
    "is_causal": True,
    "is_encoder_decoder": False,
    "num_experts": 0,
    "num_local_experts": 0,
    "per_layer_config": {},
    "rope_interleaved": False,
    "sparse_config": {},
    "use_bidirectional_attention": False,
    "visual": {},
}


def named_shapes() -> dict[str, Path]:
    folder = next(folder for folder in SHAPE_FOLDERS if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def read_config(source: ConfigSource) -> Config:
    """The Config of a shape's name, a config.json, its folder or its contents. No weights are read."""
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        return _to_config(copy.deepcopy(dict(source)), None)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"a configuration is a name, a path or a dictionary, not {type(source).__name__}")
    path = local_path(source)
    if not path.exists():
        if str(source) not in (shapes := named_shapes()):
            raise FileNotFoundError(
                f"there is no file {source}, and the named shapes are {', '.join(shapes)}"
            )
        path = shapes[str(source)]
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        if (path / ADAPTER_CONFIG).exists():
            raise ValueError(f"{path} is an adapter: name its base model, and give this as adapter=")
        raise FileNotFoundError(f"{path} has no config.json")
    settings, folder = read_json(file), file.parent.absolute()
    if file.name == "config.json":  # The files beside one of another name may be another model's.
        settings = with_eos_ids_of(Origin(settings, folder), settings)
    return _to_config(settings, folder)


def _to_config(settings: Settings, folder: Path | None) -> Config:
    settings = _text_model(settings)
    if "model_type" not in settings and settings.get("architectures") == ["MiniCPMForCausalLM"]:
        settings = settings | {"model_type": "minicpm"}  # Early releases leave it to their own code.
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(
            f"the architecture {name!r} is not supported; model_type may be {', '.join(FAMILIES)}"
        )
    family = FAMILIES[name]
    aliased = {
        ours: settings[theirs] for theirs, ours in family.aliases.items() if settings.get(theirs) is not None
    }
    s = {**family.defaults, **settings, **aliased}
    try:
        _check(s, family)
        own_eos = tuple(token for token in family.eos_token_ids if token < s["vocab_size"])
        return Config(
            family=name,
            vocab_size=s["vocab_size"],
            hidden_size=s["hidden_size"],
            layers=tuple(_layer(s, family, index) for index in range(s["num_hidden_layers"])),
            max_len=longest_sequence(rope_parameters(s, "full_attention"), s["max_position_embeddings"]),
            norm_eps=s["rms_norm_eps"],
            tied_head=bool(s["tie_word_embeddings"]),
            eos_token_ids=eos_ids(s, {"eos_token_id": own_eos}),
            origin=Origin(settings, folder),
            **family.model(s),
        )
    except KeyError as error:
        raise ValueError(f"the configuration has no {error.args[0]}") from None
    except TypeError as error:
        raise ValueError(f"the configuration has a value of the wrong type: {error}") from error


def _text_model(settings: Settings) -> Settings:
    """Gemma 3's language model, out of its multimodal wrapper."""
    if settings.get("model_type") != "gemma3":
        return settings
    text = {
        **(settings.get("text_config") or {}),
        "model_type": "gemma3_text",
        "architectures": ["Gemma3ForCausalLM"],
    }
    eos = list(eos_ids(settings, text))
    outer = ("quantization_config", "dtype", "torch_dtype", "tie_word_embeddings")
    return text | {key: settings[key] for key in outer if key in settings} | {"eos_token_id": eos}


def _check(s: Settings, family: Family) -> None:
    for key, implemented in NOT_IMPLEMENTED.items():
        if s.get(key) not in (None, implemented):
            raise ValueError(f"the configuration has {key}={s[key]!r}, which is not supported")
    for key in (*SIZES, *(key for key in OPTIONAL_SIZES if s.get(key) is not None)):
        check_count(f"{key} in the configuration", s[key])
    for key, default in family.defaults.items():
        value = s[key]
        if isinstance(default, bool):
            if value not in (True, False, None):
                raise ValueError(f"{key} in the configuration must be true or false, not {value!r}")
        elif isinstance(default, str) or (key in MAY_BE_OFF + OPTIONAL_SIZES and value in (None, 0)):
            continue
        elif not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"{key} in the configuration must be a positive number, not {value!r}")
    for key, largest in LARGEST.items():
        if isinstance(s.get(key), int | float) and s[key] > largest:
            raise ValueError(f"{key} in the configuration is {s[key]}, more than the limit of {largest:,}")
    if s["hidden_act"] not in list(ACTIVATIONS):
        raise ValueError(f"the activation {s['hidden_act']!r} is not supported; {', '.join(ACTIVATIONS)} are")
    if (types := s.get("layer_types")) and len(types) != s["num_hidden_layers"]:
        raise ValueError(
            f"layer_types names {len(types)} layers, but num_hidden_layers is {s['num_hidden_layers']}"
        )


def _layer(s: Settings, family: Family, index: int) -> LayerConfig:
    traits = family.layer(s, index)
    heads = s["num_attention_heads"]
    kv_heads, head_dim = s.get("num_key_value_heads") or heads, s.get("head_dim") or s["hidden_size"] // heads
    if heads % kv_heads:
        raise ValueError(
            f"num_key_value_heads is {kv_heads}, which does not divide the {heads} attention heads"
        )
    layer_type = LAYER_TYPES[traits.pop("slides", False)]
    if s.get("layer_types") and (layer_type := s["layer_types"][index]) not in LAYER_TYPES:
        raise ValueError(f"layers of type {layer_type!r} are not supported")
    window = traits.pop("window", None) or None
    scoring = Scoring(
        traits.pop("scale", head_dim**-0.5),
        window if layer_type == "sliding_attention" else None,
        traits.pop("soft_cap", None) or None,
    )
    if "rope" not in traits:
        parameters = rope_parameters(s, layer_type) | traits.pop("rope_parameters", {})
        traits["rope"] = make_rope(parameters, head_dim, s["max_position_embeddings"])
    if "mlp_size" not in traits:
        traits["mlp_size"] = s["intermediate_size"]
    traits["activation"] = ACTIVATIONS[s["hidden_act"]]
    return LayerConfig(heads, kv_heads, head_dim, scoring=scoring, **traits)
