"""The assistant's earlier turns, as the chat template at hand wants their reasoning and calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxllm.tokenizer.replies.formats import GRANITE, family_format

_READS_THINKING = re.compile(r"message\.thinking\b")


def adapted(message: dict[str, Any], template: str) -> dict[str, Any]:
    if reasoning := message.get("reasoning_content"):
        message = {"reasoning": reasoning} | message
        # gpt-oss's template writes a call's content as its reasoning, and refuses to be given both.
        if _READS_THINKING.search(template) and not (message["content"] and "tool_calls" in message):
            message = {"thinking": reasoning} | message
    if "tool_calls" in message and "tool_calls" not in template:
        return _with_calls_in_content(message) if family_format(template).calls == GRANITE.calls else message
    return message


def _with_calls_in_content(message: dict[str, Any]) -> dict[str, Any]:
    """Granite 3's templates tell the model how to write calls, but cannot write them."""
    calls = message["tool_calls"]
    if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
        raise ValueError("has tool_calls that are not a list of objects")
    try:
        written = json.dumps([call.get("function", call) for call in calls], ensure_ascii=False)
    except TypeError as error:
        raise ValueError(f"has tool_calls that are not JSON: {error}") from None
    rest = {field: value for field, value in message.items() if field != "tool_calls"}
    return rest | {"content": f"{message['content']}<|tool_call|>{written}"}
