"""Numbers and times as people read them. A value that is missing is a dash."""

import math
from datetime import UTC, datetime
from typing import TypeGuard

MISSING = "\N{EN DASH}"


def known(value: float | None) -> TypeGuard[float]:
    return value is not None and math.isfinite(value)


def number(value: float | None) -> str:
    """Three significant digits."""
    if not known(value):
        return MISSING
    if 999.5 <= abs(value) < 999_999.5:
        return f"{value:,.0f}"
    mantissa, _, exponent = f"{value + 0.0:.3g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def percent(share: float | None) -> str:
    """Neither 0% nor 100% unless it is exactly so."""
    if not known(share):
        return MISSING
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    digits = 0 if 0.1 <= share <= 0.99 else 1
    return f"{round(100 * share, digits):g}%"


def count(value: float | None) -> str:
    return f"{value:,.0f}" if known(value) else MISSING


def duration(seconds: float | None) -> str:
    if not known(seconds):
        return MISSING
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 1):.0f} s"


def utc(time: float | None, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(pattern) if known(time) else MISSING
