"""What each of two hosts runs: `python host.py PORT INDEX OUTPUT`."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxllm

CHECKPOINTS = Path(__file__).parents[1] / "data" / "checkpoints"
PROMPTS = np.random.default_rng(0).integers(3, 256, size=(2, 20))
FLOAT, QUANTIZED = CHECKPOINTS / "llama3-rope", CHECKPOINTS / "gptq-v1-asym-actorder-g64"


def results():
    """The engine and `generate` with a replica on each host; `prefill` with weights split between them."""
    model = jaxllm.load(FLOAT, mesh=jaxllm.make_mesh(data=2, model=2))
    llm = jaxllm.LLM(model, max_len=64, max_batch=4, max_batch_tokens=64, page_size=16, progress=False)
    completions = llm.generate(PROMPTS.tolist(), n=2, max_tokens=3, ignore_eos=True, frequency_penalty=0.5)
    out = jaxllm.generate(model, PROMPTS, None, jax.random.key(0), max_tokens=3, ignore_eos=True)

    split = jaxllm.load(QUANTIZED, mesh=jaxllm.make_mesh(model=4))
    logits, _ = jaxllm.prefill(split, jaxllm.init_cache(split, 2, 20), PROMPTS)
    return {
        "sequences": [c.prompt_tokens + c.tokens for c in completions] + out.sequences.tolist(),
        "logprobs": [c.logprobs for c in completions] + out.logprobs.tolist(),
        "scores": [scores.tolist() for scores in llm.score(PROMPTS.tolist())],
        "logits": logits.tolist(),
    }


def run_on_two_hosts(script, outputs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    hosts = [
        subprocess.Popen([sys.executable, script, port, str(index), output], env=environment)
        for index, output in enumerate(outputs)
    ]
    try:
        assert [process.wait(600) for process in hosts] == [0, 0]
    finally:
        for process in hosts:
            process.kill()


def join():
    from jaxlib import _jax

    # Gloo would otherwise listen on the address of the machine's name.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address, index = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


if __name__ == "__main__":
    from jaxllm.model.devices import from_every_device

    join()
    found = results()
    found["told"] = from_every_device(jaxllm.make_mesh(model=4), 2**40 + jax.process_index())
    Path(sys.argv[3]).write_text(json.dumps(found))
    multihost_utils.sync_global_devices("written")
