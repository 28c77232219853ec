"""Checks on a file that a command will write, made before the long work starts."""

import os
from pathlib import Path

from sidecar.errors import OutputError


def require_writable(target: Path, *inputs: str | Path | None) -> None:
    """Refuse a target that cannot be written, or that is one of the command's own inputs."""
    try:
        if target.is_dir():
            raise OutputError(f"cannot write {target}: it is a folder")
        if not target.resolve().parent.is_dir():
            raise OutputError(f"cannot write {target}: the folder {target.parent} does not exist")
        exists = target.exists()
    except OSError as error:
        raise OutputError(f"cannot write {target}: {error.strerror}") from error
    for given in map(str, filter(None, inputs)) if exists else ():
        # The file itself, the file of a file.py:NAME, and the weights in a Hugging Face folder.
        for file in (given, given.rpartition(":")[0], f"{given.removeprefix('hf:')}/model.safetensors"):
            if os.path.exists(file) and target.samefile(file):  # noqa: PTH110 (Path.exists raises on a long name)
                raise OutputError(f"{target} is also an input of this command; write to another file")
