"""The forms that a message may take, and what a template must not drop."""

import copy
import json

import pytest
import vocabularies
from engine import tiny
from vocabularies import CHATML

from jaxllm.tokenizer import encode_conversations

USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
RESULT = {"role": "tool", "content": "3"}
TWO_ROLES = CHATML.replace("in messages", "in messages if m.role in ('user', 'assistant')")


def text(messages, template=CHATML, tools=None, **variables):
    tokenizer = vocabularies.tokenizer("byte-level", template)
    return tokenizer.decode(encode_conversations(tokenizer, messages, tools, variables)[0])


def parts(*texts):
    return [{"type": "text", "text": each} for each in texts]


def test_text_parts_are_joined_by_newlines_and_the_messages_are_left_alone():
    messages = [USER | {"content": parts("one", "two")}]
    given = copy.deepcopy(messages)
    assert text(given) == text([USER | {"content": "one\ntwo"}]) and given == messages


def test_a_developer_is_the_system_unless_the_template_knows_better():
    developer = SYSTEM | {"role": "developer"}
    assert text([developer, USER]) == text([SYSTEM, USER])
    assert "developer\nBe" in text([developer, USER], "{% set known = ['developer'] %}" + CHATML)


def test_fields_that_clients_leave_empty_are_not_there():
    message = {"role": "assistant", "content": "Hi", "tool_calls": [], "name": "", "audio": None}
    assert text([message], "{{ messages[0] | list }}") == "['role', 'content']"


def test_a_tool_call_needs_no_content():
    calls = "{{ m.tool_calls and m.tool_calls[0].function.name }}"
    template = "{% for m in messages %}{{ m.content }}" + calls + ";{% endfor %}"
    assert text([USER, CALL, RESULT], template) == "Hi;add;3;"


@pytest.mark.parametrize(
    "content",
    [{"sum": 3}, [], [{"type": "file", "name": "a"}], [{"type": "text", "text": "a", "score": 1}]],
    ids=str,
)
def test_a_structured_result_needs_a_template_that_writes_json(content):
    messages = [RESULT | {"content": content}]
    assert text(messages, "{{ messages[0].content | tojson }}") == json.dumps(content)
    if content:  # Python writes an empty list as JSON does.
        with pytest.raises(ValueError, match=r"json\.dumps"):
            text(messages)


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "user"}, "has no content"),
        (USER | {"content": None}, "has no content"),
        ({"role": "assistant", "content": None}, "has no content"),
        (USER | {"content": {"text": "Hi"}}, "has content of type dict"),
        (USER | {"content": b"Hi"}, "has content of type bytes"),
        (USER | {"content": ["Hi"]}, "has a part that is not"),
        (USER | {"content": parts(None)}, "has a part that is not"),
        (USER | {"content": [*parts("Hi"), {"type": "image_url", "image_url": {}}]}, ".* type 'image_url'"),
        (RESULT | {"content": [{"type": "image"}]}, ".* type 'image'"),
        (USER | {"images": ["cat.png"]}, "has 'images'"),
    ],
)
def test_content_that_is_not_text_is_refused(message, error):
    with pytest.raises(ValueError, match=f"message 1 of conversation 0 {error}"):
        text([USER, message])


@pytest.mark.parametrize(
    ("messages", "template", "options", "lost"),
    [
        ([USER], CHATML, {"tools": TOOLS}, "tools"),
        ([USER], "{# No tools here. #}" + CHATML, {"tools": TOOLS}, "tools"),
        ([USER], CHATML, {"documents": [{"text": "Blue."}]}, "documents"),
        ([USER, CALL], CHATML, {}, "the tool_calls"),
        ([SYSTEM, USER], TWO_ROLES, {}, r"message 0 \('system'\)"),
        ([USER, RESULT], TWO_ROLES, {}, r"message 1 \('tool'\)"),
        ([USER | {"role": "User"}], TWO_ROLES, {}, r"message 0 \('User'\)"),
        ([SYSTEM, USER, SYSTEM], "{{ messages[0].content }}" + TWO_ROLES, {}, r"message 2 \('system'\)"),
    ],
)
def test_what_a_template_would_drop_is_refused(messages, template, options, lost):
    with pytest.raises(ValueError, match=f"no place for {lost} (in|of) conversation 0"):
        text(messages, template, **options)


def test_what_loses_nothing_is_taken():
    plain = text([USER])
    assert (
        text([USER], tools=[])
        == text([USER], enable_thinking=False)
        == text([USER | {"name": "Al"}])
        == plain
    )
    assert text([SYSTEM | {"content": ""}, USER], TWO_ROLES) == plain
    assert (
        text([USER], {"default": CHATML, "tool_use": "{{ tools[0].function.name }}" + CHATML}, TOOLS)
        == f"add{plain}"
    )
    assert text([SYSTEM], "{{ messages[0].content[3:8] }}") == "brief"


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list"),
        ({"tools": [lambda: None]}, "cannot be described"),
        ({"max_length": 5}, "not 'max_length'"),
        ({"template": "{{ 1 // 0 }}"}, "template refuses conversation 0"),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises(ValueError, match=error):
        text([USER], **options)


def test_chat_and_stream_take_the_same_messages_and_options():
    llm = tiny.engine(tokenizer=tiny.tokenizer())

    def prompt(messages, **options):
        (whole,), (piece,) = (call(messages, max_tokens=1, **options) for call in (llm.chat, llm.stream))
        assert whole.prompt_tokens == piece.completion.prompt_tokens
        return whole.prompt_tokens

    messages = [USER | {"content": parts("a", "</s>")}]
    assert prompt(messages) == [tiny.BOS, *b"u:a\n</s>;a:"]
    assert prompt(messages, allow_special_tokens=True) == [tiny.BOS, *b"u:a\n", tiny.EOS, *b";a:"]
    assert prompt(messages, continue_final_message=True) == [tiny.BOS, *b"u:a\n</s>"]
    with pytest.raises(ValueError, match="need a conversation"):
        llm.stream("Hi", continue_final_message=True)
