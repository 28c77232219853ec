"""Pieces of one-line error messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sidecar.errors import DataError, SidecarError


class RowError(DataError):
    """One row of a batch is bad. Whoever knows where the row came from can name that place instead."""

    def __init__(self, row: int, name: str, reason: str) -> None:
        super().__init__(f"{name}[{row}] {reason}")
        self.row, self.name, self.reason = row, name, reason


def brief(error: BaseException) -> str:
    """Another library's error in one line."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename}" if error.filename else "")
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts its own traceback first, and the cause last.
    line = lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
    return f"{type(error).__name__}: {line[:300]}".removesuffix(": ")


def listed(names: Iterable[object], most: int = 6) -> str:
    shown = [str(name)[:80] for name in names]
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more if shown else "nothing"


def ignored_note(keys: Iterable[str]) -> str:
    return f"Ignored, as the model has no such input: {listed(key or '(unnamed)' for key in keys)}."


@contextmanager
def failing_as(kind: type[SidecarError], what: str) -> Iterator[None]:
    """Turn whatever a user's code or file makes a library raise into `kind`."""
    try:
        yield
    except SidecarError:
        raise
    except (Exception, SystemExit) as error:
        raise kind(f"{what}: {brief(error)}") from error
