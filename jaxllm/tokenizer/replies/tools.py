"""The tools of a chat, and which of them the model must call."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllm.checks import must_be, suggestion
from jaxllm.errors import InputError
from jaxllm.tokenizer.replies.calls import function_of


@dataclasses.dataclass(frozen=True)
class Tools:
    shown: list[Any] | None  # For the chat template.
    allowed: list[Any]  # Those that a call may name.
    required: bool = False
    parallel: bool = True

    @staticmethod
    def choose(tools: Sequence[Any] | None, choice: Any = "auto", parallel: bool = True) -> "Tools":
        """`choice` is "auto", "none", "required", or a tool's name, bare or in OpenAI's object."""
        shown = schemas(tools)
        offered = [tool for tool in shown or () if isinstance(function_of(tool), Mapping)]
        if choice == "none":
            return Tools(None, [])
        if choice == "auto":
            return Tools(shown, offered, parallel=parallel)
        named = function_of(choice) if isinstance(choice, Mapping) else {"name": choice}
        if not isinstance(named, Mapping) or not isinstance(name := named.get("name"), str):
            raise must_be("tool_choice", '"auto", "none", "required" or the name of a tool', choice)
        if not offered:
            raise InputError.of_option("tool_choice", f"is {name!r:.100}, but there are no tools")
        if choice == "required":
            return Tools(shown, offered, required=True, parallel=parallel)
        names = [str(function_of(tool).get("name")) for tool in offered]
        if name not in names:
            complaint = f"names {name!r:.100}, which is not among the tools{suggestion(name, names)}"
            raise InputError.of_option("tool_choice", complaint)
        return Tools(shown, [offered[names.index(name)]], required=True, parallel=False)

    @property
    def enforced(self) -> bool:
        """Whether it takes a grammar to keep the model to these."""
        strict = any(function_of(tool).get("strict") for tool in self.allowed)
        return bool(self.allowed) and (self.required or strict or not self.parallel)


def schemas(tools: Sequence[Any] | None) -> list[Any] | None:
    """A function's schema is made here, since its docstring is text too."""
    if tools is None:
        return None
    listed = None if isinstance(tools, str | Mapping) or not isinstance(tools, Iterable) else list(tools)
    if listed is None or not all(isinstance(tool, Mapping) or callable(tool) for tool in listed):
        raise InputError.of_option("tools", "must be a list of JSON schemas or functions")
    return [dict(tool) if isinstance(tool, Mapping) else _schema_of(tool) for tool in listed]


def _schema_of(function: Any) -> dict[str, Any]:
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise InputError.of_option("a function in tools", f"cannot be described: {error}", "tools") from error
