"""The small checkpoints, and ways to change and to check them."""

import functools
import importlib.util
import itertools
import json
import re
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
import scipy.special

import jaxllm
from jaxllm.checkpoint.configuration import read_blueprint
from jaxllm.checkpoint.tensors import open_file

DATA = Path(__file__).parent / "data"
CHECKPOINTS = DATA / "checkpoints"
SPARSE = ["qwen3-moe", "qwen2-moe", "mixtral", "granite-moe", "gpt-oss", "gpt-oss-mxfp4", "ct-w4-moe"]
RECURRENT, GEMMA4 = ["qwen3_5", "qwen3_5-moe"], ["gemma4-moe", "gemma4-shared", "gemma4-unified"]
NAMES = sorted(
    {path.name for path in CHECKPOINTS.iterdir() if path.is_dir()} - {*SPARSE, *RECURRENT, *GEMMA4}
)  # The dense ones.
# Dense checkpoints of which `with_experts` makes sparse ones, and their families then.
GIVEN_EXPERTS = {"awq-gemm-g64": "mixtral", "gptq-v1-asym-actorder-g64": "qwen2_moe"}
LONG_TOKENS = [(37 * n * n + 11 * n + 5) % 251 for n in range(100)]
TOLERANCE = 2e-3
ADAPTERS = DATA / "adapters"
EXPERT_ADAPTERS = DATA / "expert-adapters"
WHOLE_ADAPTERS = DATA / "whole-adapters"
GRADIENT_LENGTHS = {"qwen3": 1100, "gemma3": 40}  # Three blocks of attention, and one.
HIDDEN_STATES = ["qwen3", "gemma3", "gpt2", "granite-moe"]  # The last three scale or add to the embedding.
# Arguments of `write_classifier`.
CLASSIFIERS = {"llama3-rope": (1, False), "qwen3": (3, True), "gpt2": (2, False), "gpt-neox": (2, True)}
SPARSE_GRADIENTS = ["qwen3-moe", "qwen2-moe", "gpt-oss"]
HYBRID_GRADIENTS = ["qwen3_5", "qwen3_5-moe", "gemma4-moe", "gemma4-shared"]
HYBRID_ADAPTERS = DATA / "hybrid-adapters"
HYBRID_INT4 = DATA / "hybrid-int4"
RECIPES = DATA / "recipes"
COMPRESSED_HYBRIDS = ["qwen3_5-moe", "gemma4-moe", "gemma4-shared"]


@functools.cache
def references():
    return json.loads((DATA / "references.json").read_text())


def expected(name):
    with np.load(CHECKPOINTS / name / "expected.npz") as recorded:
        return recorded["tokens"], recorded["logprobs"]


@functools.cache
def on_mesh(name, sizes=(1, 1), **options):
    """The checkpoint on a mesh of data by model, and perhaps by expert, devices; by default in float32."""
    if jax.device_count() < np.prod(sizes):
        pytest.skip("needs more devices")
    return jaxllm.load(CHECKPOINTS / name, mesh=jaxllm.make_mesh(*sizes), **{"dtype": "float32"} | options)


def blueprint_of(config):
    return read_blueprint(jaxllm.read_config(config))


def settings_of(name):
    return json.loads((CHECKPOINTS / name / "config.json").read_text())


def tensors_of(name):
    """safetensors' own reader has no FP8 for NumPy."""
    return {key: each.read() for key, each in open_file(CHECKPOINTS / name / "model.safetensors").items()}


