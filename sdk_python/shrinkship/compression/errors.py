"""What can go wrong in compression."""

import re
import textwrap

from shrinkship_bridge.errors import ShrinkshipError

_MISSING = re.compile(  # as ExecuTorch's exporter and runtime say it, and then ONNX's
    r"Missing out variants: \{'([\w:]+)|kernel '([\w:]+)[\w.]*' not found"
    r"|No ONNX function found for <OpOverload\(op='([\w.]+)|Could not find an implementation for (\w+)"
)


class ExportError(ShrinkshipError):
    """A model could not be captured as a graph, lowered to a file, or run from that file."""


class MissingOperatorError(ExportError):
    """A runtime has no kernel for an operator."""

    def __init__(self, operator: str) -> None:
        super().__init__(
            f"the runtime has no operator for {operator}. "
            "Write that step with other torch functions, do it in the app, or try the other runtime."
        )


def missing_operator(error: BaseException) -> MissingOperatorError | None:
    """The error in our words, if it or one of its causes is about an operator that a runtime lacks."""
    if found := _MISSING.search(str(error)):
        return MissingOperatorError(next(filter(None, found.groups())))
    if "data-dependent expression" in str(error):
        return MissingOperatorError("a shape that depends on a tensor's values, which torch.where or a mask avoids")
    return missing_operator(error.__cause__) if error.__cause__ else None


def first_line(error: BaseException) -> str:
    """The gist of a library's error, many of which run to pages."""
    # ExecuTorch's passes and the ONNX exporter's steps wrap what went wrong.
    while error.__cause__ and (
        type(error) is Exception or type(error).__module__.startswith(("torch.onnx", "onnx_ir"))
    ):
        error = error.__cause__
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    gist = " ".join(lines[:2]) if lines[0].rstrip().endswith(":") else lines[0]
    return textwrap.shorten(gist, 400, placeholder=" ...", break_on_hyphens=False)
