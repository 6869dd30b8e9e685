"""What a model is for: the loss that a student learns by, and the metric that its floor is set in."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map

from shrinkship_bridge.errors import InputError, refuse_secrets
from shrinkship_bridge.protocol.basics import NAME_RULE, File, Name
from shrinkship_bridge.redaction import KEY, secret_in
from shrinkship_registry.records import Score

RESAMPLES = 200
MOST_KEY_BYTES = 20_000

# Names in the order of their numbers, or a mapping between names and numbers in either direction.
Labels = Sequence[str] | Mapping[str, int] | Mapping[int, str]


class Task:
    """Subclass it with `metric`, and with `loss` unless matching the teacher's outputs by squared error will do.

    Outputs are one tensor, or a tuple for a model with several, with rows as the first dimension. Whatever part of
    them the metric does not read is trained towards the teacher's, and held close to it.

    `embeddings` are the positions of the outputs that an app stores, to compare with later ones. Left as None, they
    are found from what the metric does with them.
    """

    name = "metric"
    embeddings: Sequence[int] | None = None
    is_share = False  # whether the metric runs from 0 to 1
    scores_first_output = False  # whether the metric is known to cover all of it
    batch_size = 64
    meaning = ""
    outcomes: tuple[str, ...] = ()
    assets: Mapping[str, bytes] = {}

    def metric(self, outputs: Any, labels: Tensor) -> float:
        """The quality of `outputs` for a whole split. Higher is better."""
        raise InputError(f"{type(self).__name__} must define metric(outputs, labels)")

    def loss(self, student: Any, teacher: Any, labels: Tensor | None) -> Tensor:
        """The loss for a batch. `labels` is None for unlabelled rows."""
        pairs = zip(student, teacher, strict=True) if isinstance(student, tuple) else [(student, teacher)]
        return torch.stack([F.mse_loss(ours.float(), theirs.float()) for ours, theirs in pairs]).sum()

    def check(self, outputs: Any, labels: Tensor, split: str) -> None:
        """Raise InputError if the teacher's outputs for a few rows, or a split's labels, do not suit the task."""

    def spare_columns(self, first: Tensor, labels: Tensor) -> Sequence[int]:
        """The columns of a scored `first` output that no metric on such `labels` reads."""
        return ()

    def lesson(self, teacher: Any) -> Any:
        """What `loss` needs of the teacher's outputs, which is all that is cached."""
        return teacher

    def answer(self, outputs: Any) -> Any:
        """What `metric` needs of a model's outputs, which is all that is held for a split."""
        return outputs

    def score(self, outputs: Any, labels: Tensor) -> Score:
        """The metric, with a bootstrap interval."""
        generator = torch.Generator().manual_seed(0)
        draws = (torch.randint(len(labels), (len(labels),), generator=generator) for _ in range(RESAMPLES))
        resampled = (self.metric(tree_map(itemgetter(rows), outputs), labels[rows]) for rows in draws)
        return interval(float(self.metric(outputs, labels)), map(float, resampled))


