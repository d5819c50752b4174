"""From a config to the format that it declares."""

from collections.abc import Callable
from typing import Any

from treedraft.errors import TreedraftError
from treedraft.weights.formats import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4, random
from treedraft.weights.formats.base import Format, Linear, Settings
from treedraft.weights.matrix import Matrix
from treedraft.weights.repo import ModelRepo
from treedraft.weights.tensor_files import RUNNABLE


class RandomQ4K(Format):
    """For measuring speed: the types of a Q4_K_S file, which has no config to declare them."""

    def __init__(self, settings: Settings) -> None:
        """It has none."""

    def read(self, linear: Linear) -> Matrix | None:
        raise TreedraftError(f'{linear.model} declares random weights. Use load_format="dummy".')

    def random(self, module: str, draw: random.Draw) -> Matrix | None:
        if module == "lm_head":
            return draw.q6_k()
        return draw.q4_k() if random.is_usual(module) or module.endswith("embed_tokens") else None


FORMATS: dict[str, Callable[[Settings], Format]] = {  # by `quant_method`
    "awq": awq.Awq,
    "compressed-tensors": compressed_tensors.CompressedTensors,
    "fp8": fp8.Fp8Format,
    "gptq": gptq.Gptq,
    "modelopt": modelopt.ModelOpt,
    "mxfp4": mxfp4.Mxfp4,
    "random_q4_k": RandomQ4K,
}


def declared_format(raw: Settings, repo: ModelRepo) -> Format | None:
    settings: Any = (repo.read_json("hf_quant_config.json") or {}).get("quantization")
    if isinstance(settings, dict) and (settings.get("quant_algo") or settings.get("kv_cache_quant_algo")):
        return modelopt.ModelOpt(settings)
    # The second is MLX's key, and the third an older one of compressed-tensors.
    if not (settings := raw.get("quantization_config") or raw.get("quantization") or raw.get("compression_config")):
        return None
    method = settings.get("quant_method", "an unnamed method") if isinstance(settings, dict) else settings
    if not isinstance(settings, dict) or str(method) not in FORMATS:
        raise TreedraftError(f"it is quantised with {method}, which is not supported. {RUNNABLE}")
    return FORMATS[method](settings)
