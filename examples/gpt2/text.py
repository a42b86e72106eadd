"""The prompt, the text to fine-tune on, and tokenizers."""

from pathlib import Path

import numpy as np

PROMPT = "The quick brown fox jumps over the lazy"
TEXT = (
    "The quick brown fox jumps over the lazy dog and runs down to the river . "
    "The dog opens one eye , sees nothing worth a chase and goes back to sleep . "
    "At the river the fox meets a heron who has stood in cold water since dawn . "
    "They agree that the morning is fine and that the fish are very late again ."
)


class WordTokenizer:
    """One token per word of TEXT, for the small model."""

    WORDS = tuple(sorted(set(TEXT.split())))

    def encode(self, text):
        return [self.WORDS.index(word) for word in text.split()]

    def decode(self, ids):
        return "".join(" " + self.WORDS[index] for index in ids)


class HubTokenizer:
    def __init__(self, folder):
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
        # From tokenizers 1.0 on, only a compiled tokenizer encodes.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def encode(self, text):
        return list(self._tokenizer.encode(text).ids)

    def decode(self, ids):
        return self._tokenizer.decode(ids)


def batch(tokenizer, step, rows=4, length=16):
    """Windows of TEXT that depend on the step alone, so that a resumed run sees what an unbroken one does."""
    ids = np.array(tokenizer.encode(TEXT), "int64")
    starts = np.random.default_rng(step).integers(0, len(ids), rows)
    return ids.take(starts[:, None] + np.arange(length + 1), mode="wrap")
