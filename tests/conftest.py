import contextlib
import functools
import importlib.util
import os
from pathlib import Path

import huggingface_hub
import jax
import pytest
from tpus import tpu_or_interpreter

jax.config.update("jax_num_cpu_devices", 8)
# Several test processes can share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

pytest_plugins = ["mock_hub"]

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def hub_obstacle():
    try:
        huggingface_hub.hf_hub_download(HUB_MODEL, "config.json")
    except OSError as error:
        return f"cannot reach the Hugging Face hub: {type(error).__name__}"
    return None


def pytest_addoption(parser):
    parser.addoption("--third", type=int, choices=range(3), help="run this third of the slow tests")


def pytest_collection_modifyitems(config, items):
    """A slow test compiles anew for each family, format and mesh, so CI runs them in turns."""
    if (third := config.getoption("--third")) is None:
        return
    slow = [item for item in items if item.get_closest_marker("slow")]
    left_out = set(slow) - set(slow[third::3])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("hub") and hub_obstacle():
        pytest.skip(hub_obstacle())
    if item.get_closest_marker("cuda_compiler") and not importlib.util.find_spec("jax_cuda13_plugin"):
        pytest.skip("needs the `cuda` extra, under Python 3.12 or newer")


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Every program compiled for CPU maps memory, and XLA crashes at Linux's limit of 65,530 mappings."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def interpret_the_tpu_backend(request):
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    with tpu_or_interpreter() if parameters.get("backend") == "tpu" else contextlib.nullcontext():
        yield


@pytest.fixture
def tpu_kernels_anywhere(monkeypatch):
    """Lets `kernels="tpu"` through on any device, to be interpreted or exported."""
    monkeypatch.setattr("pallas_kernels.backend.unmet_need", lambda *_: None)
