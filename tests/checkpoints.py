"""The small checkpoints, and ways to change and to check them."""

import functools
import importlib.util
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

DATA = Path(__file__).parent / "data"
CHECKPOINTS = DATA / "checkpoints"
NAMES = sorted(path.name for path in CHECKPOINTS.iterdir() if path.is_dir())
LONG_TOKENS = [(37 * n * n + 11 * n + 5) % 251 for n in range(100)]
TOLERANCE = 2e-3
ADAPTERS = DATA / "adapters"
GRADIENT_LENGTHS = {"qwen3": 1100, "gemma3": 40}  # Three blocks of attention, and one.


@functools.cache
def references():
    return json.loads((DATA / "references.json").read_text())


def expected(name):
    with np.load(CHECKPOINTS / name / "expected.npz") as recorded:
        return recorded["tokens"], recorded["logprobs"]


@functools.cache
def on_mesh(name, sizes=(1, 1), **options):
    """The checkpoint on a mesh of data by model devices, by default in float32."""
    if jax.device_count() < sizes[0] * sizes[1]:
        pytest.skip("needs more devices")
    return jaxllm.load(CHECKPOINTS / name, mesh=jaxllm.make_mesh(*sizes), **{"dtype": "float32"} | options)


def blueprint_of(config):
    return read_blueprint(jaxllm.read_config(config))


def settings_of(name):
    return json.loads((CHECKPOINTS / name / "config.json").read_text())


def tensors_of(name):
    return safetensors.numpy.load_file(CHECKPOINTS / name / "model.safetensors")


def write_variant(folder, base, settings=None, tensors=None, drop_settings=(), drop_tensors="^$"):
    """A copy of the checkpoint `base`, with changes."""
    folder.mkdir(exist_ok=True)
    kept = {key: value for key, value in settings_of(base).items() if key not in drop_settings}
    (folder / "config.json").write_text(json.dumps(kept | (settings or {})))
    stored = {name: tensor for name, tensor in tensors_of(base).items() if not re.search(drop_tensors, name)}
    stored |= {name: np.ascontiguousarray(tensor) for name, tensor in (tensors or {}).items()}
    safetensors.numpy.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    return folder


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


def assert_is_checkpoint(model, name):
    tokens, recorded = expected(name)
    assert_close(logprobs(model, tokens), recorded)


def gradient_tokens(name):
    """Without id 0: PyTorch drops the gradient of an embedding's padding row."""
    return np.random.default_rng(0).integers(1, 256, size=(2, GRADIENT_LENGTHS[name]))


def probed(gradient):
    """A matrix times a fixed vector from each side: short to store, and any wrong entry shows in it."""
    if gradient.ndim == 1:
        return gradient
    left, right = (np.cos(np.arange(size, dtype=np.float32)) for size in gradient.shape)
    return np.concatenate([left @ gradient, gradient @ right])


def import_autoawq(module):
    """One module of AutoAWQ, without the package's own imports, which need an old transformers."""
    root = Path(importlib.util.find_spec("awq").submodule_search_locations[0])
    for package in ("awq", "awq.utils", "awq.modules", "awq.modules.linear"):
        sys.modules.setdefault(package, types.ModuleType(package)).__path__ = [
            str(root.parent / package.replace(".", "/"))
        ]
    sys.modules["awq"].__spec__ = importlib.util.spec_from_file_location("awq", root / "__init__.py")
    return importlib.import_module(f"awq.{module}")
