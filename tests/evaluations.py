"""The runs of lm-evaluation-harness that data/evaluations.json records. As a script, this writes that file
from the harness's `hf` model, in float32. Only that needs PyTorch and accelerate.
"""

import copy
import json
import tempfile

import lm_eval
from engine import tiny, tiny_sentencepiece
from lm_eval.api.instance import Instance
from lm_eval.tasks import TaskManager

TASKS = tiny.DATA / "tasks"
RECORD = tiny.DATA / "evaluations.json"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = {"num_fewshot": 2, "apply_chat_template": True, "fewshot_as_multiturn": True}
# Which model, its options and the harness's. Only the tiny model's tokenizer adds a BOS.
RUNS = {
    "smollm2": ("smollm2", {}, {"num_fewshot": 2}),
    "smollm2-chat": ("smollm2", {}, CHAT),
    "smollm2-cut": ("smollm2", {"max_length": 32}, {}),
    "tiny": ("tiny", {"max_length": 128}, {}),
    "tiny-chat": ("tiny", {"max_length": 128, "chat_template_args": {"prefix": "!"}}, CHAT),
    "tiny-no-bos": ("tiny", {"max_length": 64, "add_bos_token": False, "prefix_token_id": 5}, {}),
}
# For the SentencePiece vocabulary. The model's first word starts with a space, and most of its others do.
CONTEXTS = ("the", "Why?", "x y", "12", "b", "c", "d", "", "<s>鳥")
UNTIL = (
    *([stop] for stop in (" ", " f", " fk cx", " ao", " the", "", "\n", "\ufffd", "<", "<|a|>", "x" * 2000)),
    [" f", " a", "."],
    ["x fb", " f"],
    ["b d", "fb diGS"],
    [*map(str, range(100, 400)), "dd"],
)


def requests(*arguments):
    return [Instance("", {}, each, index) for index, each in enumerate(arguments)]


def odd_answers(model):
    """For each list in `UNTIL`, the answer to each context."""
    options = ({"until": until, "max_gen_toks": 24} for until in UNTIL)
    return [model.generate_until(requests(*((context, each) for context in CONTEXTS))) for each in options]


def tiny_tokenizer():
    """With an id for every row of the head: transformers draws ids that the tokenizer lacks."""
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens([f"<{token}>" for token in range(tiny.TOKENIZER_IDS, tiny.VOCAB)])
    return tokenizer


def evaluate(model, **options):
    """Each task's scores, and the model's answer to each of its requests."""
    manager = TaskManager(include_path=str(TASKS), include_defaults=False)
    out = lm_eval.simple_evaluate(
        model, tasks=manager.all_subtasks, task_manager=manager, bootstrap_iters=0, **options
    )
    return {
        task: {
            "scores": {name: value for name, value in scores.items() if isinstance(value, float)},
            "answers": [answer for sample in out["samples"][task] for (answer,) in sample["resps"]],
        }
        for task, scores in out["results"].items()
    }


def record():
    from lm_eval.models.huggingface import HFLM

    lines = []
    with tempfile.TemporaryDirectory() as tokenizer:
        tiny_tokenizer().save_pretrained(tokenizer)
        sources = {"smollm2": (SMOLLM2, None), "tiny": (str(tiny.CHECKPOINT), tokenizer)}
        for name, (source, model_options, options) in RUNS.items():
            path, words = sources[source]
            model = HFLM(path, tokenizer=words, dtype="float32", device="cpu", **model_options)
            lines.append(f'"{name}": {json.dumps(evaluate(model, **options))}')
        tiny_sentencepiece.tokenizer().save_pretrained(words := f"{tokenizer}/sentencepiece")
        model = HFLM(str(tiny.CHECKPOINT), tokenizer=words, dtype="float32", device="cpu", max_length=128)
        lines.append(f'"odd-until": {json.dumps(odd_answers(model))}')
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record()
