"""`save` from two real processes, each of which runs this file."""

import sys
from pathlib import Path

import host
import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import jaxllm


def saves(folder):
    model = jaxllm.load(host.FLOAT, mesh=jaxllm.make_mesh(model=4), dtype="float32")
    adapted = jaxllm.add_lora(model, jax.random.key(0), rank=2, targets="q")
    for overwrite in (False, True):
        jaxllm.save(model, folder / "lr=[1e-4]", overwrite=overwrite)
        jaxllm.save(adapted, folder / "adapter", format="peft", overwrite=overwrite)
    again = jaxllm.load(folder / "lr=[1e-4]", mesh=model.mesh, adapter=folder / "adapter", dtype="float32")
    assert multihost_utils.process_allgather((again.embedding == model.embedding).all(), tiled=True)
    with pytest.raises(FileExistsError, match="overwrite is not set"):
        jaxllm.save(model, folder / "lr=[1e-4]")
    with pytest.raises(ValueError, match="every host must see the same folder"):
        jaxllm.save(model, folder / f"disk-{jax.process_index()}" / "out")


@pytest.mark.slow
def test_hosts_save_together_and_fail_together(tmp_path):
    host.run_on_two_hosts(__file__, [tmp_path] * 2)
    assert {path.name for path in tmp_path.iterdir()} == {"lr=[1e-4]", "adapter", "disk-0"}
    saved, original = (jaxllm.load(each, dtype="float32") for each in (tmp_path / "lr=[1e-4]", host.FLOAT))
    jax.tree.map(np.testing.assert_array_equal, saved, original)


if __name__ == "__main__":
    host.join()
    saves(Path(sys.argv[3]))
    multihost_utils.sync_global_devices("saved")
