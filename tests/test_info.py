"""`info`, and the refusal of a model that cannot fit."""

import json
import os
import shutil
import types

import huggingface_hub
import jax
import pytest
from checkpoints import CHECKPOINTS
from click.testing import CliRunner
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

import jaxllm
from jaxllm.__main__ import run
from jaxllm.cli import main
from pallas_kernels.backend import choose_backend

T4 = (11_250_000_000, 11_250_000_000)
H100_BYTES = 85_000_000_000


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


@pytest.fixture
def h100(monkeypatch):
    """Its kernels' layout, and as much of its memory as the environment gives JAX."""

    def memory(mesh):
        return (int(H100_BYTES * float(os.environ.get("XLA_CLIENT_MEM_FRACTION", 0.75))),) * 2

    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "MEM_FRACTION" not in k})
    monkeypatch.setattr("jaxllm.model.placement.choose_backend", lambda *_: "hopper")
    for module in ("jaxllm.checkpoint.loading", "jaxllm.report"):
        monkeypatch.setattr(f"{module}.device_memory", memory)


def test_a_mixtures_figures_are_those_of_its_model_card(h100):
    found = jaxllm.info("qwen3-30b-a3b", dtype="bfloat16", quantize="int4")
    assert (found.parameters // 10**8, found.active_parameters // 10**8) == (305, 33)
    assert found.model_bytes <= 17.5e9 and "3.35 B of them active" in repr(found)
    packed = 2048 * (2 * 4096 + 2 * 512) + 8 * 3 * 2048 * 768  # At 4.25 bits, beside the router and the head.
    assert found.read_bytes == pytest.approx(48 * (packed * 4.25 / 8 + 128 * 2048 * 4) + 151936 * 4096, 1e-3)
    dense = jaxllm.info("qwen3-0.6b", dtype="bfloat16")  # Its embedding is its head.
    assert (dense.active_parameters, dense.read_bytes) == (dense.parameters, dense.model_bytes)


def test_a_refusal_names_the_setting_that_gives_jax_more_of_the_gpu(h100):
    with pytest.raises(ValueError, match=r"would fit with XLA_CLIENT_MEM_FRACTION=0\.9 in the environment"):
        jaxllm.init("gpt-oss-120b", jax.random.key(0), dtype="bfloat16")
    assert "FRACTION" not in jaxllm.info("llama-3.1-70b", dtype="bfloat16").problem
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.75"  # JAX refuses the two together.
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION=0.9 " in jaxllm.info("gpt-oss-120b", dtype="bfloat16").problem


def test_a_refusal_suggests_the_expert_axis_where_the_experts_columns_do_not_divide(hub_requests):
    assert "mesh=make_mesh(expert=8) (" in jaxllm.info("gpt-oss-120b", dtype="bfloat16").problem


@pytest.mark.parametrize("given", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_command_makes_room_for_gpt_oss_120b_unless_the_user_set_a_share(
    given, h100, monkeypatch, capsys
):
    os.environ |= {given: "0.5"} if given else {}
    monkeypatch.setattr(main, "callback", None)
    monkeypatch.setattr("jaxllm.__main__.hidden_packages", set())
    monkeypatch.setattr("sys.argv", ["jaxllm", "info", "--model=gpt-oss-120b", "--dtype=bfloat16", "--json"])
    with pytest.raises(SystemExit):
        run()
    assert generate_pjrt_gpu_plugin_options()["memory_fraction"] == (0.5 if given else 0.9)
    found = json.loads(capsys.readouterr().out)
    assert found["problem"] if given else found["limits"]["max_len"] > 50_000
