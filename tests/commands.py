"""Running a `sidecar` command in this process, which saves importing torch again."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from sidecar.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def sidecar(*args):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err, pytest.raises(SystemExit) as end:
        main([str(arg) for arg in args])
    return Outcome(end.value.code, out.getvalue(), err.getvalue())
