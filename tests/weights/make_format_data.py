"""Writes tests/data/formats: one small matrix as each format's own package saves it, and as that package reads it back.

It needs compressed-tensors, auto-round and nvidia-modelopt, which the tests do not. Only the product of what was read
back with `PROBE` is kept.
"""

import json

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export.quant_utils import from_quantized_weight, to_quantized_weight
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from format_support import FORMATS, INPUTS, OUTPUTS, PROBE

torch.manual_seed(0)
WEIGHT = torch.randn(OUTPUTS, INPUTS) * torch.rand(OUTPUTS, 1).add(0.2) / 10


def compressed(layout, preset=None, **arguments):
    weights = preset_name_to_scheme(preset, ["Linear"]).weights if preset else QuantizationArgs(**arguments)
    scheme, tensors = QuantizationScheme(targets=["Linear"], weights=weights), {"weight": WEIGHT}
    by_strategy = {"tensor": (OUTPUTS, INPUTS), "channel": (1, INPUTS), "block": weights.block_structure}
    rows, columns = by_strategy.get(weights.strategy, (1, weights.group_size))
    blocks = WEIGHT.view(OUTPUTS // rows, rows, -1, columns)
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if weights.strategy == "tensor":
        low, high = low[0], high[0]
    if weights.strategy == "tensor_group":
        tensors["weight_global_scale"] = generate_gparam(WEIGHT.min(), WEIGHT.max())
    scales, zeros = calculate_qparams(low, high, weights, tensors.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress(tensors | {"weight_scale": scales, "weight_zero_point": zeros}, scheme)
    group = scheme.model_dump(mode="json", exclude_none=True)
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"group_0": group}}
    return settings, tensors, compressor.decompress(tensors, scheme)["weight"]


def grid(bits, size):
    """A layer, and its groups' scales and zeros."""
    layer, groups = torch.nn.Linear(INPUTS, OUTPUTS, bias=False), WEIGHT.view(OUTPUTS, -1, size)
    layer.weight.data = WEIGHT.clone()
    scales = ((groups.amax(2) - groups.amin(2)) / (2**bits - 1)).half().float()
    return layer, scales, (-groups.amin(2) / scales).round()


def awq():
    layer, scales, zeros = grid(4, 32)
    packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T, device="cpu")
    weight = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 32).T
    return {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}, packed.state_dict(), weight


def gptq(bits, size, layout="gptq", act_order=False):
    layer, scales, zeros = grid(bits, INPUTS if size == -1 else size)
    module = qlinear_torch_zp if layout == "gptq" else qlinear_torch
    packed = module.QuantLinear(bits, size, INPUTS, OUTPUTS, False, **({"g_idx": True} if act_order else {}))
    packed.device = "cpu"
    packed.pack(layer, scales, zeros, device="cpu")
    if act_order:
        packed.g_idx = packed.g_idx[torch.randperm(INPUTS)]
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "checkpoint_format": layout, "sym": False}
    return settings | {"desc_act": act_order}, packed.state_dict(), packed(torch.eye(INPUTS)).T


def modelopt_fp8():
    scale = WEIGHT.abs().max() / 448
    tensors = {"weight": to_quantized_weight(WEIGHT, scale, "fp8"), "weight_scale": scale, "input_scale": scale * 9}
    weight = from_quantized_weight(tensors["weight"], scale, "fp8", torch.float32)
    return {"quant_method": "modelopt", "quant_algo": "FP8"}, tensors, weight


def modelopt_nvfp4():
    packed, scales, factor = NVFP4QTensor.quantize(WEIGHT, 16)
    values = to_quantized_weight(WEIGHT, scales, "nvfp4", factor, 16)
    weight = packed.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})
    tensors = {"weight": values, "weight_scale": scales, "weight_scale_2": factor}
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, tensors, weight


def mxfp4():
    blocks = torch.randint(256, (OUTPUTS, INPUTS // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, blocks.shape[:2], dtype=torch.uint8)
    weight = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
    return {"quant_method": "mxfp4"}, {"weight_blocks": blocks, "weight_scales": scales}, weight


CASES = {
    "ct-int4": compressed("pack-quantized", num_bits=4, group_size=32),
    "ct-int4-zeros": compressed("pack-quantized", num_bits=4, group_size=32, symmetric=False),
    "ct-int4-by-output": compressed("pack-quantized", num_bits=4, strategy="channel"),
    "ct-int8-zeros": compressed("pack-quantized", num_bits=8, group_size=32, symmetric=False),
    "ct-int8-unpacked": compressed("int-quantized", strategy="channel"),
    "ct-int8-unpacked-zeros": compressed("int-quantized", strategy="channel", symmetric=False),
    "ct-int8-by-tensor": compressed("int-quantized", strategy="tensor", symmetric=False),
    "ct-fp8-by-output": compressed("float-quantized", "FP8_DYNAMIC"),
    "ct-fp8-by-tensor": compressed("float-quantized", "FP8"),
    "ct-fp8-blocks": compressed("float-quantized", type="float", strategy="block", block_structure=[16, 32]),
    "ct-mxfp8": compressed("mxfp8-quantized", "MXFP8"),
    "ct-nvfp4": compressed("nvfp4-pack-quantized", "NVFP4A16"),
    "ct-mxfp4": compressed("mxfp4-pack-quantized", "MXFP4A16"),
    "awq": awq(),
    "gptq-4": gptq(4, 32),
    "gptq-8-by-output": gptq(8, -1),
    "gptq-v2": gptq(4, 32, "gptq_v2"),
    "gptq-act-order": gptq(4, 16, act_order=True),
    "modelopt-fp8": modelopt_fp8(),
    "modelopt-nvfp4": modelopt_nvfp4(),
    "mxfp4": mxfp4(),
}

saved = {}
for case, (_, tensors, weight) in CASES.items():
    saved |= {f"{case}.{name}": each.contiguous() for name, each in tensors.items()}
    saved[f"probed.{case}"] = weight.float() @ PROBE
FORMATS.mkdir(exist_ok=True)
save_file(saved, FORMATS / "model.safetensors")
lines = [f"{json.dumps(case)}: {json.dumps(settings)}" for case, (settings, *_) in CASES.items()]
(FORMATS / "settings.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
