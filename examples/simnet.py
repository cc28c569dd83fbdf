"""Learns to match texts as SimNet does: each should be nearer to one of its own category than to
one of another. Words and word pairs are the table's keys, so no vocabulary is built.

DATA is a CSV file with the columns `text` and `category`. Every fifth text is held out.
"""

import itertools
import re
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import training
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, relu

import stepwire as sw
import stepwire.torch

DIM, MARGIN, RATE = 64, 0.5, 0.05


class VocabularyBag(nn.Module):
    """Plain PyTorch has to number the keys first."""

    def __init__(self, texts: list[list[str]]) -> None:
        super().__init__()
        self.ids = {key: i for i, key in enumerate(dict.fromkeys(itertools.chain(*texts)))}
        self.bag = nn.EmbeddingBag(len(self.ids), DIM, mode="sum", sparse=True)
        nn.init.normal_(self.bag.weight, std=0.01)

    def forward(self, keys: list[str], offsets: Tensor) -> Tensor:
        sums: Tensor = self.bag(torch.tensor([self.ids[key] for key in keys]), offsets)
        return sums


class SimNet(nn.Module):
    def __init__(self, bag: nn.Module) -> None:
        super().__init__()
        self.bag, self.head = bag, nn.Sequential(nn.Softsign(), nn.Linear(DIM, DIM, bias=False))

    def lead(self, triples: list[list[str]]) -> Tensor:
        """For each query, right text and wrong text in turn: how much nearer the right one is."""
        offsets = torch.tensor([0, *map(len, triples[:-1])]).cumsum(0)
        vectors = self.head(self.bag(list(itertools.chain(*triples)), offsets))
        query, right, wrong = vectors.view(-1, 3, DIM).unbind(1)
        return cosine_similarity(query, right) - cosine_similarity(query, wrong)

    def forward(self, triples: list[list[str]]) -> Tensor:
        return relu(MARGIN - self.lead(triples)).mean()


def keys_of(text: str) -> list[str]:
    words = re.findall(r"\w+", text)
    return words + [f"{first} {second}" for first, second in itertools.pairwise(["", *words, ""])]


def read(path: Path) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig") as file:
        header = next((line for line in file if line.strip()), "").strip()
    names = [name.strip(' "').lower() for name in re.split("[,;\t]", header)]
    if names.count("text") != 1 or names.count("category") != 1:
        raise ValueError(f"the first line must name the columns text and category, not {header!r}")
    separator = max(",;\t", key=header.count)
    table = pd.read_csv(
        path, sep=separator, header=None, dtype="str", na_filter=False, skipinitialspace=True
    )
    table = table.iloc[1:].set_axis(names, axis=1)[["text", "category"]]
    table = table.map(lambda cell: unicodedata.normalize("NFKC", cell).strip().lower())
    table = table[(table != "").any(axis=1)]
    for text in table.text[table.category == ""]:
        raise ValueError(f"the text {text!r} has no category")
    return table


class Matching:
    metric, batch_size, examples_in_item = "right/wrong", 128, 1

    def __init__(self, path: Path) -> None:
        table = read(path).sort_values("category", kind="stable")
        self.texts = [keys_of(text) for text in table.text]
        self.categories, names = pd.factorize(table.category)
        held_out = table.groupby("category").cumcount().to_numpy() % 5 == 4
        self.train, self.test = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        if len(names) < 2 or not len(self.test):
            raise ValueError("it needs two categories, and five texts in one of them")
        self.items = len(self.train)
        print(f"{len(table):,} texts in {len(names)} categories, {self.items:,} for training")

    def build(self, client: sw.Client | None) -> training.Trainer:
        if client is None:
            model = SimNet(VocabularyBag(self.texts))
        else:
            table = client.table("words", DIM, optimizer=sw.Adagrad(RATE))
            model = SimNet(stepwire.torch.EmbeddingBag(table, mode="sum"))
        return model, torch.optim.Adagrad(model.parameters(), lr=RATE)

    def triples(self, queries: training.Indices, random: np.random.Generator) -> list[list[str]]:
        """Each query, with a training text of its category and one of another."""
        ordered, wanted = self.categories[self.train], self.categories[queries]
        first, end = ordered.searchsorted(wanted), ordered.searchsorted(wanted, "right")
        right = random.integers(first, end)
        wrong = (end + random.integers(self.items - (end - first))) % self.items
        chosen = np.stack([queries, self.train[right], self.train[wrong]], axis=1)
        return [self.texts[each] for each in chosen.ravel()]

    def batch(self, chosen: training.Indices, random: np.random.Generator) -> tuple[object]:
        return (self.triples(self.train[chosen], random),)

    def evaluate(self, model: SimNet) -> float:
        """A tie counts as wrong."""
        right = model.lead(self.triples(self.test, np.random.default_rng(0))) > 0
        return float(right.sum() / (~right).sum())


if __name__ == "__main__":
    parser = training.options(__doc__, epochs=3)
    parser.add_argument("data", type=Path, metavar="DATA")
    args = parser.parse_args()
    training.run(training.load(Matching, args.data), args)
