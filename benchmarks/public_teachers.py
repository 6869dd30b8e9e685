"""Public teachers of a real size, each with its data, its floor and its time."""

import io
import random
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import shrinkship as ss
from benchmarks.workloads import Splits

SENTENCE_TOKENS, CONTEXT_TOKENS = 48, 16


@dataclass
class Work:
    teacher: nn.Module
    splits: Splits
    task: ss.Task
    max_drop: float
    minutes: float

    def outputs(self, model: nn.Module, inputs: Any) -> torch.Tensor:
        if self.task.reads_sequence:
            return model(inputs, logits_to_keep=1).logits[:, -1]
        return model(**inputs).logits if isinstance(inputs, dict) else model(inputs)

    @torch.no_grad()
    def metric(self, model: nn.Module, split: Any) -> float:
        """Of the teacher, or of a copy with other weights, in float32."""
        inputs, labels = split
        answers = [self.task.answer(self.outputs(model, rows_of(inputs, rows))) for rows in _chunks(len(labels))]
        return self.task.metric(torch.cat(answers), labels)


def rows_of(inputs: Any, rows: Any) -> Any:
    return {name: each[rows] for name, each in inputs.items()} if isinstance(inputs, dict) else inputs[rows]


def _chunks(count: int) -> list[slice]:
    return [slice(start, start + 16) for start in range(0, count, 16)]


def reviews(data: Path, part: str) -> tuple[list[str], torch.Tensor]:
    rows = [line.split("\t") for line in (data / f"sst2_{part}.tsv").read_text("utf-8").splitlines()]
    return [text for text, _ in rows], torch.tensor([int(label) for _, label in rows])


def distilbert(data: Path, reword=lambda text: text) -> Work:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    teacher, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    def read(part: str) -> Any:
        texts, labels = reviews(data, part)
        options = {"padding": "max_length", "truncation": True, "max_length": SENTENCE_TOKENS, "return_tensors": "pt"}
        tokens = tokenizer(list(map(reword, texts)), **options)
        return {key: tokens[key] for key in ("input_ids", "attention_mask")}, labels

    return Work(teacher.eval(), Splits(read("train"), read("dev"), read("test")), ss.Classification(), 0.01, 15)


def resnet18(data: Path) -> Work:
    """One photo of each class, so no class is in two splits. `val` has the 500 odd-numbered ones."""
    import timm
    from PIL import Image

    teacher = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    with zipfile.ZipFile(data / "imagenet_sample.zip") as photos:
        pixels = np.stack([np.array(Image.open(io.BytesIO(photos.read(name)))) for name in sorted(photos.namelist())])
    mean, spread = (torch.tensor(teacher.default_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    x, y = ((torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - mean) / spread).contiguous(), torch.arange(len(pixels))
    parts = (y % 2 == 0) & (y % 10 < 6), y % 2 == 1, (y % 2 == 0) & (y % 10 >= 6)
    return Work(teacher, Splits(*((x[rows], y[rows]) for rows in parts)), ss.Classification(), 0.02, 10)


def contexts(lines: list[str], tokenizer, count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """One window of 16 tokens, and the token after it, from each of `count` sentences."""
    chance, length = random.Random(seed), CONTEXT_TOKENS
    long = [ids for ids in tokenizer(chance.sample(lines, 10 * count)).input_ids if len(ids) > length][:count]
    rows = torch.tensor([ids[(start := chance.randrange(len(ids) - length)) : start + length + 1] for ids in long])
    return rows[:, :-1].contiguous(), rows[:, -1].contiguous()


def distilgpt2(data: Path) -> Work:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    teacher, tokenizer = AutoModelForCausalLM.from_pretrained(name).eval(), AutoTokenizer.from_pretrained(name)
    train, test = (
        sorted(set((data / f"conversation_{part}.txt").read_text("utf-8").splitlines())) for part in ("train", "test")
    )
    x, y = contexts(train, tokenizer, 9000, seed=0)
    splits = Splits((x[1000:], y[1000:]), (x[:1000], y[:1000]), contexts(test, tokenizer, 1500, seed=1))
    return Work(teacher, splits, ss.NextWord(top_k=3, tokenizer="gpt2"), 0.015, 15)


PUBLIC_TEACHERS = {"distilbert": distilbert, "resnet18": resnet18, "distilgpt2": distilgpt2}
