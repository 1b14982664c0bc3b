"""The inputs of a SOL-ExecBench problem, as expressions. That benchmark chooses a distribution by an input's name."""

import base64
import json
import re
import zlib
from pathlib import Path

from device_agents.records import InputError

DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32",
    "int16": "I16", "int8": "I8", "bool": "BOOL",
}  # fmt: skip
_MOST_STORED_BYTES = 256 << 10
_MOST_HEADER_BYTES = 1 << 20

UNPACK = """def unpacked(text, shape, dtype):
    import base64, zlib

    return torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(text))), dtype=dtype).reshape(shape)
"""

_NORM = r"(.*(_norm|layernorm|norm\d*)|norm)"
_BY_NAME = (
    (rf"{_NORM}_weight", "torch.ones({})"),
    (rf"{_NORM}_bias", "torch.zeros({})"),
    (r"(x|text|aspect_ratio|drop|attention)_mask", "torch.randint(0, 2, {})"),
    (r"cos|cos_cached|rope_cos", "torch.randn({}).clamp(-torch.pi, torch.pi).cos()"),
    (r"sin|sin_cached|rope_sin", "torch.randn({}).clamp(-torch.pi, torch.pi).sin()"),
    (r"(.*_)?(rstd|std|var|variance)\d*", "(torch.randn({}).abs() + 0.1)"),
    (r"A_cumsum", "torch.empty({}).uniform_(-0.1, 0).cumsum(-1)"),
    (r"A_log", "torch.empty({}).uniform_(-5, -1)"),
    (r"A", "torch.empty({}).uniform_(-1, -0.001)"),
    (r"g", "torch.empty({}).uniform_(-5, 0)"),
    (r"(attn|attention|routing)_weights", "torch.randn({}).softmax(-1)"),
)
_MATRIX = r"(weight|.*_(weights?|projs?|weight_matrix))\d*"


def drawn(name: str, sizes: list[str], dtype: str, description: str, sampling: bool) -> str:
    shape, words = f"[{', '.join(sizes)}]", description.lower()
    if not dtype.startswith(("float", "bfloat")):
        low, high = {"bool": (0, 2), "int8": (-128, 128)}.get(dtype, (-1024, 1024))
        return f"torch.randint({low}, {high}, {shape}).to(torch.{dtype})"
    causal = name in ("attention_mask", "causal_mask") or ("attention mask" in words and "causal" in words)
    binary = name.endswith("_mask") and re.search(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked", words)
    form = next((form for pattern, form in _BY_NAME if re.fullmatch(pattern, name)), None)
    if causal and len(sizes) > 1 and sizes[-1] == sizes[-2]:
        form = f"torch.full({{}}, torch.finfo(torch.{dtype}).min, dtype=torch.{dtype}).triu(1)"
    elif binary:
        form = "torch.randint(0, 2, {})"
    elif not form and (("softmax" in words and "output" in words) or (sampling and name == "probs")):
        form = "torch.randn({}).softmax(-1)"
    elif not form and len(sizes) > 1 and re.fullmatch(_MATRIX, name):
        form = f"(torch.randn({{}}) / {sizes[-1]} ** 0.5)"
    return f"{(form or 'torch.randn({})').format(shape)}.to(torch.{dtype})"


def stored(folder: Path, path: str, key: str, dtype: str) -> str:
    """A small tensor of a safetensors file, for `unpacked`. A task's code can read no file, so it goes in the task."""
    roots = (folder.resolve(), *folder.resolve().parents, Path.cwd())
    if not (file := next((root / path for root in roots if (root / path).is_file()), None)):
        raise InputError(f"{folder} reads {key} from {path}, which is in neither that folder nor one above it")
    try:
        with file.open("rb") as data:
            size = int.from_bytes(data.read(8), "little")
            entry = json.loads(data.read(min(size, _MOST_HEADER_BYTES)))[key]
            start, end = entry["data_offsets"]
            if entry["dtype"] != DTYPES[dtype]:
                raise InputError(f"{key} in {file} is {entry['dtype']}, and the definition says {dtype}")
            if not 0 <= end - start <= _MOST_STORED_BYTES:
                raise InputError(f"{key} in {file} has {end - start:,} bytes, and a stored input may have 256 KB")
            data.seek(8 + size + start)
            return base64.b64encode(zlib.compress(data.read(end - start))).decode()
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        raise InputError(f"{file} is not a safetensors file with a tensor named {key}") from None
