"""Where a change starts."""

from sidecar.health import messages
from sidecar.health.comparison import Comparison
from sidecar.health.policy import Policy
from sidecar.health.view import View


class Blame:
    def __init__(self, view: View, policy: Policy, now: float) -> None:
        self._view, self._policy, self._now = view, policy, now

    def origins(self, comparison: Comparison) -> list[int]:
        """The features at which changes start, less those that on-call has accepted by muting their layers."""
        features, mutes = comparison.profile.features, self._policy.mutes_finding
        return [
            place
            for place in comparison.origins
            if not any(mutes(kind, features[place].layer, self._now) for kind in ("scale", "saturated"))
        ]

    def before(self, comparison: Comparison, latest: int) -> tuple[str | None, str]:
        """A change cannot start after the feature that shows it."""
        return self.at(comparison, min([latest, *(self.origins(comparison) or comparison.origins)[:1]]))

    def at(self, comparison: Comparison, place: int) -> tuple[str | None, str]:
        """The culprit, and the sentences that name it."""
        view, features = self._view, comparison.profile.features
        if features[place].role == "input":
            return "input", messages.blame_input(features[place].layer)
        # The hidden and the output sketches fall to the nearest layer before them.
        owners = (feature[:2] for feature in reversed(features[: place + 1]))
        row = next((view.rows[owner] for owner in owners if owner in view.rows), None)
        if row is None:
            return None, messages.DIAGNOSE
        inputs_judged = bool(comparison.present[comparison.reference.roles == "input"].any())
        growth = float(view.statistics["std"][row] / view.normal["std"][row])
        return view.layers[row].name, messages.blame_layer(view.layers[row], growth, inputs_judged)
