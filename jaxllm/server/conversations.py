"""The fields of a request that go to the chat template: messages, tools and the template's options."""

import json
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from jaxllm.server.errors import ApiError
from jaxllm.server.fields import ANY_VALUE, Fields, Items
from jaxllm.tokenizer import check_template_variables
from jaxllm.tokenizer.replies.tools import Tools

MAX_TOOLS = 128  # OpenAI's limit.


class TextPart(Fields):
    type: Literal["text"]
    text: str


class Called(Fields):
    without_effect: ClassVar = {"parsed_arguments": ANY_VALUE}  # The official client adds it.

    name: str
    arguments: str

    def for_template(self) -> dict[str, Any]:
        """Templates write the arguments as JSON themselves, and would quote a string."""
        try:
            arguments = json.loads(self.arguments or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            message = f"the arguments of a call of {self.name!r:.100} are not a JSON object"
            raise ApiError(400, message, param="messages")
        return {"name": self.name, "arguments": arguments}


class ToolCall(Fields):
    without_effect: ClassVar = {"index": ANY_VALUE}  # Left over from a stream.

    id: str
    type: Literal["function"] = "function"
    function: Called


class Message(Fields):
    without_effect: ClassVar = {"annotations": ([],), "parsed": ANY_VALUE}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.reasoning_content or self.reasoning):
            raise ApiError(
                400, "only the assistant's messages have tool_calls or reasoning", param="messages"
            )
        if (self.role == "tool") != (self.tool_call_id is not None):
            raise ApiError(
                400, "a tool's message needs a tool_call_id, and no other has one", param="messages"
            )
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, exclude={"reasoning", "tool_calls"})
        if self.reasoning is not None:
            message.setdefault("reasoning_content", self.reasoning)
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": call.type, "function": call.function.for_template()}
                for call in self.tool_calls
            ]
        return message


class Named(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")


class Function(Named):
    description: str = ""  # Some templates fail without one.
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"]
    function: Function


class ToolChoice(Fields):
    type: Literal["function"]
    function: Named


class Conversation(Fields):
    messages: Items[Message] = Field(default_factory=list)
    tools: Items[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def template_options(self, tokenizer: Any | None) -> dict[str, Any]:
        if "allow_special_tokens" in self.chat_template_kwargs:
            message = (
                "allow_special_tokens is not for a request to set; the server has --allow-special-tokens"
            )
            raise ApiError(400, message, param="chat_template_kwargs")
        check_template_variables(tokenizer, self.chat_template_kwargs)
        own = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        effort = self.reasoning_effort
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")  # Qwen's and Granite's.
        thinking = {"reasoning_effort": effort, **switches} if effort else {}
        return thinking | self.chat_template_kwargs | own

    def chosen_tools(self) -> Tools:
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools]
        choice = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.model_dump()
        return Tools.choose(tools or None, choice, self.parallel_tool_calls)
