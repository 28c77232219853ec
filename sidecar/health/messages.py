"""The wording of findings: what was found, where, and what to do next."""

from sidecar.records import Layer

DIAGNOSE = "Next: sidecar diagnose"


def label(layer: Layer) -> str:
    return f"{layer.name} ({layer.kind})" if layer.role == "layer" else f"The {layer.role} {layer.name}"


def level(stat: str, value: float, baseline: float | None = None) -> str:
    """As it follows a layer's name."""
    if stat == "saturation":
        return f"is {value:.0%} saturated" + ("" if baseline is None else f"; the baseline is {baseline:.0%}")
    if baseline is None:
        return f"has {stat} {value:.3g}"
    if stat == "std" and baseline > 0:
        return f"has std {value:.3g}, {times(value / baseline)} the baseline's {baseline:.3g}"
    return f"has {stat} {value:.3g}; the baseline is {baseline:.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.3g}x" if ratio < 2 or ratio >= 100 else f"{ratio:.1f}x"


def blame_input(name: str) -> str:
    return f"The change starts at the input {name}, so suspect the data or its preprocessing. Next: check the callers"


def blame_layer(layer: Layer, change: str | None, inputs_judged: bool) -> str:
    normal = " while the input is normal" if inputs_judged else ""
    suspect = "the weights"
    if "BatchNorm" in layer.kind:
        suspect = "its running statistics, or a model left in train mode"
    elif layer.role == "output":
        suspect = "a part of the model that is not watched"
    whose = f", whose {change}" if change else ""
    return f"The change starts at {layer.name}{whose}{normal}, so suspect {suspect}. {DIAGNOSE}"


def nonfinite(layer: str | None, from_input: bool) -> str:
    where = f"first at {layer}" if layer else "in the model's output"
    if from_input:
        return f"A caller's input held NaN or infinite values, which spread, {where}. Next: check the callers"
    return f"NaN or infinite values appeared, {where}, from finite inputs. {DIAGNOSE}"


def lacking(tests: str, needed: int, held: int, unit: str = "distinct samples") -> str:
    return f"{tests}: needs {needed:,} {unit}, and has {held:,}."


def listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
