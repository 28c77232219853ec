"""A JSON header and named arrays as one safetensors file, with a checksum. Nothing is ever unpickled."""

import hashlib
import json
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

# What reading a damaged file, or a header of the wrong shape, can raise.
DAMAGE = (SafetensorError, ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def pack(kind: str, version: int, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> bytes:
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    text = json.dumps(header)
    metadata = {"format": kind, "format_version": str(version), "header": text, "sha256": _checksum(text, arrays)}
    return safetensors.numpy.save(arrays, metadata)


def metadata_of(content: bytes) -> dict[str, str]:
    # The library reads metadata only from a path.
    length = int.from_bytes(content[:8], "little")
    return json.loads(content[8 : 8 + length]).get("__metadata__", {})


def unpack(content: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    arrays = safetensors.numpy.load(content)
    metadata = metadata_of(content)
    if metadata["sha256"] != _checksum(metadata["header"], arrays):
        raise ValueError("its checksum does not match")
    return json.loads(metadata["header"]), arrays


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
