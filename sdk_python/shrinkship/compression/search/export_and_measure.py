"""Writing a network as a runtime's file, and measuring that file."""

from collections.abc import Sequence

from shrinkship.compression.errors import ExportError
from shrinkship.compression.export import check_other_shape, explain_nonzero_errors, write_model
from shrinkship.compression.graph.memory import release_freed_memory
from shrinkship.compression.graph.network import Network
from shrinkship.compression.graph.work import estimated
from shrinkship.compression.search.context import SearchContext
from shrinkship.compression.variants.choose import Candidate
from shrinkship.compression.variants.evaluate import Measured
from shrinkship_bridge.protocol.runtimes import RUNTIMES
from shrinkship_registry.records import Score, Stage

CALIBRATION_ROWS = 512  # from which the exporter takes the activations' ranges


class CandidateFiles:
    """The files that a search writes into its folder. `candidates` are those from which the family is chosen."""

    def __init__(self, context: SearchContext) -> None:
        self.candidates: list[Candidate] = []
        self._context, self._count = context, 0

    def export_and_measure(
        self, name: str, detail: str, network: Network, runtime: str, known_score: Score | None = None
    ) -> tuple[Stage, Measured]:
        """A new file's figures, as the stage called `name`. The network keeps the file's activation ranges.

        A `known_score` saves running all of `val` through the file. Raises ExportError.
        """
        context, contract = self._context, self._context.evaluator.contract
        self._count, scored_rows = self._count + 1, 0 if known_score else len(context.evaluator.val)
        path = context.folder / f"file-{self._count}{RUNTIMES[runtime].suffix}"
        rows, seconds = context.sample(CALIBRATION_ROWS), context.export_seconds(network, scored_rows)
        release_freed_memory()
        with explain_nonzero_errors(network), estimated(seconds):
            written = write_model(network, contract, rows, path)
            network.ranges = written.ranges
            if any(spec.min_shape for spec in contract.inputs):
                check_other_shape(network, contract, [each[:8] for each in rows], path)
            measured = context.evaluator.measure(path, known_score)
        return measured.stage(name, detail, network.parameters, context.macs(network), written.delegated), measured

    def add_candidate(
        self, network: Network, runtime: str, earlier_stages: Sequence[Stage], name: str, detail: str
    ) -> Candidate | None:
        """None, with a note, if the file cannot be made or does not run."""
        try:
            stage, measured = self.export_and_measure(name, detail, network, runtime)
        except ExportError as error:
            self._context.note(f"Dropped a candidate ({detail}): {error}")
            return None
        candidate = Candidate(measured, (*earlier_stages, stage), network)
        self.candidates.append(candidate)
        self._context.say(f"{runtime}, {detail}: {candidate}")
        return candidate
