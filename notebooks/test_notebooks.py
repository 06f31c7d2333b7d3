"""Runs each notebook on the CPU, and checks what its text claims: `pytest -n 2 notebooks`."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
# The slowest first, so that two processes end together.
CLAIMS = {
    "3_quantization": """
assert megabytes["int4"] < megabytes["int8"] < megabytes["float32"], megabytes
assert perplexity["int8"] < 1.01 * perplexity["float32"] < perplexity["int4, AWQ"] < perplexity["int4"]
assert jax.tree.all(jax.tree.map(np.array_equal, restored.layers, models["int4, AWQ"].layers))
""",
    "4_grpo": """
assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.3, rewards
assert held_out_rewards["after"] > held_out_rewards["before"] + 0.3, held_out_rewards
assert train_step._cache_size() == 1
""",
    "1_quick_start": """
assert "Paris" in first.text and answer.text
assert np.argmax(scores) == 0, scores
""",
    "2_sharding_and_steps": """
assert model.mesh.size == 6 and "Paris" in tokenizer.decode(greedy[0])
assert (branches[0] == greedy[0]).all() and branches[1, 0] != greedy[0, 0]
assert (samples[0.0] == greedy).all() and (samples[3.0] != greedy).any()
""",
}


def read(name):
    return nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)


@pytest.mark.parametrize("name", CLAIMS)
def test_it_runs_and_its_claims_hold(name, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    notebook = read(name)
    notebook.cells.append(nbformat.v4.new_code_cell(f"import numpy as np{CLAIMS[name]}"))
    NotebookClient(notebook, timeout=1200, resources={"metadata": {"path": FOLDER}}).execute()


def test_all_are_run_start_alike_and_have_no_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == CLAIMS.keys()
    code = [[cell for cell in read(name).cells if cell.cell_type == "code"] for name in CLAIMS]
    assert len({cells[0].source for cells in code}) == 1
    assert not any(cell.outputs or cell.execution_count for cells in code for cell in cells)
