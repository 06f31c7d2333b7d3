"""Records what other tools compute, for the tests in tests/checkpoint.

Needs torch, transformers, tiktoken and AutoAWQ (`pip install --no-deps autoawq`), and the hub.
Writes references.json, qwen-tokenizer/qwen.tiktoken and checkpoints/awq-gemv-g64.
"""

import base64
import json
import shutil
import sys
import tempfile
import this as zen_of_python  # By Tim Peters; public domain.
from pathlib import Path

import safetensors.torch
import tiktoken
import torch
import transformers
from tiktoken._educational import bpe_train

DATA = Path(__file__).parent
sys.path[:0] = [str(DATA.parent), str(DATA.parent.parent)]

from checkpoints import CHECKPOINTS, LONG_TOKENS, import_autoawq, write_variant  # noqa: E402


def scaled(**rope_scaling):
    return {"base": "llama3-rope", "settings": {"rope_scaling": rope_scaling}}


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
VARIANTS = {
    "linear": scaled(type="linear", factor=4.0),
    "yarn": scaled(**YARN),
    "yarn-options": scaled(**YARN, beta_fast=8, beta_slow=2, truncate=False, mscale=2.0, mscale_all_dim=0.5),
    "dynamic": {
        "base": "llama3-rope",
        "settings": {"max_position_embeddings": 40, "rope_scaling": {"type": "dynamic", "factor": 3.0}},
    },
    "longrope": {"base": "phi3-longrope", "settings": {}},
    "qwen3-window": {
        "base": "qwen3",
        "settings": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
        "drop_settings": ["layer_types"],
    },
    "gemma2": {
        "base": "gemma3",
        "settings": {"model_type": "gemma2", "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        "drop_settings": ["layer_types", "rope_parameters", "architectures"],
        "drop_tensors": "[qk]_norm",
    },
    "neox-sequential": {"base": "gpt-neox", "settings": {"use_parallel_residual": False}},
    "olmo3-as-published": {
        "base": "olmo3",
        "settings": {"rope_theta": 5e5, "rope_scaling": YARN | {"attention_factor": 1.2}},
        "drop_settings": ["rope_parameters"],
    },
    "gpt2-layer-scaling": {"base": "gpt2", "settings": {"scale_attn_by_inverse_layer_idx": True}},
}
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEXTS = [
    "Beautiful isn't BETTER than ugly.\n\n  In 1991,\tthe idea's",
    "九格 🙂 naïve<|im_end|>\n<|extra_7|>",
]


def record_variant(recipe):
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            write_variant(Path(folder), **recipe), dtype=torch.float32, attn_implementation="eager"
        )
        tokens = torch.tensor(LONG_TOKENS)
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    return {"recipe": recipe, "logprobs": [round(value, 5) for value in logprobs[:, 0].tolist()]}


def record_greedy(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The lighthouse keeper opened the")["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    out = model.generate(
        torch.tensor([prompt]),
        max_new_tokens=32,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs = [round(logits[0].log_softmax(-1).max().item(), 5) for logits in out.logits]
    return {"prompt": prompt, "tokens": out.sequences[0, len(prompt) :].tolist(), "logprobs": logprobs}


def record_tiktoken():
    text = "".join(zen_of_python.d.get(letter, letter) for letter in zen_of_python.s)
    ranks = bpe_train(text + " 九格" * 9, 400, QWEN_PATTERN, visualise=None)
    (DATA / "qwen-tokenizer").mkdir(exist_ok=True)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (DATA / "qwen-tokenizer/qwen.tiktoken").write_text("".join(lines))
    names = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{i}|>" for i in range(205))]
    special = {name: len(ranks) + index for index, name in enumerate(names)}
    encoding = tiktoken.Encoding("qwen", pat_str=QWEN_PATTERN, mergeable_ranks=ranks, special_tokens=special)
    return {text: encoding.encode(text, allowed_special="all") for text in TEXTS}


def write_gemv():
    packing, gemv = import_autoawq("utils.packing_utils"), import_autoawq("modules.linear.gemv")
    source, target = CHECKPOINTS / "awq-gemm-g64", CHECKPOINTS / "awq-gemv-g64"
    shutil.copytree(source, target, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        words, zero_words, scales = (tensors[f"{module}.{name}"] for name in ("qweight", "qzeros", "scales"))
        zeros = packing.reverse_awq_order(*packing.unpack_awq(words, zero_words, 4), 4)[1] & 15
        linear = torch.nn.Linear(len(words), scales.shape[1], bias=False)
        linear.weight.data = packing.dequantize_gemm(words, zero_words, scales.float(), 4, 64).T
        packed = gemv.WQLinear_GEMV.from_linear(linear, 4, 64, scales=scales.T, zeros=zeros.T)
        tensors |= {f"{module}.{name}": tensor for name, tensor in packed.state_dict().items()}
    safetensors.torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    settings = json.loads((source / "config.json").read_text())
    settings["quantization_config"]["version"] = "gemv"
    (target / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    write_gemv()
    references = {
        "versions": {"transformers": transformers.__version__, "tiktoken": tiktoken.__version__},
        "variants": {name: record_variant(recipe) for name, recipe in VARIANTS.items()},
        "gpt2": record_greedy("openai-community/gpt2"),
        "pythia": record_greedy("EleutherAI/pythia-70m"),
        "tiktoken": record_tiktoken(),
    }
    (DATA / "references.json").write_text(json.dumps(references) + "\n")
