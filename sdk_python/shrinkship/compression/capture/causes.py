"""Why a model could not be captured, in words that say what to change."""

import sysconfig
import traceback
from pathlib import Path

import torch
from torch import nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.utils.rnn import PackedSequence

from shrinkship.compression.capture.programs import UnsupportedError
from shrinkship.compression.errors import first_line

TORCHSCRIPT = (
    "it is TorchScript, which torch.export cannot read. "
    "Give the Python module that was scripted or traced, with the same weights."
)
_PACKED = (
    "it uses a packed sequence, whose shape depends on the lengths in the data. "
    "Run the recurrent layer on the padded batch, and pick each row's last step with gather."
)
_PACKING = ("pack_padded_sequence", "pad_packed_sequence", "pack_sequence")
_VALUE_DEPENDENT = (
    "it branches, loops or sets a shape on a tensor's values{where}. A file holds one fixed graph: "
    "choose with torch.where, mask in place of selecting, or do that step in the app."
)
_LEAVES_TORCH = (
    "it takes values out of PyTorch{where}, where they cannot be followed. Write that step with torch functions."
)
_DATA_DEPENDENT = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)


def cause_of(error: Exception, model: nn.Module) -> str:
    """Why tracing failed, and what to change. Without evidence of a known cause, it quotes the library's error."""
    if isinstance(error, UnsupportedError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    values = [value for frame, _ in traceback.walk_tb(error.__traceback__) for value in frame.f_locals.values()]
    if any(type(each) is PackedSequence for each in values) or any(each.name in _PACKING for each in frames):
        return _PACKED
    if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        return f"a part of {TORCHSCRIPT}"
    if any(".quantized" in type(each).__module__ for each in model.modules()):
        return "it is quantized already. Give the float model."
    where = _users_line(frames)
    if isinstance(error, _DATA_DEPENDENT):
        return _VALUE_DEPENDENT.format(where=where)
    if ".numpy()" in str(error):
        return _LEAVES_TORCH.format(where=where)
    return f"tracing it with torch.export failed{where}: {first_line(error)}"


def _users_line(frames: traceback.StackSummary) -> str:
    """The last line of the model's own code that ran."""
    libraries = (Path(torch.__file__).parent, Path(__file__).parents[1])
    for frame in reversed(frames):
        path = Path(frame.filename)
        standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
        if frame.line and path.is_file() and not standard and not any(map(path.is_relative_to, libraries)):
            return f" ({path.name}, line {frame.lineno}: {frame.line})"
    return ""
