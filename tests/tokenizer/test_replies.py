"""Reasoning and tool calls, read from replies that are cut in every way."""

import copy
import time

import pytest
from replies import FAMILIES, FIRST, SECOND, TOOLS, ids_of, tokenizer_of

from jaxllm import Completion, Sampling
from jaxllm.engine.frontend.turns import Turns
from jaxllm.engine.outputs import Piece
from jaxllm.tokenizer import encode_conversations, load_tokenizer
from jaxllm.tokenizer.detokenizer import Detokenizer
from jaxllm.tokenizer.replies.tools import Tools
from jaxllm.tokenizer.vocabulary import Vocabulary

HELLO = [{"role": "user", "content": "<think><tool_call>"}]
NOW = '{"name": "now", "arguments": {}}'
each_family = pytest.mark.parametrize("name", FAMILIES)


class Chat:
    def __init__(self, tokenizer, tools=TOOLS, messages=HELLO, options=None, **sampling):
        self.tokenizer, self.sampling = tokenizer, Sampling(**sampling)
        self.vocabulary = Vocabulary(tokenizer.backend_tokenizer)
        (self.prompt,) = encode_conversations(tokenizer, messages, tools, options)
        self.turns = Turns(tokenizer, self.vocabulary, Tools.choose(tools), options or {})

    def read(self, tokens, cuts=()):
        """The completion, after checking that its pieces add up to it."""
        turn, skips = self.turns.of(self.prompt, self.sampling), self.sampling.skip_special_tokens
        text = Detokenizer(self.vocabulary, self.prompt, skip_special_tokens=skips, stop=self.sampling.stop)
        pieces, sent = [], 0
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            last = text.add(tokens[start:end], last=end is None) or end is None
            new = text.between(sent, None if last else text.settled)
            sent += len(new)
            whole = Completion(text.text, tokens[:end], [], [], None, self.prompt, 0, "stop", None)
            pieces.append(turn.piece(Piece(new, tokens[start:end], [], None, 0, whole if last else None)))
            if last:
                break
        out = pieces[-1].completion
        assert out.text == text.text and out.message == turn.completion(whole, 0).message
        assert "".join(piece.content for piece in pieces) == out.content
        assert "".join(piece.reasoning for piece in pieces) == (out.reasoning or "")
        assert [call for piece in pieces for call in piece.tool_calls] == out.tool_calls
        return out

    def said(self, reply):
        tokens = ids_of(self.tokenizer, reply)
        return summary(self.read(tokens, range(1, len(tokens))))


def summary(out):
    return out.content, out.reasoning or "", tuple(call["function"] for call in out.tool_calls)


@each_family
@pytest.mark.parametrize("options", [{}, {"skip_special_tokens": False}, {"stop": "never"}], ids=str)
def test_a_reply_cut_at_every_byte(name, options):
    family, chat = FAMILIES[name], Chat(tokenizer_of(name), **options)
    expected, tokens = (family.content, family.reasoning, family.calls), ids_of(chat.tokenizer, family.reply)
    assert chat.said(family.reply) == expected
    for cut in range(len(tokens)):
        assert summary(out := chat.read(tokens, [cut])) == expected
    assert len({call["id"] for call in out.tool_calls}) == len(family.calls)


