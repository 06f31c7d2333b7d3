import numpy as np
import pytest
from scipy import special

import jaxllm
from engine import tiny
from jaxllm.tokenizer import load_tokenizer
from jaxllm.tokenizer.prompts import encode_pairs

pytestmark = pytest.mark.slow

MAX_LEN = tiny.SIZES["max_len"]


def assert_scores(llm, pairs):
    results = dict(llm.score_continuations(pairs))
    assert sorted(results) == list(range(len(pairs)))
    for index, (context, continuation) in enumerate(pairs):
        logits = np.asarray(jaxllm.forward(llm.model, [context + continuation[:-1]]))[0, len(context) - 1 :]
        logprobs = special.log_softmax(logits, -1)[np.arange(len(continuation)), continuation]
        np.testing.assert_allclose(results[index].logprob, logprobs.sum(), atol=1e-4 * len(continuation))
        assert results[index].is_greedy == (logits.argmax(-1).tolist() == continuation)
    assert llm.stats.pages_in_use == 0
    return results


def questions(context_lengths, choice_lengths):
    choices = tiny.prompts(*choice_lengths, seed=1)
    return [(context, choice) for choice in choices for context in tiny.prompts(*context_lengths)]


@pytest.mark.parametrize("options", [{}, {"cache_tokens": 64}, {"max_batch": 1}, {"speculate": "ngram"}])
def test_choices_are_scored_as_if_alone(options):
    pairs = questions([1, 2, tiny.PAGE, tiny.PAGE + 1, 40], [1, 1, 1, 20, 20])
    assert_scores(tiny.engine(**options), pairs)


def test_replicas_score_their_own_questions():
    model = jaxllm.load(tiny.CHECKPOINT, dtype="float32", mesh=jaxllm.make_mesh(data=2, model=2))
    assert_scores(tiny.engine(model), questions([2, 17, 40], [1, 20]))


def test_a_context_is_computed_once_and_a_common_start_once_for_all():
    llm, (start,) = tiny.engine(), tiny.prompts(2 * tiny.PAGE, seed=2)
    assert_scores(llm, [(start + context, choice) for context, choice in questions([8, 8], [1, 1, 20])])
    assert llm.stats.tokens_prefilled == len(start) + 2 * (7 + 1 + 1 + 20)


def test_only_the_greedy_continuation_is_greedy():
    llm, (context,) = tiny.engine(), tiny.prompts(40)
    greedy = llm.generate([context], temperature=0, max_tokens=20, ignore_eos=True)[0].tokens
    choices = [greedy, greedy[:1], [*greedy[:-1], greedy[-1] ^ 1]]
    results = assert_scores(llm, [(context, choice) for choice in choices])
    assert [results[index].is_greedy for index in range(3)] == [True, True, False]


def test_choices_on_either_side_of_a_change_of_rope_frequencies_share_nothing():
    model = jaxllm.load(tiny.DATA / "checkpoints" / "phi3-longrope", dtype="float32")
    assert_scores(tiny.engine(model), questions([model.stretch.trained_len - 1], [1, 3]))


def test_the_last_token_may_lie_past_max_len_and_no_other():
    llm = tiny.engine()
    assert_scores(llm, questions([MAX_LEN - 1], [2, 2]))
    with pytest.raises(ValueError, match=f"prompt 1 has {MAX_LEN + 1} tokens"):
        list(llm.score_continuations(questions([MAX_LEN - 1], [2, 3])))


@pytest.mark.parametrize(
    ("continuation", "cause"),
    [("yes", "pair 1 must be two texts or two"), ([], "1 is empty"), ([tiny.VOCAB], "1 has the token id")],
)
def test_a_bad_continuation_is_refused_at_the_call(continuation, cause):
    with pytest.raises(ValueError, match=cause):
        tiny.engine().score_continuations([([5], [6]), ([5], continuation)])


def test_texts_are_scored_as_their_ids():
    llm = tiny.engine(tokenizer=tiny.tokenizer())
    as_ids = assert_scores(llm, [([tiny.BOS, *b"Sky:"], list(b" blue"))])
    assert dict(llm.score_continuations([("Sky:", " blue")])) == as_ids
    with pytest.raises(ValueError, match="pair 0 has an empty continuation"):
        llm.score_continuations([("Sky:", "")])


@pytest.mark.hub
def test_a_token_that_spans_two_texts_is_the_continuations():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    pairs = [("It is", " blue"), ("It is ", "blue"), ("It is bl", "ue")]
    expected = tokenizer.encode("It is"), tokenizer.encode(" blue")
    assert encode_pairs(tokenizer, pairs, len(tokenizer), 64) == [expected] * 3
    with pytest.raises(ValueError, match="only part of the first token"):
        encode_pairs(tokenizer, [("I", "t")], len(tokenizer), 64)
