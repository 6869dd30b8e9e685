"""Train a next-word model on a text file with a sentence on each line, compress it, and roll it out as `keyboard`."""

from collections import Counter
from pathlib import Path

import click
import torch
from tokens import SPECIAL, TOKENIZER, UNKNOWN, WINDOW, encode, split
from torch import Tensor, nn

import shrinkship as ss
from shrinkship.keys import load_key

WORDS, WIDTH = 8000, 192
TIERS = [ss.Tier("entry", max_drop=0.03), ss.Tier("flagship", min_ram_mb=6000, max_drop=0.01)]


class Teacher(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, WIDTH)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, words)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.gru(self.embed(tokens))[0][:, -1])


def windows(sentences: list[list[str]], vocabulary: list[str]) -> tuple[Tensor, Tensor]:
    """The inputs and labels: each known word is a label, and the WINDOW tokens before it are its input."""
    numbers = {word: number for number, word in enumerate(vocabulary)}
    rows = torch.tensor([token for words in sentences for token in encode(words, numbers)]).unfold(0, WINDOW + 1, 1)
    rows = rows[rows[:, -1] > UNKNOWN]
    return rows[:, :-1], rows[:, -1]


def train_teacher(x: Tensor, y: Tensor, words: int, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    model = Teacher(words)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(y)).split(512)]
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    with click.progressbar(batches, label="Training the teacher") as steps:
        for rows in steps:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
            schedule.step()
    return model


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--data", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=True)
@click.option("--url", envvar="SHRINKSHIP_URL", required=True)
@click.option("--token", envvar="SHRINKSHIP_TOKEN", required=True)
@click.option("--signing-key", envvar="SHRINKSHIP_SIGNING_KEY", required=True, help="Its file, or its text.")
@click.option("--epochs", type=click.IntRange(1), default=1)
@click.option("--minutes", default=10.0)
@click.option("--lines", type=click.IntRange(1), help="Use only this many lines, for a quick look.")
def main(data: Path, url: str, token: str, signing_key: str, epochs: int, minutes: float, lines: int | None) -> None:
    client = ss.Client(url, token)
    load_key(signing_key)  # so that a wrong one fails before the training
    sentences = list(filter(None, map(split, data.read_text("utf-8-sig").splitlines()[:lines])))
    if len(sentences) < 100:
        raise click.ClickException(f"{data} has {len(sentences)} sentences, one to a line, and needs at least 100")
    val_size = min(len(sentences) // 10, 2000)
    counts = Counter(word for words in sentences[:-val_size] for word in words)
    vocabulary = SPECIAL + [word for word, _ in counts.most_common(WORDS - len(SPECIAL))]
    train, val = windows(sentences[:-val_size], vocabulary), windows(sentences[-val_size:], vocabulary)
    family = ss.compress(
        train_teacher(*train, len(vocabulary), epochs),
        train=train,
        val=val,
        task=ss.NextWord(top_k=3, vocabulary=vocabulary, tokenizer=TOKENIZER),
        tiers=TIERS,
        max_minutes=minutes,
    )
    print(family.summary())
    family.save("out")
    family.report("out/report.html")
    client.rollout("keyboard", client.publish("keyboard", family, signing_key=signing_key))


if __name__ == "__main__":
    main()
