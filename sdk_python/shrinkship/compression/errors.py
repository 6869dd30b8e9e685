"""What can go wrong in compression."""

import re
import textwrap

from shrinkship_bridge.errors import ShrinkshipError

# The messages of ExecuTorch's exporter and runtime, and then those of ONNX's.
_MISSING = re.compile(
    r"Missing out variants: \{'([\w:]+)|kernel '([\w:]+)[\w.]*' not found"
    r"|No ONNX function found for <OpOverload\(op='([\w.]+)|Could not find an implementation for (\w+)"
)


class ExportError(ShrinkshipError):
    """A model could not be captured as a graph, written as a file for a runtime, or run from that file.

    It is a `ShrinkshipError`. The functions that capture a model (`compress` and the single steps, such as `prune`)
    raise it if `torch.export` cannot trace the model: for example, if it is TorchScript, branches on a tensor's values
    or keeps state between calls. `export` also raises it if the runtime lacks an operator, or if the file crashes or
    disagrees with the model. `Family.from_files` raises it for a file that is damaged or does not run.

    The message names the cause and, where it is known, what to change. If a library raised the original error, that is
    in `__cause__`. Bad arguments and bad data raise `InputError` instead.
    """


class MissingOperatorError(ExportError):
    """A runtime has no kernel for an operator."""

    def __init__(self, operator: str) -> None:
        super().__init__(
            f"the runtime has no operator for {operator}. "
            "Write that step with other torch functions, do it in the app, or try the other runtime."
        )


def missing_operator(error: BaseException) -> MissingOperatorError | None:
    """A MissingOperatorError if `error` or one of its causes says that a runtime lacks an operator, or else None."""
    if found := _MISSING.search(str(error)):
        return MissingOperatorError(next(filter(None, found.groups())))
    if "data-dependent expression" in str(error):
        return MissingOperatorError("a shape that depends on a tensor's values, which torch.where or a mask avoids")
    return missing_operator(error.__cause__) if error.__cause__ else None


def first_line(error: BaseException) -> str:
    """The first line of a library's error message, many of which run to pages."""
    # ExecuTorch's passes and the ONNX exporter's steps wrap what went wrong.
    while error.__cause__ and (
        type(error) is Exception or type(error).__module__.startswith(("torch.onnx", "onnx_ir"))
    ):
        error = error.__cause__
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    summary = " ".join(lines[:2]) if lines[0].rstrip().endswith(":") else lines[0]
    return textwrap.shorten(summary, 400, placeholder=" ...", break_on_hyphens=False)
