"""What the compressor needs of each runtime's file format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from shrinkship.compression.graph.network import Network
from shrinkship_bridge.protocol.contract import Contract


@dataclass(frozen=True)
class ModelFile:
    """What a model file declares.

    Attributes:
        inputs: The names of its inputs in order, or empty if it has none.
        outputs: Likewise for its outputs.
        backends: The delegates that it needs.
        runtime_version: The oldest runtime that loads it, or None if the file does not show that.
    """

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    backends: tuple[str, ...] = ()
    runtime_version: str | None = None


@dataclass(frozen=True)
class Written:
    """What a writer reports about the file that it wrote.

    `ranges` are the int8 ranges of the activations, which an update of the network reuses. `delegated` is the share of
    the operators that a delegate took, where the runtime has delegates.
    """

    ranges: list[tuple[float, float]]
    delegated: float | None = None


Writer = Callable[[Network, Contract, Sequence[Tensor], Path], Written]


@dataclass(frozen=True)
class Exporter:
    """One runtime's row in `EXPORTERS`.

    Attributes:
        import_writer: Gives the function that writes a network, with rows to calibrate on. Its libraries take seconds
            to import, so it is called only when a file is wanted.
        describe: Reads a file. Raises ExportError if it is damaged.
        copy: Copies a file that was made elsewhere, as devices will get it, with the named inputs in the given order.
        reorders_inputs: Whether `copy` can change that order.
    """

    import_writer: Callable[[], Writer]
    describe: Callable[[Path], ModelFile]
    copy: Callable[[Path, Path, Sequence[str]], None]
    reorders_inputs: bool
