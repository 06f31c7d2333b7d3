"""Calls that only read their prompts: top logprobs, and embeddings."""

import jax
import numpy as np
import pytest
from checkpoints import on_mesh
from scipy import special

import jaxllm
from engine import tiny
from engine.tiny import PAGE
from jaxllm.errors import field_of
from jaxllm.model import Classifier, NoHead

RECORDED = np.load(tiny.DATA / "embeddings.npz")
PROMPTS = [RECORDED["tokens"][:length].tolist() for length in RECORDED["lengths"]]


def assert_close(actual, desired):
    np.testing.assert_allclose(actual, desired, atol=1e-4, rtol=0)


def finish(llm, *jobs):
    while llm.step():
        pass
    return [job.take() for job in jobs]


@pytest.mark.parametrize(("top", "sizes"), [(0, (1, 1)), (5, (1, 1)), (5, (2, 2)), (tiny.VOCAB, (1, 1))])
def test_top_logprobs_are_those_of_the_whole_distribution(top, sizes):
    llm, prompts = tiny.engine(on_mesh("llama3-rope", sizes)), tiny.prompts(70, 1, 2, 33, 9)
    for prompt, scores in zip(prompts, llm.score(prompts, top_logprobs=top), strict=True):
        expected = special.log_softmax(tiny.logits(prompt), -1)[:-1]
        assert scores.top_tokens.shape == scores.top_logprobs.shape == (len(prompt) - 1, top)
        assert (scores.top_tokens.dtype, scores.top_logprobs.dtype) == (np.int32, np.float32)
        assert_close(scores.logprobs, expected[np.arange(len(expected)), prompt[1:]])
        assert_close(scores.top_logprobs, -np.sort(-expected)[:, :top])
        assert_close(scores.top_logprobs, np.take_along_axis(expected, scores.top_tokens, 1))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("llama3-rope", (2, 2)), ("gemma3", (1, 1)), ("gpt2", (1, 1)), ("granite-moe", (1, 1))],
)
def test_embeddings_are_those_of_transformers(name, sizes):
    llm = tiny.engine(on_mesh(name, sizes), max_len=64)
    for pooling in ("mean", "last"):
        embeddings = llm.embed(PROMPTS, pooling=pooling)
        assert embeddings.dtype == np.float32
        assert_close(embeddings, RECORDED[f"{name} {pooling}"])


@pytest.mark.parametrize("name", ["qwen3-moe", "phi3-longrope"])
def test_embeddings_are_those_of_the_pure_function(name):
    model, prompts = on_mesh(name), tiny.prompts(120, 3, 40)
    llm, tokens = tiny.engine(model), [prompt + [0] * (120 - len(prompt)) for prompt in prompts]
    padded = np.asarray(jaxllm.hidden(model, tokens, list(map(len, prompts))))
    states = [own[: len(prompt)] for own, prompt in zip(padded, prompts, strict=True)]
    assert_close(llm.embed(prompts, pooling="mean"), [own.mean(0) for own in states])
    assert_close(llm.embed(prompts), [own[-1] for own in states])


@pytest.mark.parametrize("has_classifier", [False, True])
def test_a_model_that_predicts_no_tokens_embeds_and_refuses_the_rest(has_classifier):
    head = (
        Classifier(np.ones((1, tiny.model().config.hidden_size), np.float32)) if has_classifier else NoHead()
    )
    llm = tiny.engine(headless := tiny.model().replace(head=head), max_batch=1)
    llm.warmup()
    with tiny.no_compilation():
        job = llm.submit_embed(PROMPTS)
        for call in (llm.generate, llm.submit, llm.score, llm.beam_search):
            with pytest.raises(ValueError, match="predicts no tokens"):
                call([[5, 6]])
        with pytest.raises(ValueError, match="predicts no tokens"):
            next(llm.score_continuations([([5], [6])]))
        (found,) = finish(llm, job)
    assert_close([each.embedding for each in found], RECORDED["llama3-rope last"])
    for model, speculate in [(headless, "ngram"), (tiny.model(), headless)]:
        with pytest.raises(ValueError, match="predicts no tokens") as refusal:
            tiny.engine(model, speculate=speculate)
        assert field_of(refusal.value) == "speculate"


def test_only_the_last_token_can_be_pooled_from_a_cached_prefix():
    llm = tiny.engine()
    for pooling, reused in [("mean", 0), ("mean", 0), ("last", 3 * PAGE)]:
        assert_close(llm.embed(PROMPTS[:1], pooling=pooling), RECORDED[f"llama3-rope {pooling}"][:1])
        assert llm.stats.tokens_reused == reused


def test_every_kind_of_request_shares_steps_through_a_preemption():
    llm, (prompt,) = tiny.engine(cache_tokens=6 * PAGE, max_batch_tokens=4), tiny.prompts(PAGE - 1)
    drawing = llm.submit([prompt], max_tokens=60, temperature=0, ignore_eos=True)
    mean = llm.submit_embed(PROMPTS, pooling="mean")
    scoring = [llm.submit_score([prompt[:3]], top_logprobs=top) for top in (2, 40)]
    (piece,), embeddings, *scores = finish(llm, drawing, mean, *scoring)
    assert llm.stats.preemptions and llm.stats.pages_in_use == 0
    tiny.assert_right([piece.completion])
    for each in embeddings:
        assert_close(each.embedding, RECORDED["llama3-rope mean"][each.index])
    assert len(embeddings) == len(PROMPTS)
    ranked = np.argsort(-tiny.logits(prompt[:2]))
    for top, (own,) in zip((2, 40), scores, strict=True):
        assert [list(each) for each in own.top_logprobs] == ranked[:, :top].tolist()


def test_states_that_are_not_finite_fail_only_their_own_call():
    model = tiny.model()
    llm = tiny.engine(model.replace(embedding=model.embedding.at[0].set(np.nan)))
    good, bad = llm.submit_embed(PROMPTS[3:], pooling="mean"), llm.submit_embed([[5, 0]])
    ((found,),) = finish(llm, good)
    assert llm.stats.steps == 1
    assert_close(found.embedding, RECORDED["llama3-rope mean"][3])
    with pytest.raises(FloatingPointError, match="hidden states are not finite"):
        bad.take()


def test_an_adapter_changes_the_embeddings_as_it_does_merged():
    trainable, frozen = jaxllm.split(jaxllm.add_lora(tiny.model(), jax.random.key(0), 2))
    adapted = jaxllm.combine(jax.tree.map(lambda array: array + 0.02, trainable), frozen)
    embeddings = tiny.engine(adapters={"own": adapted}).embed(PROMPTS, adapter="own")
    assert_close(embeddings, tiny.engine(jaxllm.merge_lora(adapted)).embed(PROMPTS))
    assert np.abs(embeddings - RECORDED["llama3-rope last"]).max() > 0.01


def test_refusals_and_an_empty_call():
    llm = tiny.engine()
    assert llm.embed([]).shape == (0, llm.model.config.hidden_size)
    with pytest.raises(ValueError, match="pooling must be one of last, mean, not 'max'"):
        llm.embed([[5]], pooling="max")
    with pytest.raises(ValueError, match="prompt 1 has 129 tokens, but max_len is 128"):
        llm.embed([[5], [5] * 129])
    for top in (-1, tiny.VOCAB + 1, 1.0, True):
        with pytest.raises(ValueError, match="top_logprobs must be"):
            llm.score([[5, 6]], top_logprobs=top)
    llm.release()
    with pytest.raises(RuntimeError, match="released"):
        llm.submit_embed([[5]])
