"""Options that several commands share. Each is also a SIDECAR_* environment variable."""

from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


def option(flag: str, help: str, metavar: str | None = None, panel: str | None = None, **more: Any) -> Any:
    """A typer option whose variable follows from its flag: --grpc-port is SIDECAR_GRPC_PORT."""
    variable = "SIDECAR_" + flag.split("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, help=help, metavar=metavar, envvar=variable, rich_help_panel=panel, **more)


class Level(StrEnum):
    warning = "warning"
    critical = "critical"

    def is_met_by(self, findings: Iterable[Any]) -> bool:
        return any(finding.severity in (self, Level.critical) for finding in findings)


class Scores(StrEnum):
    auto = "auto"
    logits = "logits"
    probabilities = "probabilities"
    embedding = "embedding"
    regression = "regression"


_MODEL = typer.Argument(
    metavar="MODEL",
    envvar="SIDECAR_MODEL",
    show_default=False,
    help="file.py:NAME, package.module:NAME, a .pt2 file, hf:NAME or a Hugging Face folder.",
)
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
Weights = Annotated[Path | None, option("--weights", "A safetensors file or a checkpoint to load.", "FILE", "Model")]
Device = Annotated[str | None, option("--device", "Where the model runs; by default CUDA if present.", None, "Model")]
Dtype = Annotated[str | None, option("--dtype", "float32, float16, bfloat16 or float64.", None, "Model")]
Preprocess = Annotated[
    str | None, option("--preprocess", "A function from one image or text to tensors.", "file.py:NAME", "Model")
]

DATA_HELP = ".npy, .npz, .safetensors, .pt, .csv, .txt, .jsonl, a folder of images, or file.py:NAME yielding batches."
Data = Annotated[str, option("--data", DATA_HELP, "DATA")]
BatchSize = Annotated[int, option("--batch-size", "Rows in each batch read from a file.", "N", min=1)]

Include = Annotated[list[str] | None, option("--include", "Watch only these layers. Repeatable.", "PATTERN", "Layers")]
Exclude = Annotated[list[str] | None, option("--exclude", "Leave these layers out. Repeatable.", "PATTERN", "Layers")]
MaxLayers = Annotated[int | None, option("--max-layers", "The most layers to watch (512).", "N", "Layers", min=1)]
OutputKind = Annotated[Scores | None, option("--output-kind", "What the output is, for its entropy.", None, "Layers")]


def selection(
    include: list[str] | None, exclude: list[str] | None, max_layers: int | None, output_kind: Scores | None
) -> dict[str, Any]:
    """Those of the four that were given, as the fields of a Selection."""
    fields = {
        "include": tuple(include or ()),
        "exclude": tuple(exclude or ()),
        "max_layers": max_layers,
        "output_kind": output_kind and output_kind.value,
    }
    return {name: value for name, value in fields.items() if value}


BASELINE_HELP = "A file from `sidecar baseline`."
Baseline = Annotated[Path, option("--baseline", BASELINE_HELP, "FILE")]
OptionalBaseline = Annotated[Path | None, option("--baseline", BASELINE_HELP, "FILE")]
Policy = Annotated[Path | None, option("--policy", "A file of limits and mutes.", "FILE")]
Output = Annotated[Path, option("--output", "The file to write.", "FILE")]
Json = Annotated[bool, option("--json", "Print the report as JSON, and nothing else, on standard output.")]
Html = Annotated[Path | None, option("--html", "Also write the report as one self-contained page.", "FILE")]
AllLayers = Annotated[bool, option("--all-layers", "Show every layer in the table, however many.")]
FailOn = Annotated[Level, option("--fail-on", "Exit with status 1 on a finding of this severity or above.")]
