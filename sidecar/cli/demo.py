"""`sidecar demo`."""

import shutil
import signal
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from sidecar.cli.options import option

if TYPE_CHECKING:
    from sidecar.records import Report


def demo(
    keep_running: Annotated[bool, option("--keep-running", "Go on serving until Ctrl-C, to look around.")] = False,
    prometheus: Annotated[bool, option("--prometheus/--no-prometheus", "Start Prometheus, if it is installed.")] = True,
    grpc_port: Annotated[int, option("--grpc-port", "0 picks a free port.", "PORT")] = 0,
    http_port: Annotated[int, option("--http-port", "0 picks a free port.", "PORT")] = 0,
) -> None:
    """Train a small model, serve it, break one layer, and see it named."""
    from sidecar.demo.story import tell
    from sidecar.serving.settings import Settings

    # Unwind as for Ctrl-C, so that Prometheus and its folder do not outlive the demo.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        program = shutil.which("prometheus") if prometheus else None
        tell(_Terminal(), Settings(grpc_port=grpc_port, http_port=http_port), program, keep_running)


class _Terminal:
    def __init__(self) -> None:
        from sidecar.cli import display

        self._console, self._print_report, self._steps = display.console(), display.print_report, 0

    def step(self, title: str) -> None:
        self._steps += 1
        self._console.print(f"\n{self._steps}. {title}", style="bold cyan")

    def say(self, text: str) -> None:
        self._console.print(text)

    def show(self, report: "Report") -> None:
        self._console.print()
        self._print_report(report)
