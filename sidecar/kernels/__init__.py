"""One tensor -> its sums, in one pass."""

from sidecar.kernels.contract import Flat, View
from sidecar.kernels.sheet import Sheet, new_sheet, prepare

__all__ = ["Flat", "Sheet", "View", "new_sheet", "prepare"]
