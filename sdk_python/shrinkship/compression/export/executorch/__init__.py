"""ExecuTorch's `.pte` files."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from shrinkship.compression.export.executorch.read import describe_pte
from shrinkship.compression.export.exporter import Exporter, Writer


def _import_writer() -> Writer:
    from shrinkship.compression.export.executorch.write import write_pte

    return write_pte


def _copy(source: Path, target: Path, _inputs: Sequence[str]) -> None:
    shutil.copyfile(source, target)


EXECUTORCH = Exporter(_import_writer, describe_pte, _copy, reorders_inputs=False)