def write_variant(folder, base, settings=None, tensors=None, drop_settings=(), drop_tensors="^$"):
    """A copy of the checkpoint `base`, with changes."""
    folder.mkdir(exist_ok=True)
    kept = {key: value for key, value in settings_of(base).items() if key not in drop_settings}
    (folder / "config.json").write_text(json.dumps(kept | (settings or {})))
    stored = {name: tensor for name, tensor in tensors_of(base).items() if not re.search(drop_tensors, name)}
    stored |= {name: np.ascontiguousarray(tensor) for name, tensor in (tensors or {}).items()}
    safetensors.numpy.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_classifier(folder, base, labels, per_token=False):
    """The checkpoint `base` with a random classifier in the place of its head."""
    rng, settings = np.random.default_rng(0), settings_of(base)
    module = "classifier" if per_token and base.startswith("gpt") else "score"
    shapes = {f"{module}.weight": (labels, settings.get("hidden_size") or settings["n_embd"])}
    shapes |= {f"{module}.bias": (labels,)} if per_token else {}
    task = "ForTokenClassification" if per_token else "ForSequenceClassification"
    changes = {"architectures": [re.sub("ForCausalLM|LMHeadModel", task, settings["architectures"][0])]}
    changes |= {"id2label": {str(index): f"class {index}" for index in range(labels)}, "pad_token_id": 0}
    tensors = {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    return write_variant(folder, base, changes, tensors, drop_tensors="^(lm_head|embed_out)")


def with_experts(base, model_type):
    """Settings and tensors in which each layer of the quantised checkpoint `base` has four experts.

    They are its two layers' MLPs, and two more with the `up` of one layer and the rest of the other.
    """
    settings, stored = settings_of(base), tensors_of(base)
    tensors = {name: tensor for name, tensor in stored.items() if ".mlp." not in name}
    rng, mixtral = np.random.default_rng(0), model_type == "mixtral"
    module = "block_sparse_moe" if mixtral else "mlp"
    spelling = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"} if mixtral else {}
    for layer in range(2):
        ffn = f"model.layers.{layer}.{module}"
        tensors[f"{ffn}.gate.weight"] = rng.normal(0, 0.1, (4, 256)).astype(np.float32)
        for expert, name in itertools.product(range(4), (name for name in stored if ".0.mlp." in name)):
            *_, projection, suffix = name.split(".")
            source = (layer + expert + (expert > 1 and projection == "up_proj")) % 2
            tensor = stored[name.replace(".0.", f".{source}.")]
            tensors[f"{ffn}.experts.{expert}.{spelling.get(projection, projection)}.{suffix}"] = tensor
        if model_type == "qwen2_moe":
            tensors[f"{ffn}.shared_expert_gate.weight"] = rng.normal(0, 0.1, (1, 256)).astype(np.float32)
            own = (name for name in stored if name.startswith(ffn))
            tensors |= {name.replace(".mlp.", ".mlp.shared_expert."): stored[name] for name in own}
    sizes = dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 384)
    return settings | sizes | {"model_type": model_type, "num_experts": 4, "num_experts_per_tok": 2}, tensors


def write_shards(folder, base):
    """The checkpoint `base`, in two files and an index."""
    (write_variant(folder, base) / "model.safetensors").unlink()
    tensors = tensors_of(base)
    index = {name: f"part[{number % 2}].safetensors" for number, name in enumerate(tensors)}
    for file in set(index.values()):
        shard = {name: tensors[name] for name in index if index[name] == file}
        safetensors.numpy.save_file(shard, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def log_softmax(logits):
    return scipy.special.log_softmax(np.asarray(logits, np.float64), axis=-1)


def logprobs(model, tokens):
    return log_softmax(jaxllm.forward(model, np.array([tokens]))[0])


def of_next_tokens(all_logprobs, tokens):
    return all_logprobs[np.arange(len(tokens) - 1), tokens[1:]]


def cached_logprobs(model, tokens, decoded=4):
    """All but the last few tokens are prefilled, and those are decoded one by one."""
    tokens = np.array([tokens])
    cache = jaxllm.init_cache(model, 1, tokens.shape[1])
    logits, cache = jaxllm.prefill(model, cache, tokens[:, :-decoded], all_logits=True)
    rows = [np.asarray(logits)[0]]
    for token in tokens.T[-decoded:]:
        logits, cache = jaxllm.decode(model, cache, token)
        rows.append(logits)
    return log_softmax(np.concatenate(rows))


def assert_close(actual, desired):
    np.testing.assert_allclose(actual, desired, atol=TOLERANCE, rtol=0, equal_nan=False)


def assert_same_bits(first, second):
    def equal(ours, theirs):
        assert ours.dtype == theirs.dtype and np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()

    jax.tree.map(equal, *((each.layers, each.embedding, each.head) for each in (first, second)))


def assert_is_checkpoint(model, name):
    tokens, recorded = expected(name)
    assert_close(logprobs(model, tokens), recorded)


def gradient_tokens(name):
    """Without id 0: PyTorch drops the gradient of an embedding's padding row."""
    return np.random.default_rng(0).integers(
        1, 256, size=(2, GRADIENT_LENGTHS.get(name, 100 if name in RECURRENT else 40))
    )


def probed(gradient):
    """A matrix times a fixed vector from each side: short to store, and any wrong entry shows in it."""
    if gradient.ndim == 1:
        return gradient
    gradient = gradient.reshape(-1, gradient.shape[-1])
    left, right = (np.cos(np.arange(size, dtype=np.float32)) for size in gradient.shape)
    return np.concatenate([left @ gradient, gradient @ right])


def probed_leaves(model):
    leaves = jax.tree.leaves_with_path(model)
    return {jax.tree_util.keystr(path): probed(np.asarray(leaf)) for path, leaf in leaves}


def import_autoawq(module):
    """One module of AutoAWQ, without the package's own imports, which need an old transformers."""
    root = Path(importlib.util.find_spec("awq").submodule_search_locations[0])
    for package in ("awq", "awq.utils", "awq.modules", "awq.modules.linear"):
        sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [
            str(root.parent / package.replace(".", "/"))
        ]
    sys.modules["awq"].__spec__ = importlib.util.spec_from_file_location("awq", root / "__init__.py")
    return importlib.import_module(f"awq.{module}")