class Classification(Task):
    """Accuracy of the first output. The loss is `hard_weight` parts labels, and the rest the softened teacher."""

    name = "accuracy"
    is_share = scores_first_output = True
    top_k = 1

    def __init__(self, temperature: float = 4.0, hard_weight: float = 0.3, labels: Labels = ()) -> None:
        if not 0 < temperature < math.inf or not 0 <= hard_weight <= 1:
            raise InputError("temperature must be above 0, and hard_weight from 0 to 1")
        self.temperature, self.hard_weight = temperature, hard_weight
        self.assets = {"labels.txt": text} if (text := _lines(labels)) else {}

    def check(self, outputs: Any, labels: Tensor, split: str) -> None:
        logits = _first(outputs)
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise InputError(
                f"{self.name} needs a score for each class, and the model gives {list(logits.shape[1:])} a row"
            )
        if labels.ndim != 1 or labels.is_floating_point():
            raise InputError(
                f"the labels of {split} must be one class number a row, not {labels.dtype}{list(labels.shape[1:])}"
            )
        named = self.assets.get("labels.txt", b"").count(b"\n")
        if named and not labels.max() < named <= logits.shape[1]:
            raise InputError(
                f"the task names {named} classes, the model scores {logits.shape[1]}, "
                f"and {split} has class {labels.max()}"
            )
        if labels.min() < 0 or labels.max() >= logits.shape[1]:
            raise InputError(
                f"the labels of {split} run from {labels.min()} to {labels.max()}, "
                f"and the model has classes 0 to {logits.shape[1] - 1}"
            )

    def spare_columns(self, first: Tensor, labels: Tensor) -> Sequence[int]:
        """Those before and after all the classes, such as a box that is joined to the scores.

        They are too many to be classes that the labels lack by chance, and no softmax ties them to the others.
        """
        width = first.shape[1]
        spare = [*range(int(labels.min())), *range(int(labels.max()) + 1, width)]
        named = self.assets.get("labels.txt", b"").count(b"\n")
        softmax = any(abs(float(each[0].sum()) - 1) < 0.02 for each in (first.float().abs(), first.float().exp()))
        return () if softmax or named == width or (1 - len(spare) / width) ** len(labels) > 1e-6 else spare

    def loss(self, student: Any, teacher: Any, labels: Tensor | None) -> Tensor:
        heat = self.temperature
        softened = F.log_softmax(_first(student) / heat, 1), F.log_softmax(_first(teacher) / heat, 1)
        soft = heat**2 * F.kl_div(*softened, reduction="batchmean", log_target=True)
        return (
            soft
            if labels is None
            else torch.lerp(soft, F.cross_entropy(_first(student), labels.long()), self.hard_weight)
        )

    def answer(self, outputs: Any) -> Tensor:
        logits = _first(outputs)  # int8 scores can tie, and then an app's argmax takes the first
        return logits.argmax(1, keepdim=True) if self.top_k == 1 else logits.topk(self.top_k).indices

    def metric(self, outputs: Tensor, labels: Tensor) -> float:
        return float((outputs == labels[:, None]).any(1).double().mean())

    def score(self, outputs: Tensor, labels: Tensor) -> Score:
        """With Wilson's interval."""
        share, slack = self.metric(outputs, labels), 1.96**2 / len(labels)
        reach = math.sqrt(slack * share * (1 - share) + slack**2 / 4)
        return Score(share, (share + slack / 2 - reach) / (1 + slack), (share + slack / 2 + reach) / (1 + slack))


class NextWord(Classification):
    """How often the next token is among the `top_k` suggestions. A model that scores every position gives its last.

    `vocabulary`, a list of words or a file with one on each line, ships as the asset `vocabulary.txt`. Its hash is the
    contract's meaning, so an app never gets a model whose token numbers stand for other words. Where the app has its
    own tokenizer, name it as `tokenizer`.
    """

    batch_size = 256
    outcomes = ("accepted",)
    KEPT = 24  # of the teacher's probabilities for each row: all of them would not fit in memory

    def __init__(
        self,
        top_k: int = 3,
        vocabulary: Labels | Path | None = None,
        tokenizer: str = "",
        hard_weight: float = 0.3,
    ) -> None:
        super().__init__(1, hard_weight)
        if not isinstance(top_k, int) or top_k < 1:
            raise InputError(f"top_k is a number of suggestions, 1 or more, not {top_k}")
        self.name, self.top_k, self.meaning = f"top-{top_k}", top_k, tokenizer
        if isinstance(vocabulary, str | Path):
            vocabulary = _read_words(Path(vocabulary).expanduser())
        if vocabulary is not None:
            self.assets = {"vocabulary.txt": _lines(vocabulary)}
            self.meaning = f"{tokenizer} vocabulary:{File.of_bytes(self.assets['vocabulary.txt']).sha256}".strip()

    def check(self, outputs: Any, labels: Tensor, split: str) -> None:
        super().check(outputs, labels, split)
        tokens = _first(outputs).shape[1]
        if self.top_k >= tokens:
            raise InputError(f"the model scores {tokens} words, so the next one is always among its top {self.top_k}")
        if self.assets and (words := self.assets["vocabulary.txt"].count(b"\n")) != tokens:
            raise InputError(f"the vocabulary has {words} words, and the model scores {tokens}")

    def spare_columns(self, first: Tensor, labels: Tensor) -> Sequence[int]:
        """Every column is a word, however rare."""
        return ()

    def lesson(self, teacher: Any) -> tuple[Tensor, ...]:
        logits = _first(teacher)
        likeliest, tokens = logits.softmax(1).topk(min(self.KEPT, logits.shape[1]))
        return likeliest.half(), tokens.int()

    def loss(self, student: Any, teacher: Any, labels: Tensor | None) -> Tensor:
        """Cross-entropy against the teacher's likeliest words, with all the other words as one more class."""
        wanted, tokens = teacher[0].float(), teacher[1].long()
        asked = tokens if labels is None else torch.cat([tokens, labels.long()[:, None]], 1)
        logs = _first(student).softmax(1).gather(1, asked).clamp(min=1e-30).log()  # a quarter of log_softmax's time
        kept = logs[:, : tokens.shape[1]]
        rest = (1 - wanted.sum(1)).clamp(min=0) * (1 - kept.exp().sum(1)).clamp(min=1e-2).log()
        soft = -((wanted * kept).sum(1) + rest).mean()
        return soft if labels is None else torch.lerp(soft, -logs[:, -1].mean(), self.hard_weight)


