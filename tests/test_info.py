"""`info`, and the refusal of a model that cannot fit."""

import json
import shutil
import types

import huggingface_hub
import jax
import pytest
from checkpoints import CHECKPOINTS
from click.testing import CliRunner

import jaxllm
from jaxllm.cli import main
from pallas_kernels.backend import choose_backend

T4 = (11_250_000_000, 11_250_000_000)


@pytest.fixture
def hub_requests(tmp_path, monkeypatch):
    """A stand-in for the hub's client, which has Llama-3.1-8B's configuration and notes what is asked for."""
    requests = []

    def download(hub_id, revision, allow_patterns, tqdm_class):
        requests.extend(allow_patterns)
        shutil.copy(CHECKPOINTS.parents[2] / "configs" / "llama-3.1-8b.json", tmp_path / "config.json")
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for module in ("jaxllm.checkpoint.loading", "jaxllm.report"):
        monkeypatch.setattr(f"{module}.device_memory", lambda mesh: T4)
    return requests


@pytest.mark.parametrize(("name", "devices"), [("gpt2", 1), ("awq-gemm-g128", 2), ("ct-w8-channel", 1)])
def test_the_estimate_is_what_loading_takes(name, devices):
    options = {"mesh": jaxllm.make_mesh(model=min(devices, jax.device_count())), "dtype": "float32"}
    found = jaxllm.info(CHECKPOINTS / name, cache_tokens=128, **options)
    llm = jaxllm.LLM(CHECKPOINTS / name, cache_tokens=128, **options)
    held = [
        sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(arrays))
        for arrays in (llm.model, llm._engine._started().runner._pages)
    ]
    assert [found.model_bytes, found.cache_bytes] == held
    assert (found.limits, found.kernels, found.problem) == (llm.limits, llm.model.kernels, None)


@pytest.mark.parametrize("open_model", [jaxllm.load, jaxllm.LLM])
def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_fetched(open_model, hub_requests):
    advice = (
        r"takes 16.1 GB on each device.*quantize='int8' \(9.\d GB\), or mesh=make_mesh\(model=2\) \(8.0 GB\)"
    )
    with pytest.raises(ValueError, match=advice):
        open_model("someone/model", dtype="bfloat16")
    assert not [pattern for pattern in hub_requests if pattern.endswith(".safetensors")]


def test_info_reports_a_problem_and_fetches_no_weights(hub_requests):
    assert "would fit with" in jaxllm.info("someone/model", dtype="bfloat16").problem
    found = jaxllm.info("someone/model", dtype="float16", quantize="int4")
    assert found.problem is None and found.token_bytes == 32 * 8 * 128 * 2 * 2
    assert 5.5e9 < found.model_bytes < 6e9 and 9e9 < found.model_bytes + found.cache_bytes < T4[1]
    assert not [pattern for pattern in hub_requests if pattern.endswith(".safetensors")]


def test_an_unknown_option_is_named():
    with pytest.raises(ValueError, match="unknown engine option 'max_model_len'"):
        jaxllm.info("qwen3-8b", max_model_len=64)


def test_the_command_says_why_the_kernels_were_chosen(monkeypatch):
    monkeypatch.setattr(main, "callback", None)  # It would turn on the compilation cache.
    arguments = ["info", "--model=qwen2.5-7b", "--quantize=int4", "--dtype=float32"]
    text = CliRunner().invoke(main, arguments).output
    assert "xla, in float32" in text and "hopper needs" in text and "114.7 kB a token" in text
    found = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).output)
    assert found["unmet_needs"].keys() == {"hopper", "mma", "tpu"} and found["token_bytes"] == 114688


@pytest.mark.filterwarnings("error")
def test_a_jax_too_old_for_a_gpus_kernels_is_named_and_xla_runs(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    a100 = types.SimpleNamespace(compute_capability="8.0", device_kind="A100", platform="gpu")
    with pytest.warns(UserWarning, match="the mma kernels need jax 0.11.2, not"):
        assert choose_backend(a100, jax.numpy.bfloat16) == "xla"
    assert choose_backend(a100, jax.numpy.bfloat16, "xla") == choose_backend(a100, jax.numpy.float32) == "xla"


def test_random_weights_that_cannot_fit_are_refused_too(hub_requests):
    with pytest.raises(ValueError, match=r"takes 16\.1 GB on each device"):
        jaxllm.init("llama-3.1-8b", key := jax.random.key(0), dtype="bfloat16")
    assert len(jax.eval_shape(lambda: jaxllm.init("llama-3.1-8b", key)).layers) == 32