@each_family
def test_a_reply_that_ends_at_any_byte_has_only_whole_calls(name):
    family, chat = FAMILIES[name], Chat(tokenizer_of(name))
    tokens = ids_of(chat.tokenizer, family.reply)
    for end in range(1, len(tokens)):
        content, _, calls = summary(out := chat.read(tokens[:end], [end // 2]))
        assert calls == family.calls[: len(calls)]
        assert calls or ("Zü" in content) == ("Zü" in out.text)


@pytest.mark.parametrize(
    "inside",
    [
        "",
        "{",
        "[]",
        "7",
        '{"name": "other", "arguments": {}}',
        '{"name": ["now"], "arguments": {}}',
        '{"name": "now", "arguments": [1]}',
        '{"name": "now", "args": {"a": 1}}',
        '{"name": "now", "arguments": {"a": NaN}}',
        '{"name": "now", "arguments": {"a": "\\ud800"}}',
        "<function=weather><parameter=city>Bern<parameter=days>3</parameter></function>",
        "[" * 2000,
    ],
    ids=lambda inside: inside[:50],
)
def test_a_malformed_call_is_text_and_the_next_is_read(inside):
    text = f"A <tool_call>{inside}</tool_call> b"
    assert Chat(tokenizer_of("qwen3")).said(f"{text}<tool_call>{NOW}</tool_call>") == (text, "", (SECOND,))


def test_markup_spelled_in_ordinary_tokens_is_text():
    chat, quoted = Chat(tokenizer_of("qwen3")), f"<tool_call>{NOW}</tool_call>"
    assert chat.said(f"«{quoted}»") == (quoted, "", ())
    call = '<tool_call>{"name": "weather", "arguments": {"city": "«</tool_call>»"}}</tool_call>'
    assert chat.said(call)[2] == ({"name": "weather", "arguments": {"city": "</tool_call>"}},)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "qwen3.5"])
@pytest.mark.parametrize("text", [" Plain <b> [x]\n", '{"name": "Ann"} '])
def test_a_plain_answer_is_kept_to_the_character(name, text):
    assert Chat(tokenizer_of(name)).said(text) == (text, "", ())


def test_without_tools_only_reasoning_is_read():
    rest = f"So <think>x</think> <tool_call>{NOW}</tool_call>\n"
    assert Chat(tokenizer_of("qwen3"), None).said(f"<think>a</think>\n{rest}") == (rest, "a", ())
    reply = "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b"
    assert Chat(tokenizer_of("gpt-oss"), None).said(reply) == ("b", "a", ())


def test_a_reply_that_can_only_be_an_answer_is_not_read():
    closed = {"chat_template": "{{ messages[0].content }}<|im_start|>assistant\n<think>\n\n</think>\n\n"}
    for chat in (Chat(tokenizer_of("granite"), None), Chat(tokenizer_of("qwen3"), None, options=closed)):
        assert chat.turns.of(chat.prompt, chat.sampling) is None


def test_thinking_that_the_prompt_opens():
    unknown = {"chat_template": "{{ messages[0].content }} Bot: <think>\n"}
    assert Chat(tokenizer_of("qwen3"), None, options=unknown).said("a</think>b") == ("b", "a", ())
    template = "{{ messages[0].content }}<|im_start|>assistant\n{{ messages[1].content }}{# <think> #}"
    messages = [*HELLO, {"role": "assistant", "content": "<think>" + "long " * 30 + "and"}]
    options = {"chat_template": template, "continue_final_message": True}
    assert Chat(tokenizer_of("qwen3"), None, messages, options).said(" so</think>b") == ("b", " so", ())


def test_a_long_turn_to_continue_is_read_quickly_and_once_for_all_samples():
    template = "{{ tools }}<tool_call>{{ messages[0].content }}[/INST]{{ messages[1].content }}"
    messages = [*HELLO, {"role": "assistant", "content": "<tool_call>{}</tool_call>" * 8000}]
    options = {"chat_template": template, "continue_final_message": True}
    chat = Chat(tokenizer_of("qwen3"), TOOLS, messages, options)
    tokens, began = ids_of(chat.tokenizer, text := f"<tool_call>{NOW}</tool_call>"), time.process_time()
    turn, whole = (
        chat.turns.of(chat.prompt, chat.sampling),
        Completion(text, tokens, [], [], None, [], 0, "stop", None),
    )
    assert all(summary(turn.completion(whole, sample)) == ("", "", (SECOND,)) for sample in range(200))
    assert time.process_time() - began < 10


def test_granites_response_tags_are_markup_only_if_it_is_told_to_think():
    template = "{# <think></think> <response></response> #}{{ messages[0].content }}<|end_of_role|>"
    tokenizer, options, answer = (
        tokenizer_of("granite"),
        {"chat_template": template},
        "<response>b</response>",
    )
    assert Chat(tokenizer, None, options=options).said(answer) == (answer, "", ())
    thinker = Chat(tokenizer, None, options=options | {"thinking": True})
    assert thinker.said(f"<think>a</think>{answer}") == ("b", "a", ())


def test_a_stop_string_cuts_the_reply():
    chat = Chat(tokenizer_of("mistral"), stop="STOP")
    assert chat.said("[THINK]a[/THINK]b STOP[TOOL_CALLS]now[ARGS]{}") == ("b ", "a", ())


def test_a_tokenizers_own_template_prevails():
    tokenizer = copy.deepcopy(tokenizer_of("qwen3"))
    call = {"open": "CALL", "close": "END", "content": "json", "repeats": True}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {}}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    assert Chat(tokenizer).said(f"((a))b CALL{{END CALL{NOW}END") == ("b CALL{END", "a", (SECOND,))


def test_reasoning_goes_back_under_the_name_that_the_template_reads():
    messages = [*HELLO, {"role": "assistant", "content": "b", "reasoning_content": "a"}]
    for name in ("thinking", "reasoning", "reasoning_content"):
        template = "{% for message in messages %}{{ message.content }}={{ message.X }}{% endfor %}"
        chat = Chat(tokenizer_of("qwen3"), None, messages, {"chat_template": template.replace("X", name)})
        assert chat.tokenizer.decode(chat.prompt).endswith("b=a")


@pytest.mark.hub
def test_a_round_trip_with_granites_own_tokenizer():
    chat = Chat(tokenizer := load_tokenizer("ibm-granite/granite-3.1-1b-a400m-instruct"))
    reply = FAMILIES["granite"].reply
    tokens = [*ids_of(tokenizer, reply), tokenizer.eos_token_id]
    out = chat.read(tokens, range(1, len(tokens)))
    assert summary(out) == ("", "", (FIRST, SECOND))
    result = {"role": "tool", "tool_call_id": out.tool_calls[0]["id"], "content": "Rain"}
    again = Chat(tokenizer, messages=[*HELLO, out.message, result]).prompt
    assert again[: len(chat.prompt) + len(tokens)] == chat.prompt + tokens
