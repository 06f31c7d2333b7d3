"""How long `load` takes for an AWQ checkpoint on local disk, and how much host memory it needs. Linux only.

A checkpoint of random weights is written to a temporary folder and loaded by a fresh process, which has no
compiled programs. The files are still in the operating system's cache, so the disk's speed is left out.

    python benchmarks/load.py [--shape llama-3.1-8b] [--folder /a/fast/disk]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import jaxllm
from jaxllm.checkpoint.configuration import read_blueprint
from jaxllm.checkpoint.hf.slots import slots_by_path
from jaxllm.checkpoint.tensors import in_pieces
from jaxllm.hub.files import INDEX, write_json
from jaxllm.model.placement import place
from jaxllm.model.specs import ArraySpec

GROUP_SIZE = 128
AWQ = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": GROUP_SIZE, "zero_point": True}


def filled(values, shape):
    """`np.resize` alone gives a view, which would keep all the values alive for every small tensor."""
    return np.resize(values[: np.prod(shape)], shape)


def modules(config):
    """Experts are quantised one by one."""
    for slot in slots_by_path(place(read_blueprint(config))).values():
        yield from map(slot.of_expert, range(slot.spec.experts)) if slot.each_expert else [slot]


def random_tensors(config):
    random = np.random.default_rng(0)
    words = random.integers(-(2**31), 2**31, 2**20, np.int32)
    floats = random.uniform(0.001, 0.01, 2**20).astype(np.float16)
    for slot in modules(config):
        if isinstance(slot.spec, ArraySpec):
            yield (
                slot.name,
                filled(floats, slot.spec.shape)
                if len(slot.spec.shape) > 1
                else np.ones(slot.outputs, np.float16),
            )
            continue
        outputs, inputs = slot.outputs, slot.spec.shape[1]
        if slot.spec.exact:
            yield f"{slot.name}.weight", filled(floats, (outputs, inputs))
            continue
        groups = -(-inputs // GROUP_SIZE)
        yield f"{slot.name}.qweight", filled(words, (inputs, outputs // 8))
        yield f"{slot.name}.qzeros", filled(words, (groups, outputs // 8))
        yield f"{slot.name}.scales", filled(floats, (groups, outputs))
        if slot.spec.bias:
            yield f"{slot.name}.bias", filled(floats, outputs)


def write(shape, folder):
    jax.config.update("jax_platforms", "cpu")  # The accelerator is left to the process that is measured.
    config, files = jaxllm.read_config(shape), {}
    write_json(folder / "config.json", {**config.origin.settings, "quantization_config": AWQ})
    for number, piece in enumerate(in_pieces(random_tensors(config))):
        safetensors.numpy.save_file(piece, folder / f"{number}.safetensors")
        files |= dict.fromkeys(piece, f"{number}.safetensors")
    write_json(folder / INDEX, {"weight_map": files})


def resident_bytes():
    line = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS")
    )
    return int(line.split()[1]) * 1024


def measure(folder, dtype):
    jax.config.update("jax_enable_compilation_cache", False)
    start = time.perf_counter()
    device = jax.devices()[0]
    device_seconds = time.perf_counter() - start
    samples, done = [resident_bytes()], threading.Event()

    def watch():
        while not done.wait(0.01):
            samples.append(resident_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = jax.block_until_ready(jaxllm.load(folder, dtype=dtype))
    seconds = time.perf_counter() - start
    done.set()
    weights = sum(array.nbytes for array in jax.tree.leaves(model))
    extra = max(*samples, resident_bytes()) - samples[0] - (weights if device.platform == "cpu" else 0)
    result = {
        "device": device.device_kind,
        "kernels": model.kernels,
        "file_gb": sum(path.stat().st_size for path in folder.iterdir()) / 1e9,
        "model_gb": weights / 1e9,
        "device_start_s": device_seconds,
        "load_s": seconds,
        "extra_host_gb": extra / 1e9,
    }
    print(
        json.dumps(
            {key: round(value, 2) if isinstance(value, float) else value for key, value in result.items()}
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", default="llama-3.1-8b", help="a shape's name or a config.json")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--folder", help="where to make the temporary folder")
    parser.add_argument("--measure", type=Path, help="only load this checkpoint")
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure, options.dtype)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write(options.shape, Path(folder))
        subprocess.run([sys.executable, __file__, "--measure", folder, "--dtype", options.dtype], check=True)


if __name__ == "__main__":
    main()
