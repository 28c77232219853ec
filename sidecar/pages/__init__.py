"""Reports as HTML. Every page is one file that loads nothing from outside."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from sidecar.pages import charts, formats, status
from sidecar.records import Report

__all__ = ["render", "render_report"]


def render(template: str, **context: Any) -> str:
    """Fill a template from `templates/`. Every value is escaped."""
    return _environment().get_template(template).render(context)


def render_report(report: Report, *, live: bool = False) -> str:
    """The status page. A live one fetches its own address again every few seconds."""
    return render("status.html", report=report, live=live, **status.context(report))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": formats.number,
        "percent": formats.percent,
        "count": formats.count,
        "duration": formats.duration,
        "utc": formats.utc,
    }
    script = environment.get_template("page.js").render()
    environment.globals |= {
        "plot": charts.plot,
        "script": script,
        "script_hash": b64encode(sha256(script.encode()).digest()).decode(),
    }
    return environment
