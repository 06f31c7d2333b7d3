"""From the settings in a config.json, checked, to a Config and a model's blueprint."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jaxllm.checks import check_count, check_positive, is_number, must_be
from jaxllm.families.family import FAMILIES, WRAPPERS, Family
from jaxllm.families.frequencies import FULL, MOST_POSITIONS, longest_sequence, rope_parameters
from jaxllm.hub.eos import eos_ids
from jaxllm.model.config import Config, Origin, Settings
from jaxllm.model.linear import LinearSpec
from jaxllm.model.part import abstract
from jaxllm.model.shared_attention import cache_owners
from jaxllm.model.transformer import Model

SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
OPTIONAL_SIZES = ("intermediate_size", "num_key_value_heads", "head_dim")
EXPERT_SIZES = (
    "num_experts",
    "num_experts_per_tok",
    "decoder_sparse_step",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
)
ALIASES = {"num_local_experts": "num_experts"}  # In every family.
# Far beyond any real model, and small enough that describing one is quick and positions fit 32 bits.
LARGEST = {
    "vocab_size": 2**24,
    "hidden_size": 2**17,
    "intermediate_size": 2**20,
    "num_hidden_layers": 1024,
    "num_attention_heads": 4096,
    "head_dim": 4096,
    "hidden_size_per_layer_input": 4096,
    "num_experts": 4096,
    "moe_intermediate_size": 2**20,
    "shared_expert_intermediate_size": 2**20,
    "max_position_embeddings": MOST_POSITIONS,
    "sliding_window": MOST_POSITIONS,
}
MAY_BE_OFF = (
    "sliding_window",
    "max_window_layers",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "hidden_size_per_layer_input",
)

# Keys that would change the result, each with the one value besides null that is implemented.
NOT_IMPLEMENTED = {
    "add_cross_attention": False,
    "alibi": False,
    "apply_residual_connection_post_layernorm": False,
    "dual_chunk_attention_config": {},
    "is_causal": True,
    "is_encoder_decoder": False,
    "per_layer_config": {},
    "rope_interleaved": False,
    "sparse_config": {},
    "use_bidirectional_attention": False,
    "visual": {},
}


def to_config(settings: Settings, folder: Path | None) -> Config:
    if wrapped := settings.get("model_type") in list(WRAPPERS):
        settings = _text_model(settings)
    if "model_type" not in settings and settings.get("architectures") == ["MiniCPMForCausalLM"]:
        settings = settings | {"model_type": "minicpm"}  # Early releases leave it to their own code.
    with _reading(settings) as (family, s):
        own_eos = tuple(token for token in family.eos_token_ids if token < s["vocab_size"])
        config = Config(
            family=s["model_type"],
            vocab_size=s["vocab_size"],
            hidden_size=s["hidden_size"],
            max_len=longest_sequence(rope_parameters(s, FULL), s["max_position_embeddings"]),
            eos_token_ids=eos_ids(s, {"eos_token_id": own_eos}),
            origin=Origin(settings, folder, wrapped=wrapped),
            **family.config(s),
        )
    cache_owners(family_blueprint(config).cache_specs)  # Any fault in a layer's settings shows here.
    return config


def family_blueprint(config: Config) -> Model:
    """The model that its family builds for a configuration, with shapes in the place of weights."""
    with _reading(dict(config.origin.settings)) as (family, s):
        shape = config.vocab_size, config.hidden_size
        return Model(
            embedding=abstract(*shape),
            position_embedding=abstract(config.max_len, config.hidden_size)
            if family.learned_positions
            else None,
            layers=tuple(family.block(s, index) for index in range(s["num_hidden_layers"])),
            final_norm=family.final_norm(s),
            head=None if s["tie_word_embeddings"] else head_spec(config).blueprint(),
            config=config,
            layer_embedding=family.layer_embedding(s),
        )


def head_spec(config: Config) -> LinearSpec:
    return LinearSpec((config.vocab_size, config.hidden_size), ("vocab", None), exact=True)


@contextlib.contextmanager
def _reading(settings: Settings) -> Iterator[tuple[Family, Settings]]:
    """The family, and the settings with its defaults and aliases. A missing or mistyped one is named."""
    name = settings.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(
            f"the architecture {name!r} is not supported; model_type may be {', '.join(sorted(FAMILIES))}, "
            "or one that you have given to register_family"
        )
    family = FAMILIES[name]
    aliases = {**ALIASES, **family.aliases}
    aliased = {ours: settings[own] for own, ours in aliases.items() if settings.get(own) is not None}
    s = {**family.defaults, **settings, **aliased}
    try:
        _check(s, family)
        yield family, s
    except KeyError as error:
        raise ValueError(f"the configuration has no {error.args[0]}") from None
    except TypeError as error:
        raise ValueError(f"the configuration has a value of the wrong type: {error}") from error


def _text_model(settings: Settings) -> Settings:
    """The language model, out of a multimodal one."""
    text = {"model_type": WRAPPERS[settings["model_type"]], **(settings.get("text_config") or {})}
    if (family := FAMILIES.get(str(text["model_type"]))) and family.architecture:
        text["architectures"] = [family.architecture]
    outer = {key: settings[key] for key in ("quantization_config", "dtype", "torch_dtype") if key in settings}
    tied = settings.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
    return text | outer | {"tie_word_embeddings": tied, "eos_token_id": list(eos_ids(settings, text))}


def _check(s: Settings, family: Family) -> None:
    for key, implemented in NOT_IMPLEMENTED.items():
        if s.get(key) not in (None, implemented) and key not in family.defaults:
            raise ValueError(f"the configuration has {key}={s[key]!r}, which is not supported")
    sparse = "num_experts" in family.defaults
    for key in () if sparse else ("num_local_experts", "num_experts"):
        if s.get(key):
            raise ValueError(
                f"the configuration has {key}={s[key]!r}, which is not supported: "
                f"the family {s['model_type']} has no num_experts among its defaults"
            )
    optional = OPTIONAL_SIZES + (EXPERT_SIZES if sparse else ())
    for key in (*SIZES, *(key for key in optional if s.get(key) is not None)):
        check_count(f"{key} in the configuration", s[key])
    for key, default in family.defaults.items():
        value = s[key]
        if isinstance(default, bool):
            if value not in (True, False, None):
                raise must_be(f"{key} in the configuration", "true or false", value)
        elif (
            isinstance(default, str | dict | list)
            or (default is None and isinstance(value, dict))
            or ((key in MAY_BE_OFF + OPTIONAL_SIZES or not default) and value in (None, 0))
        ):
            continue
        else:
            check_positive(f"{key} in the configuration", value)
    for key, largest in LARGEST.items():
        if is_number(s.get(key)) and s[key] > largest:
            raise ValueError(f"{key} in the configuration is {s[key]}, more than the limit of {largest:,}")
    for key in ("layer_types", *family.per_layer):
        if s.get(key) and len(s[key]) != s["num_hidden_layers"]:
            raise ValueError(
                f"{key} names {len(s[key])} layers, but num_hidden_layers is {s['num_hidden_layers']}"
            )
    for layer_type in s.get("layer_types") or ():
        if layer_type not in family.layer_types:
            raise ValueError(f"layers of type {layer_type!r} are not supported")
