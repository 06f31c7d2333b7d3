"""Writes recipes/: the small checkpoints, as the formats' own tools quantise and save them.

Needs llmcompressor, nvidia-modelopt and auto-round. Logprobs are transformers', with activations left alone.
"""

import multiprocessing
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from record_hybrids import auto_class, pretrained  # It also puts the tests on the path.

# isort: split
from checkpoints import RECIPES, expected, of_next_tokens

SAMPLE = torch.arange(1, 256)[None]
E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
# ModelOpt's settings.
TENSOR, CHANNEL = {"num_bits": (4, 3), "axis": None}, {"num_bits": (4, 3), "axis": 0}
BLOCKS = {"num_bits": (4, 3), "block_sizes": {-1: 32, -2: 32}}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
TOKEN = {"num_bits": (4, 3), "type": "dynamic", "block_sizes": {-1: None}}


def compressed(base, folder, groups, **options):
    import llmcompressor.utils
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from llmcompressor.modifiers.quantization import QuantizationModifier

    with llmcompressor.utils.load_context(auto_class(base)):
        model = pretrained(base)
    schemes = {
        f"group_{number}": preset_name_to_scheme(scheme, [target])
        if isinstance(scheme, str)
        else {"targets": [target], "weights": scheme}
        for number, (target, scheme) in enumerate(groups.items())
    }
    recipe = QuantizationModifier(config_groups=schemes, ignore=["lm_head"], **options)
    rows = torch.utils.data.DataLoader([{"input_ids": SAMPLE[0]}])
    llmcompressor.oneshot(model=model, recipe=recipe, dataset=rows, processor=object(), pipeline="basic")
    model.save_pretrained(folder, save_compressed=True)
    exact = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_global_scale"):  # Decompressing would round NVFP4 to bfloat16.
            rows, half = module.weight_packed.shape
            values = unpack_fp4_from_uint8(module.weight_packed, rows, 2 * half, torch.float32)
            scales = {"scale": module.weight_scale.float(), "global_scale": module.weight_global_scale}
            exact[f"{name}.weight"] = dequantize(values, **scales, args=module.quantization_scheme.weights)
        elif hasattr(module, "weight_scale"):
            decompress_module(module)
    return {name: tensor for name, tensor in model.state_dict().items() if ".weight_" not in name} | exact


def modelopt(base, folder, quantizers):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    rules = [{"quantizer_name": "*", "enable": False}]
    rules += [{"quantizer_name": name, "cfg": settings} for name, settings in quantizers.items()]
    rules += [{"quantizer_name": name, "enable": False} for name in ("*visual*", "*_expert_gate*", "*embed*")]
    model = mtq.quantize(pretrained(base), {"quant_cfg": rules, "algorithm": "max"}, lambda m: m(SAMPLE))
    export_hf_checkpoint(model, export_dir=folder)
    stored = safetensors.torch.load_file(folder / "model.safetensors")
    floats = {name: tensor for name, tensor in stored.items() if "_scale" not in name}
    for name in [name for name in floats if f"{name}_scale" in stored]:
        values, scale = stored[name], stored[f"{name}_scale"]
        if values.dtype == torch.uint8:
            packed = NVFP4QTensor((len(values), 2 * values.shape[1]), torch.float32, values)
            scales = {"scale": scale, "double_scale": stored[f"{name}_scale_2"], "block_sizes": {-1: 16}}
        else:
            packed = FP8QTensor(values.shape, torch.float32, values)
            blocks = (
                {"scale": scale[:, 0, :, 0], "block_sizes": BLOCKS["block_sizes"]} if scale.ndim > 1 else {}
            )
            scales = blocks or {"scale": scale.reshape(-1, 1)}
        floats[name] = packed.dequantize(**scales)
    return floats


def auto_round(base, folder, format, **options):
    from auto_round import AutoRound
    from auto_round.export.formats.awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch import QuantLinear

    unused = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=unused)
    tool = AutoRound(
        pretrained(base), tokenizer, iters=0, group_size=32, sym=False, device_map="cpu", **options
    )
    _, written = tool.quantize_and_save(str(folder), format=format)
    shutil.copytree(written, folder, dirs_exist_ok=True)
    floats = safetensors.torch.load_file(folder / "model.safetensors")
    for module in [name.removesuffix(".qweight") for name in floats if name.endswith(".qweight")]:
        words, zeros, scales = (floats[f"{module}.{name}"] for name in ("qweight", "qzeros", "scales"))
        own = {"bits": 4, "group_size": 32} | options.get("layer_config", {}).get(module, {})
        if "awq" in format:
            weight = dequantize_gemm(words, zeros, scales.float(), **own)
        else:
            inputs = len(scales) * own["group_size"]
            linear = QuantLinear(own["bits"], own["group_size"], inputs, scales.shape[1], bias=False)
            linear.qweight, linear.qzeros, linear.scales = words, zeros, scales.float()
            linear.post_init()
            weight = linear(torch.eye(inputs))
        floats[f"{module}.weight"] = weight.T.contiguous()
    return floats


def write(name, base, tool, *arguments, **options):
    """A tool saves to a folder, and returns the float weights that it unpacks."""
    tokens = expected(base)[0]
    (RECIPES / name).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn")
        ) as apart:  # Tools patch transformers.
            floats = apart.submit(tool, base, Path(folder), *arguments, **options).result()
        plain = pretrained(base)
        model = type(plain).from_pretrained(None, config=plain.config, state_dict=floats, dtype=torch.float32)
        with torch.no_grad():
            logprobs = model(input_ids=torch.tensor(tokens[None]).long()).logits[0].log_softmax(-1).numpy()
        np.savez(RECIPES / name / "expected.npz", tokens=tokens, logprobs=of_next_tokens(logprobs, tokens))
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(Path(folder) / file, RECIPES / name / file)


if __name__ == "__main__":
    cache = E4M3 | {"strategy": "tensor"}
    write("ct-fp8-static", "phi3-longrope", compressed, {"Linear": "FP8"}, kv_cache_scheme=cache)
    ragged = E4M3 | {"strategy": "block", "block_structure": [48, 48]}
    write("ct-fp8-block", "qwen3", compressed, {"Linear": ragged})
    write("ct-mx", "qwen3", compressed, {"re:.*mlp.*proj": "MXFP4", "re:.*attn.*proj": "MXFP8"})
    int4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    mixed = {"re:.*(gate|up)_proj": "NVFP4A16", "re:.*down_proj": "FP8_DYNAMIC", "re:.*attn.*proj": int4}
    write("ct-mixed-moe", "qwen2-moe", compressed, mixed)
    as_nvidia = {name: TENSOR for name in ("*self_attn*weight_quantizer", "*self_attn*input_quantizer")}
    as_nvidia |= {"*in_proj_[qz]*weight_quantizer": TENSOR, "*[kv]_bmm_quantizer": TENSOR}
    as_nvidia |= {"*mlp*weight_quantizer*": NVFP4, "*lm_head*weight_quantizer": NVFP4}
    write("modelopt-mixed-moe", "qwen3_5-moe", modelopt, as_nvidia)
    fine = {
        "*self_attn*weight_quantizer": BLOCKS,
        "*mlp*weight_quantizer": CHANNEL,
        "*mlp*input_quantizer": TOKEN,
    }
    write("modelopt-fp8", "qwen3", modelopt, fine)
    others = {
        "model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64},
        "model.layers.1.mlp.up_proj": {"bits": 16},
    }
    write("autoround-mixed", "qwen3", auto_round, "auto_round:gptqmodel", layer_config=others)
    write("autoround-awq", "qwen3", auto_round, "auto_round:auto_awq")
