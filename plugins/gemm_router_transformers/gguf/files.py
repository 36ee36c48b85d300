"""The metadata and tensors of a GGUF file, or of the several that one was split into."""

import math
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch

import gemm_router as gr

DENSE_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_CHUNK_VALUES = 1 << 20  # expanded at a time


def refusal(where: str, reason: str) -> gr.InvalidRequest:
    """The error for a file or a tensor that cannot be loaded."""
    return gr.InvalidRequest(f"{where}: gguf checkpoint: {reason}")


class Tensor(NamedTuple):
    """Where one is stored. `shape` is that of its values, in torch's order."""

    name: str
    type: str
    shape: tuple[int, ...]
    row_bytes: int
    path: str
    offset: int

    @property
    def nbytes(self) -> int:
        """Its size in the file."""
        return math.prod(self.shape[:-1]) * self.row_bytes

    def read_into(self, out: torch.Tensor, start: int = 0) -> None:
        """Fill contiguous bytes, from its byte `start` on. Mapped pages would stay resident."""
        with open(self.path, "rb") as file:
            file.seek(self.offset + start)
            if file.readinto(out.numpy().data) != out.nbytes:
                raise refusal(self.name, f"{self.path} is truncated")

    def read(self) -> torch.Tensor:
        """Its bytes, as `[..., N, row_bytes]`."""
        data = torch.empty(*self.shape[:-1], self.row_bytes, dtype=torch.uint8, device="cpu")
        self.read_into(data)
        return data

    def expand(self, dtype: torch.dtype) -> torch.Tensor:
        """Its values, whatever its type."""
        if self.type in DENSE_TYPES:
            return self.read().view(DENSE_TYPES[self.type]).to(dtype)
        values = torch.empty(self.shape, dtype=dtype, device="cpu")
        rows, step = self.read().view(-1, self.row_bytes), max(1, _CHUNK_VALUES // self.shape[-1])
        for blocks, out in zip(
            rows.split(step), values.view(len(rows), -1).split(step), strict=True
        ):
            try:
                wide = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType[self.type])
            except NotImplementedError:
                raise refusal(self.name, f"the gguf package cannot expand {self.type}") from None
            if not out.copy_(torch.from_numpy(wide)).isfinite().all():
                raise refusal(self.name, f"it holds a value that is not finite in {dtype}")
        return values


class _Header(gguf.GGUFReader):
    """The stock reader makes objects for each token, which take longer to build than the model."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        memory, end = self.data.data, orig_offs + 12
        code, count = struct.unpack_from("<IQ", memory, orig_offs)
        kinds = [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(code)]
        if kinds[1] != gguf.GGUFValueType.STRING:
            numbers = self._get(end, self.gguf_scalar_to_np[kinds[1]], count)
            return 12 + numbers.nbytes, [numbers], [0], kinds
        for _ in range(count):
            end += 8 + struct.unpack_from("<Q", memory, end)[0]
        return end - orig_offs, [], [], kinds

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        return super()._build_fields(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Leave these to `_tensors`, since the stock reader's errors do not name the tensor."""
        self.table = fields


def _tensors(header: _Header, path: str) -> list[Tensor]:
    found = []
    for field in header.table:
        *_, dims, (code,), (offset,) = (part.tolist() for part in field.parts)
        if code not in gguf.GGML_QUANT_SIZES:
            raise refusal(field.name, f"its type, {code}, is unknown to this gguf package")
        kind = gguf.GGMLQuantizationType(code)
        values, size = gguf.GGML_QUANT_SIZES[kind]
        if not dims or 0 in dims or dims[0] % values:
            raise refusal(field.name, f"its shape, {dims[::-1]}, is not whole {kind.name} blocks")
        place = path, int(header.data_offset) + offset
        found.append(
            Tensor(field.name, kind.name, (*dims[::-1],), dims[0] // values * size, *place)
        )
    found.sort(key=lambda tensor: tensor.offset)
    for tensor, following in zip(found, [*found[1:], None], strict=False):
        end = tensor.offset + tensor.nbytes
        if end > len(header.data):
            raise refusal(tensor.name, f"it ends at byte {end}, so {path} is truncated")
        if following and end > following.offset:
            raise refusal(tensor.name, f"its type and shape make it overlap {following.name}")
    return found


def read_headers(
    name: str, locate: Callable[[str], str]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The metadata without the vocabulary, and the tensors. `locate` finds a file by its name."""
    names, metadata, tensors = [name], dict[str, Any](), dict[str, Tensor]()
    if split := _SPLIT.fullmatch(name):
        count = int(split[2])
        names = [f"{split[1]}-{index + 1:05}-of-{count:05}.gguf" for index in range(count)]
    for path in map(locate, names):
        try:
            header = _Header(Path(path))
            for key, field in header.fields.items():
                if not (key.startswith("tokenizer.") and len(field.types) > 1):
                    metadata.setdefault(key, field.contents())
        except (ValueError, LookupError, OverflowError, struct.error) as error:
            raise refusal(path, f"its header is truncated or damaged ({error})") from None
        for tensor in _tensors(header, path):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise refusal(tensor.name, "it is stored twice")
    return metadata, tensors
