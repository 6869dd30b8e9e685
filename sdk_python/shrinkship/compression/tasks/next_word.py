"""Next-word prediction, as for a keyboard."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shrinkship.compression.tasks.assets import Labels, as_lines, read_words
from shrinkship.compression.tasks.classification import Classification, first_output
from shrinkship_bridge.errors import InputError
from shrinkship_bridge.protocol.basics import File


class NextWord(Classification):
    """A word model, judged by how often the next token is among its suggestions.

    Of a model that scores every position, only the last position is used.

    Args:
        top_k: How many suggestions the app shows.
        vocabulary: A list of words, or a file with one on each line. It ships as `vocabulary.txt`, and its hash is part
            of the contract, so an app never gets a model whose token numbers stand for other words.
        tokenizer: The name of the app's own tokenizer, which becomes part of the contract.
        hard_weight: The share of the loss that is cross-entropy on the true word. The rest is that on the teacher's.

    Raises:
        InputError: If an argument is out of range, or the vocabulary cannot be read.
    """

    reads_sequence = True
    batch_size = 256
    outcomes = ("accepted",)
    CACHED_WORDS = 24  # the teacher's probabilities of all words, for every row, would not fit in memory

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
            vocabulary = read_words(Path(vocabulary).expanduser())
        if vocabulary is not None:
            self.assets = {"vocabulary.txt": as_lines(vocabulary)}
            self.meaning = f"{tokenizer} vocabulary:{File.of_bytes(self.assets['vocabulary.txt']).sha256}".strip()

    def check(self, outputs: Any, labels: Tensor, split: str) -> None:
        super().check(outputs, labels, split)
        tokens = first_output(outputs).shape[1]
        if self.top_k >= tokens:
            raise InputError(f"the model scores {tokens} words, so the next one is always among its top {self.top_k}")
        if self.assets and (words := self.assets["vocabulary.txt"].count(b"\n")) != tokens:
            raise InputError(f"the vocabulary has {words} words, and the model scores {tokens}")

    def spare_columns(self, first: Tensor, labels: Tensor) -> Sequence[int]:
        """No column of `first` is spare, since each is a word, even one that `labels` lacks."""
        return ()

    def lesson(self, teacher: Any) -> tuple[Tensor, ...]:
        logits = first_output(teacher)
        likeliest, tokens = logits.softmax(1).topk(min(self.CACHED_WORDS, logits.shape[1]))
        return likeliest.half(), tokens.int()

    def loss(self, student: Any, teacher: Any, labels: Tensor | None) -> Tensor:
        """Cross-entropy of `student` against the `labels` and the `teacher`'s top words, with the rest as one class."""
        wanted, tokens = teacher[0].float(), teacher[1].long()
        asked = tokens if labels is None else torch.cat([tokens, labels.long()[:, None]], 1)
        logs = (
            first_output(student).softmax(1).gather(1, asked).clamp(min=1e-30).log()
        )  # four times as fast as log_softmax
        kept = logs[:, : tokens.shape[1]]
        rest = (1 - wanted.sum(1)).clamp(min=0) * (1 - kept.exp().sum(1)).clamp(min=1e-2).log()
        soft = -((wanted * kept).sum(1) + rest).mean()
        return soft if labels is None else torch.lerp(soft, -logs[:, -1].mean(), self.hard_weight)
