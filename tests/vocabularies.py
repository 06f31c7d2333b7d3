"""Tiny trained tokenizers with the pipelines of real ones, and random texts to try them on."""

import functools
import json

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

# Llama 3 and Qwen; Llama 2, with a space before each stretch between special tokens; Mistral, with a space
# before the first only; Gemma, with none.
KINDS = ("byte-level", "sentencepiece", "sentencepiece-first", "sentencepiece-bare")
SPECIAL = ("<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|a|>")  # Their ids count from 0.
CORPUS = (
    "Why is the sky blue? The sky is blue because the air scatters blue light.",
    "Hello world, hello there. A user asks, the system tells, and the assistant answers with a tool.",
    "<b> </b> <|x|> a_b start end im 12 123\n\n    très bien, 谢谢 é",
)
PIECES = (*" ".join(CORPUS).split(), " ", " ", " ", "  ", "\n", "\t", "A", "鳥", "😀", "ñ", "Ж", '"', "\\")
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def backend(kind):
    """A new `tokenizers.Tokenizer`, which adds a BOS and can spell any text."""
    return Tokenizer.from_str(_trained(kind))


def tokenizer(kind, chat_template=CHATML):
    """A new transformers tokenizer."""
    from transformers import PreTrainedTokenizerFast

    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend(kind), chat_template=chat_template, **names)


def random_text(rng, more=(), longest=12):
    """Up to `longest` pieces, of which about a third are from `more`. `rng` is a `random.Random`."""
    sources = (more if more and rng.random() < 1 / 3 else PIECES for _ in range(rng.randint(0, longest)))
    return "".join(rng.choice(source) for source in sources)


@functools.cache
def _trained(kind):
    made = _byte_level() if kind == "byte-level" else _sentencepiece(kind)
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return made.to_str()


def _train(pre_tokenizer, size, **options):
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizer
    made.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    return made


def _byte_level():
    split = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made = _train(split, 350, special_tokens=list(SPECIAL), initial_alphabet=split.alphabet())
    made.decoder = decoders.ByteLevel()
    return made


def _sentencepiece(kind):
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    trained = _train(pre_tokenizers.Metaspace(), 400, special_tokens=[*SPECIAL, *byte_tokens])
    learnt = json.loads(trained.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    made = Tokenizer(models.BPE(learnt["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    made.add_special_tokens(list(SPECIAL))
    spaces = normalizers.Replace(" ", "▁")
    if kind == "sentencepiece-first":
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "sentencepiece":
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces])
    else:
        made.normalizer = spaces
    strip = [] if kind == "sentencepiece-bare" else [decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    return made
