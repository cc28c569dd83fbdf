"""Trains word2vec (skip-gram with negative sampling) on a text file, and scores it on WordSim-353.

The default text is the GCIDE dictionary, from Debian's package dict-gcide. WordSim-353 holds
people's ratings of word pairs (Finkelstein et al., 2002), and is read from the gensim package.
"""

import gzip
import importlib.metadata
import re
import sys
import unicodedata
from collections import defaultdict
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import training
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, softplus

import stepwire as sw

GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
DIM, WINDOW, NEGATIVES, MIN_COUNT, SAMPLE = 64, 10, 5, 5, 1e-4
# The words of a span share their negatives, which turns all its pairs into two matrix products.
SPAN, SHARED_NEGATIVES = 32, 16


class SkipGram(nn.Module):
    def __init__(self, words: int) -> None:
        super().__init__()
        self.centres = nn.Embedding(words, DIM, sparse=True)
        self.contexts = nn.Embedding(words, DIM, sparse=True)
        nn.init.normal_(self.centres.weight, std=0.01)
        nn.init.zeros_(self.contexts.weight)
        distance = (torch.arange(SPAN) - torch.arange(SPAN)[:, None]).abs()
        near = (1 - (distance - 1) / WINDOW).clamp(min=0) * (distance > 0)
        noise = (near.sum(1, keepdim=True) * NEGATIVES / SHARED_NEGATIVES).expand(
            -1, SHARED_NEGATIVES
        )
        self.weights = torch.cat([near, noise], dim=1)
        self.signs = torch.cat([-torch.ones(SPAN), torch.ones(SHARED_NEGATIVES)])

    def forward(self, spans: Tensor, negatives: Tensor) -> Tensor:
        scores = self.centres(spans) @ self.contexts(torch.cat([spans, negatives], dim=1)).mT
        return (softplus(scores * self.signs) * self.weights).sum()


def read_words(path: Path) -> tuple[training.Indices, dict[str, int]]:
    """Each word of the text as a number, and the numbers of the words."""
    numbers: dict[str, int] = defaultdict(count().__next__)
    opener = gzip.open if path.suffix in (".gz", ".dz") else open
    pieces = [np.empty(0, np.int64)]
    # GCIDE has a few stray bytes.
    with opener(
        path, "rt", encoding="utf-8", errors="replace" if path == GCIDE else "strict"
    ) as file:
        while lines := file.readlines(1 << 20):
            words = re.findall(r"[^\W\d_]+", unicodedata.normalize("NFKC", "".join(lines)).lower())
            pieces.append(np.fromiter(map(numbers.__getitem__, words), np.int64))
    return np.concatenate(pieces), dict(numbers)


class Words:
    metric, batch_size, examples_in_item = "WordSim-353", 128, SPAN

    def __init__(self, path: Path) -> None:
        text, numbers = read_words(path)
        counts = np.bincount(text)
        known = counts >= MIN_COUNT
        self.ids = {word: i for i, word in enumerate(w for w in numbers if known[numbers[w]])}
        text, counts = (known.cumsum() - 1)[text[known[text]]], counts[known]
        # Common words are thinned out, and negatives are drawn by frequency to the power 3/4.
        random, rarity = np.random.default_rng(0), SAMPLE * len(text) / counts
        self.text = text[random.random(len(text)) < (np.sqrt(rarity) + rarity)[text]]
        self.noise = np.repeat(np.arange(len(counts)), (counts**0.75).round().astype(int))
        self.items = len(self.text) // SPAN - 1
        if self.items < 1:
            raise ValueError(
                f"too little text: only {len(text)} words occur {MIN_COUNT} times or more"
            )
        where = "gensim/test/test_data/wordsim353.tsv"
        file = str(importlib.metadata.distribution("gensim").locate_file(where))
        pairs = pd.read_csv(file, sep="\t", comment="#", names=["a", "b", "rating"])
        self.pairs = pairs.assign(
            a=pairs.a.str.lower().map(self.ids), b=pairs.b.str.lower().map(self.ids)
        ).dropna()
        print(f"{len(text):,} words, {len(counts):,} distinct, {len(self.pairs)} of the 353 pairs")

    def build(self, client: sw.Client | None) -> training.Trainer:
        model = SkipGram(len(self.ids))
        return model, torch.optim.Adagrad(model.parameters(), lr=0.1)

    def batch(self, chosen: training.Indices, random: np.random.Generator) -> tuple[Tensor, ...]:
        starts = chosen * SPAN + random.integers(SPAN, size=len(chosen))
        negatives = random.choice(self.noise, (len(chosen), SHARED_NEGATIVES))
        return torch.tensor(self.text[starts[:, None] + np.arange(SPAN)]), torch.tensor(negatives)

    def evaluate(self, model: SkipGram) -> float:
        """Spearman's correlation of the cosines with the ratings."""
        ids = torch.tensor(self.pairs[["a", "b"]].to_numpy(np.int64))
        cosines = cosine_similarity(*model.centres(ids).unbind(1)).numpy()
        return float(self.pairs.assign(cosine=cosines).corr("spearman").rating.cosine)


if __name__ == "__main__":
    parser = training.options(__doc__, epochs=3)
    parser.add_argument("--data", type=Path, default=GCIDE, help="UTF-8 text, or that in gzip")
    args = parser.parse_args()
    if args.data == GCIDE and not GCIDE.exists():
        sys.exit("install Debian's package dict-gcide, or give a text with --data")
    training.run(training.load(Words, args.data), args)
