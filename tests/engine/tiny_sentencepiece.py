"""A vocabulary like Llama 2's for the small checkpoint. Where a token is one byte, that is its id."""

import itertools
import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from engine.tiny import BOS, VOCAB

SPECIAL, THE, FALLBACK_A = 3, 4, 5
NAMED = ("<unk>", "<s>", "</s>", "<|a|>", "▁the", "<0x41>")


def tokenizer():
    from transformers import PreTrainedTokenizerFast

    names = dict(enumerate(NAMED)) | {byte: chr(byte).replace(" ", "▁") for byte in range(32, 127)}
    names |= {byte: f"<0x{byte:02X}>" for byte in "\n鳥😀".encode()}
    words = ("▁" + "".join(pair) for pair in itertools.product(string.ascii_lowercase, repeat=2))
    vocabulary = {names.get(token) or next(words): token for token in range(VOCAB)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens(list(NAMED[: SPECIAL + 1]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
