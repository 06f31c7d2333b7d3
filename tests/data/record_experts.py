"""Writes experts.npz: transformers' results for mixtures of experts, in float32. Needs PyTorch.

Quantised weights are unpacked here, which is first shown to reproduce each dense checkpoint's own logprobs.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from record_generations import CONVERSATION, PROMPTS, greedy
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent), str(HERE.parent.parent)]

from checkpoints import GIVEN_EXPERTS, assert_close, expected, settings_of, tensors_of, with_experts  # noqa: E402

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def nibbles(words, lanes=range(8)):
    return np.stack([words.view(np.uint32) >> 4 * lane & 15 for lane in lanes], -1).astype(np.float32)


def dequantized(tensors, module):
    words, zeros, scales = (tensors[f"{module}.{name}"] for name in ("qweight", "qzeros", "scales"))
    if f"{module}.g_idx" in tensors:  # GPTQ v1.
        groups = tensors[f"{module}.g_idx"]
        values = nibbles(words).transpose(0, 2, 1).reshape(len(groups), -1)
        zeros = nibbles(zeros.view(np.uint32) + np.uint32(0x11111111)).reshape(scales.shape)
    else:
        groups = np.arange(len(words)) // (len(words) // len(scales))
        values, zeros = (
            nibbles(each, (0, 4, 1, 5, 2, 6, 3, 7)).reshape(len(each), -1) for each in (words, zeros)
        )
    return np.ascontiguousarray(((values - zeros[groups]) * scales[groups]).T)


def logprobs(settings, tensors, tokens):
    modules = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
    floats = {name: tensor for name, tensor in tensors.items() if name.endswith((".weight", ".bias"))}
    floats |= {f"{module}.weight": dequantized(tensors, module) for module in modules}
    with tempfile.TemporaryDirectory() as folder:
        kept = {key: value for key, value in settings.items() if key != "quantization_config"}
        Path(folder, "config.json").write_text(json.dumps(kept))
        safetensors.numpy.save_file(floats, Path(folder, "model.safetensors"), {"format": "pt"})
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        return model(torch.tensor(tokens)[None]).logits[0].log_softmax(-1).numpy()


def main():
    record = {}
    for base, model_type in GIVEN_EXPERTS.items():
        tokens, dense = expected(base)
        assert_close(logprobs(settings_of(base), tensors_of(base), tokens), dense)
        record[base] = logprobs(*with_experts(base, model_type), tokens)
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    chat = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
    for number, ids in enumerate([*(tokenizer(text)["input_ids"] for text in PROMPTS), chat]):
        record |= {f"granite.{number}.{key}": value for key, value in greedy(model, ids, 24).items()}
    np.savez_compressed(HERE / "experts.npz", **record)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    main()
