"""Runs a notebook's first cell as Colab would, then uses jaxllm with no restart: colab.py NOTEBOOK WHEEL."""

import importlib.metadata
import json
import sys
from pathlib import Path
from types import SimpleNamespace

# Colab has imported these before any cell runs.
import matplotlib.pyplot  # noqa: F401
import numpy  # noqa: F401

notebook, wheel = sys.argv[1:]
sys.modules["google.colab"] = SimpleNamespace(files=SimpleNamespace(upload=lambda: [wheel]), output=None)
kept = {name: importlib.metadata.version(name) for name in ("numpy", "matplotlib", "transformers")}

cells = json.loads(Path(notebook).read_text(encoding="utf-8"))["cells"]
exec(next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"), {})

for name, version in kept.items():
    assert importlib.metadata.version(name) == version, f"pip replaced {name} {version}"

import jaxllm  # noqa: E402
import jaxllm.nnx  # noqa: E402

llm = jaxllm.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
(answer,) = llm.generate("The capital of France is", max_tokens=4, temperature=0)
assert "Paris" in answer.text, answer.text
