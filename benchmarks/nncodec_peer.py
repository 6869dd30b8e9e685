"""The peer for downloads: NNCodec, the software of the MPEG standard for compressing neural networks."""

import copy
import subprocess
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn

from benchmarks.environments import environment
from benchmarks.public_teachers import Work

FIRST_QP = -24  # four more double the step

# Run by NNCodec's own Python, which needs NumPy 1.
_ROUND_TRIP = """
import sys
import numpy as np
from nncodec import nnc
folder, qp, opt_qp = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
nnc.compress(dict(np.load(f"{folder}/weights.npz")), f"{folder}/stream.nnc", qp=qp, use_dq=True, opt_qp=opt_qp)
np.savez(f"{folder}/decoded.npz", **nnc.decompress(f"{folder}/stream.nnc"))
"""


@dataclass
class Coded:
    setting: str
    size: int
    decoded: nn.Module
    metric: float  # on val


def best_setting(work: Work, floor: float) -> Coded:
    """The smallest stream that holds the floor on `val`, over the step and with or without a step for each tensor."""
    python = environment("nncodec", "nncodec>=2.1,<3") / "python"
    tied = dict(work.teacher.named_parameters(remove_duplicate=False)).keys() - dict(work.teacher.named_parameters())
    state = work.teacher.state_dict()
    weights = {name: each.numpy() for name, each in state.items() if each.is_floating_point() and name not in tied}
    with TemporaryDirectory() as folder:
        np.savez(Path(folder, "weights.npz"), **weights)

        def coded(qp: int, opt_qp: bool) -> Coded:
            subprocess.run([python, "-c", _ROUND_TRIP, folder, str(qp), str(opt_qp)], check=True, capture_output=True)
            model, size = copy.deepcopy(work.teacher), Path(folder, "stream.nnc").stat().st_size
            with np.load(Path(folder, "decoded.npz")) as decoded:
                model.load_state_dict({name: torch.tensor(decoded[name]) for name in weights}, strict=False)
            result = Coded(f"qp {qp}, opt_qp {opt_qp}", size, model, work.metric(model, work.splits.val))
            print(f"NNCodec, {result.setting}: {size:,} B, {result.metric:.4f} on val", flush=True)
            return result

        qp, best = FIRST_QP, coded(FIRST_QP, True)
        while best.metric < floor:
            best = coded(qp := qp - 1, True)
        while qp >= FIRST_QP and (coarser := coded(qp + 1, True)).metric >= floor:
            best, qp = coarser, qp + 1
        # With one step for all tensors, go finer for as long as the stream is the smaller one.
        while (plain := coded(qp, False)).size < best.size and plain.metric < floor:
            qp -= 1
        return plain if plain.size < best.size else best
