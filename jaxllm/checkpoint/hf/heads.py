"""Which head a checkpoint has. Its tensors decide: embedding models often name another architecture."""

import re

from jaxllm.checkpoint.formats import Format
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
    if not has_head and (weight := named.get(names["head.weight"])) and len(weight.shape) == 2:
        bias = abstract(weight.shape[0]) if names["head.bias"] in named else None
        return blueprint.replace(head=Classifier(abstract(weight.shape[0], config.hidden_size), bias)), named
    if blueprint.head is None:
        tied = _share_head(config, named, format)
        return blueprint if tied else blueprint.replace(head=head_spec(config).blueprint()), named
    headless = bare or (not has_head and _task(config) == "Model")
    return blueprint.replace(head=NoHead()) if headless else blueprint, named


def settings_for_head(settings: Settings, head: Classifier | NoHead) -> Settings:
    """With the class and the labels under which transformers reads such a head."""
    own: Settings
    if isinstance(head, NoHead):
        task, own = "Model", {"tie_word_embeddings": False}
    else:
        task = "ForSequenceClassification" if head.bias is None else "ForTokenClassification"
        labels = settings.get("id2label") or {}
        if len(labels) != (count := head.weight.shape[0]):
            labels = {str(index): f"LABEL_{index}" for index in range(count)}
        own = {"id2label": labels, "label2id": {name: int(index) for index, name in labels.items()}}
    classes = [_TASK.sub(task, name) for name in settings.get("architectures") or ()]
    return settings | own | {"architectures": classes or [task]}


def _task(config: Config) -> str | None:
    found = _TASK.search(str((config.origin.settings.get("architectures") or [""])[0]))
    return found[0] if found else None


def _share_head(config: Config, named: dict[str, Tensor], format: Format | None) -> bool:
    """Whether a head that is said to be tied really is. If so, only the embedding is left in `named`."""
    names = FAMILIES[config.family].names
    embedding, head = names["embedding"], f"{names['head']}.weight"
    if format and f"{names['head']}{format.marker}" in named:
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
