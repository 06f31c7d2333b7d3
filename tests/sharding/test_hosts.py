"""Two real processes, joined by `jax.distributed` on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import host
import numpy as np


def test_two_hosts_agree_with_each_other_and_with_one_device(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    outputs = [tmp_path / f"{index}.json" for index in range(2)]
    hosts = [
        subprocess.Popen([sys.executable, host.__file__, port, str(index), output], env=environment)
        for index, output in enumerate(outputs)
    ]
    try:
        alone = host.results()
        assert [process.wait(600) for process in hosts] == [0, 0]
    finally:
        for process in hosts:
            process.kill()
    first, second = (json.loads(output.read_text()) for output in outputs)
    assert first == second
    assert first["told"] == [[2**40]] * 2 + [[2**40 + 1]] * 2
    assert first["unseeded"] != alone.pop("unseeded")
    for name, desired in alone.items():
        np.testing.assert_allclose(first[name], desired, atol=1e-4, rtol=0, err_msg=name)
