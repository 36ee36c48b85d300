"""Tools for backend authors. Like `gemm_router` itself, this module is public."""

from types import MappingProxyType

from gemm_router.kit.adapters import adapter_conflict
from gemm_router.kit.builds import BuildCache, BuildError
from gemm_router.kit.devices import activated, capturing, stream_getter
from gemm_router.kit.libraries import loaded_library, package_file
from gemm_router.quant.layouts import swizzle
from gemm_router.quant.qtensor import decoded_rows, wrap_parts
from gemm_router.quant.quantize import quantize_activations
from gemm_router.quant.rows import take_rows
from gemm_router.settings import current as current_settings
from gemm_router.spec import formats
from gemm_router.spec.epilogue import apply_epilogue, row_groups
from gemm_router.spec.problem import bucket

FORMATS = MappingProxyType(formats.FORMATS)
"""Each quantized format's record, by name. Declare only those that you have kernels for."""

__all__ = [
    "FORMATS",
    "BuildCache",
    "BuildError",
    "activated",
    "adapter_conflict",
    "apply_epilogue",
    "bucket",
    "capturing",
    "current_settings",
    "decoded_rows",
    "loaded_library",
    "package_file",
    "quantize_activations",
    "row_groups",
    "stream_getter",
    "swizzle",
    "take_rows",
    "wrap_parts",
]
