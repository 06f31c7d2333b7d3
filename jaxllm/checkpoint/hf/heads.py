"""Which head a checkpoint has. Its tensors decide: embedding models often name another architecture."""

import re
from typing import Any

from jaxllm.checkpoint.changes import settings_for
from jaxllm.checkpoint.formats import Format, is_packed
from jaxllm.checkpoint.tensors import Tensor
from jaxllm.families.family import FAMILIES
from jaxllm.families.settings import head_spec
from jaxllm.model.config import Config, Settings
from jaxllm.model.heads import Classifier, NoHead
from jaxllm.model.part import abstract
from jaxllm.model.transformer import Model

_TASK = re.compile(r"(For[A-Z]\w+|LMHeadModel|Model)$")  # How the names of transformers' classes end.


def with_stored_head(
    blueprint: Model, named: dict[str, Tensor], format: Format | None
) -> tuple[Model, dict[str, Tensor]]:
    """The blueprint with the head that these tensors hold, and the tensors by their usual names."""
    config, names = blueprint.config, FAMILIES[blueprint.config.family].names
    trunk, _, embedding = names["embedding"].partition(".")
    has_head = any(name.startswith(f"{names['head']}.") for name in named)
    if bare := embedding in named and not has_head:  # The trunk was saved alone, as by AutoModel.
        named = {f"{trunk}.{name}": tensor for name, tensor in named.items()}
    for module in () if has_head else (names["sequence_classifier"], names["token_classifier"]):
        if (weight := named.get(f"{module}.weight")) and len(weight.shape) == 2:
            bias = abstract(weight.shape[0]) if f"{module}.bias" in named else None
            return blueprint.replace(
                head=Classifier(abstract(weight.shape[0], config.hidden_size), bias)
            ), named
    if blueprint.head is None:
        tied = _share_head(config, named, format)
        return blueprint if tied else blueprint.replace(head=head_spec(config).blueprint()), named
    headless = bare or (not has_head and _task(config) == "Model")
    return blueprint.replace(head=NoHead()) if headless else blueprint, named


def settings_for_export(blueprint: Model) -> tuple[Settings, str | None]:
    """`settings_for`, with the class and the labels under which transformers reads the model's head."""
    head, own = blueprint.head, dict[str, Any]()
    settings, changed = settings_for(
        blueprint.replace(head=None) if isinstance(head, Classifier | NoHead) else blueprint
    )
    if isinstance(head, NoHead):
        task, own = "Model", {"tie_word_embeddings": False}
    elif isinstance(head, Classifier):
        task = "ForSequenceClassification" if head.bias is None else "ForTokenClassification"
        labels = settings.get("id2label") or {}
        if len(labels) != (count := head.weight.shape[0]):
            labels = {str(index): f"LABEL_{index}" for index in range(count)}
        own = {"id2label": labels, "label2id": {name: int(index) for index, name in labels.items()}}
    else:
        task = "LMHeadModel" if blueprint.config.family == "gpt2" else "ForCausalLM"
    if classes := settings.get("architectures"):
        own["architectures"] = [_TASK.sub(task, name) for name in classes]
    elif task == "Model":  # Or loading would take the head for lost.
        own["architectures"] = [task]
    return settings | own, changed


def _task(config: Config) -> str | None:
    found = _TASK.search(str((config.origin.settings.get("architectures") or [""])[0]))
    return found[0] if found else None


def _share_head(config: Config, named: dict[str, Tensor], format: Format | None) -> bool:
    """Whether a head that is said to be tied really is. If so, only the embedding is left in `named`."""
    names = FAMILIES[config.family].names
    embedding, head = names["embedding"], f"{names['head']}.weight"
    if is_packed(named, names["head"], format):
        return False
    if head in named:
        if embedding in named and not _equal(named[embedding], named[head]):
            return False
        named[embedding] = named.pop(head)
    return True


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and all(
        (first.read_rows(*rows) == second.read_rows(*rows)).all() for rows in first.blocks()
    )
