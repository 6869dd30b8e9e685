"""Field figures, as DataFrames."""

from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from shrinkship.client.calls import Calls, model_path
from shrinkship_registry.admin.analytics import LatencyRow

if TYPE_CHECKING:
    import pandas as pd


class AnalyticsCalls(Calls):
    def latency(self, model: str, by: str | Sequence[str] = ("tier", "variant")) -> "pd.DataFrame":
        """Field latency over closed days, by any of tier, variant, release, chip and day.

        Each report weighs the same, however many calls its device made.
        """
        import pandas as pd

        by = [by] if isinstance(by, str) else list(dict.fromkeys(by))
        query = urlencode({"by": by}, doseq=True)
        rows = self._server.call("GET", f"{model_path(model)}/latency?{query}", list[LatencyRow])
        columns = [*by, "reports", "p50_ms", "p95_ms", "simulated"]
        return pd.DataFrame([[getattr(row, name) for name in columns] for row in rows], columns=columns)