def gather_assets(task: Task, files: Mapping[str, str | Path] | None) -> dict[str, bytes]:
    """The task's own assets, and the user's files."""
    refuse_secrets(assets=files)
    try:
        given = {name: Path(path).expanduser().read_bytes() for name, path in (files or {}).items()}
        assets = {**task.assets, **given}
        msgspec.convert([*assets, *task.outcomes], list[Name])
    except OSError as error:
        raise InputError(f"cannot read the asset {error.filename}: {error.strerror}") from error
    except msgspec.ValidationError as error:
        raise InputError(f"name assets and outcomes with {NAME_RULE}") from error
    if keys := [name for name, each in assets.items() if len(each) < MOST_KEY_BYTES and secret_in(each) == KEY]:
        raise InputError(f"the asset {keys[0]} holds a private key, and every device would get it")
    return assets


def interval(value: float, resampled: Iterable[float]) -> Score:
    low, high = np.nanpercentile(list(resampled), [2.5, 97.5])
    return Score(value, min(float(low), value), max(float(high), value))


def _first(outputs: Any) -> Tensor:
    first: Tensor = outputs[0] if isinstance(outputs, tuple) else outputs
    return first


def _read_words(path: Path) -> list[str]:
    """Blanks after a word or after the last line are an editor's. Those before a word, or alone, may be a token's."""
    refuse_secrets(vocabulary=path)
    try:
        lines = path.read_text("utf-8-sig").rstrip(" \t\n").split("\n")
    except OSError as error:
        raise InputError(f"cannot read the vocabulary {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"the vocabulary {path} is not UTF-8 text: save it as UTF-8") from error
    return [line.rstrip(" \t") or line for line in lines]


def _lines(given: Labels) -> bytes:
    if isinstance(given, str | Set):
        raise InputError(f"give the labels as a list in the order of their numbers, not as a {type(given).__name__}")
    words = [str(each) for each in given]
    if isinstance(given, Mapping):
        numbered = {str(b): str(a) for a, b in given.items()}
        if not all(each.isdecimal() for each in numbered):
            numbered = {str(a): str(b) for a, b in given.items()}
        if numbered.keys() != {str(number) for number in range(len(given))}:
            raise InputError(f"a mapping of {len(given)} labels must number them from 0 to {len(given) - 1}")
        words = [numbered[str(number)] for number in range(len(given))]
    if any("\n" in word or "\r" in word for word in words):
        raise InputError("a word or label cannot hold a line break")
    return "".join(f"{word}\n" for word in words).encode()
