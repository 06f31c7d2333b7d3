"""The Python samples of the README and docs/ run, a page at a time, and their links lead somewhere.

Every hub id stands for one small random model with SmolLM2's vocabulary size.
"""

import re
from pathlib import Path

import jax
import pytest
import safetensors.numpy
from engine import tiny
from servers import in_a_thread

import jaxllm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SHAPE = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "model"
    jaxllm.save(jaxllm.init(SHAPE, jax.random.key(0)), folder, format="hf")
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_the_samples_run(page, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("jaxllm.hub.download._download", lambda *_: checkpoint)
    monkeypatch.setattr("jaxllm.checkpoint.configuration.named_shapes", lambda: named_shapes)
    monkeypatch.setattr("jax.distributed.initialize", lambda: None)
    named_shapes = dict.fromkeys((path.stem for path in (ROOT / "configs").iterdir()), checkpoint)
    Path("sample.txt").write_text("The quick brown fox. " * 50)
    Path("run").symlink_to(checkpoint)
    model = jaxllm.load(checkpoint)
    given = {  # What the samples leave to the reader.
        "jax": jax,
        "jaxllm": jaxllm,
        "Path": Path,
        "model": model,
        "tensors": safetensors.numpy.load_file(checkpoint / "model.safetensors"),
        "prompts": ["One", "Two"],
        "batches": [["One"]],
        "train_step": lambda model, rollouts: model,
    }
    llm = jaxllm.LLM(model)
    with in_a_thread(llm, served_model_name="HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        for number, code in enumerate(samples(page), 1):
            here = code.replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
            exec(compile(here, f"{page.name}, sample {number}", "exec"), given)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
