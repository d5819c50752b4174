"""From a config to the format that it declares."""

from collections.abc import Callable

from treedraft.errors import TreedraftError
from treedraft.weights.formats.base import Format, Settings
from treedraft.weights.formats.fp8 import Fp8Format
from treedraft.weights.tensor_files import RUNNABLE

FORMATS: dict[str, Callable[[Settings], Format]] = {"fp8": Fp8Format}


def declared_format(raw: Settings) -> Format | None:
    # The second is MLX's key, and the third an older one of compressed-tensors.
    if not (settings := raw.get("quantization_config") or raw.get("quantization") or raw.get("compression_config")):
        return None
    method = settings.get("quant_method", "an unnamed method") if isinstance(settings, dict) else settings
    if not isinstance(settings, dict) or str(method) not in FORMATS:
        raise TreedraftError(f"it is quantised with {method}. {RUNNABLE}")
    return FORMATS[method](settings)
