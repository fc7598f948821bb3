"""Trains an alternating HighwayLSTM to put the spaces back into English text.

The model reads a sentence without its spaces, and tags each character that ends a word.
"""

import argparse
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from highway_ext import HighwayLSTM

Sentence = tuple[str, ...]  # its words

ALPHABET = 256  # Later code points share these embeddings.
BATCH = 32
LONGEST_WORD = 30
SHORTEST_SENTENCE, LONGEST_SENTENCE = 24, 80  # in characters, without spaces
FEWEST_SENTENCES, MOST_HELD_OUT = 20, 300


class Tagger(nn.Module):
    def __init__(self, hidden: int = 96, layers: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, 32)
        self.lstm = HighwayLSTM(32, hidden, layers, direction="alternating", recurrent_dropout=0.1)
        self.head = nn.Linear(hidden, 1)

    def forward(self, characters: Tensor, lengths: Tensor) -> Tensor:
        """For [steps, batch] characters, the logits that each ends a word."""
        mixed = characters.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        with torch.autocast(characters.device.type, torch.bfloat16, enabled=mixed):
            states, _ = self.lstm(self.embedding(characters), lengths=lengths)
            return self.head(states).squeeze(2).float()


def sentences_of(text: str) -> Iterator[Sentence]:
    """Joins short sentences and cuts long ones. Rules and table borders are not words."""
    words: list[str] = []
    for word in text.split():
        if len(word) <= LONGEST_WORD and any(map(str.isalnum, word)):
            words.append(word)
            if sum(map(len, words)) >= (
                SHORTEST_SENTENCE if word[-1] in ".?!" else LONGEST_SENTENCE
            ):
                yield tuple(words)
                words.clear()


def passages_of(sentence: Sentence) -> set[str]:
    """Every run of characters that is as long as the shortest sentence."""
    text, size = "".join(sentence), SHORTEST_SENTENCE
    return {text[start : start + size] for start in range(len(text) - size + 1)}


def split(text: str) -> tuple[list[Sentence], list[Sentence]]:
    """Returns training and held-out sentences. Texts repeat themselves: these share no passage."""
    sentences = list(dict.fromkeys(sentences_of(text)))
    random.shuffle(sentences)
    held_out = sentences[: min(len(sentences) // 10, MOST_HELD_OUT)]
    reserved = {passage for sentence in held_out for passage in passages_of(sentence)}
    training = [sentence for sentence in sentences if reserved.isdisjoint(passages_of(sentence))]
    if len(training) < FEWEST_SENTENCES:
        raise ValueError(
            f"the text is too short: at least {FEWEST_SENTENCES} distinct sentences are needed "
            f"for training, but it gives {len(training)}"
        )
    return training, held_out


def encode(sentences: list[Sentence], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Returns characters, lengths and tags. Padding and a sentence's obvious end are tagged -1."""
    rows = [torch.tensor([ord(c) % ALPHABET for c in "".join(words)]) for words in sentences]
    characters = pad_sequence(rows)
    tags = torch.full(characters.shape, -1.0)
    for row, words in enumerate(sentences):
        ends = [i == len(word) - 1 for word in words for i in range(len(word))][:-1]
        tags[: len(ends), row] = torch.tensor(ends)
    return characters.to(device), torch.tensor([len(row) for row in rows]), tags.to(device)


def train(model: Tagger, sentences: list[Sentence], steps: int, device: torch.device) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    model.train()
    tokens, start = 0, time.perf_counter()
    for step in range(1, steps + 1):
        characters, lengths, tags = encode(random.choices(sentences, k=BATCH), device)
        scored = tags >= 0
        loss = F.binary_cross_entropy_with_logits(model(characters, lengths)[scored], tags[scored])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        tokens += int(lengths.sum())
        if step % 50 == 0 or step in (1, steps):
            progress = f"step {step:{len(str(steps))}}/{steps}  loss {loss.item():.3f}"
            print(f"{progress}  {tokens / (time.perf_counter() - start):,.0f} tokens/s", flush=True)


@torch.no_grad()
def evaluate(model: Tagger, sentences: list[Sentence], device: torch.device) -> None:
    model.eval()
    characters, lengths, tags = encode(sentences, device)
    found, wanted = (model(characters, lengths) > 0) & (tags >= 0), tags > 0
    f1 = 2 * (found & wanted).sum() / (found.sum() + wanted.sum()).clamp(min=1)
    print(f"held-out F1 {f1.item():.3f}")
    for words, spaces in zip(sentences[:4], found.T.tolist(), strict=False):
        text = "".join(words)
        restored = "".join(c + " " * space for c, space in zip(text, spaces, strict=False))
        print(f"\n  {text}\n  {restored}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text (default: Python's manual)")
    parser.add_argument("--steps", type=int, default=900, help="batches (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps is {args.steps}, but at least 1 is expected")
    random.seed(args.seed)
    torch.manual_seed(random.getrandbits(63))
    try:
        training, held_out = split(
            args.file.read_text("utf-8-sig") if args.file else "\n".join(topics.values())
        )
    except OSError as error:
        sys.exit(f"{args.file}: {error.strerror}")
    except ValueError as error:
        sys.exit(f"{args.file}: {error}")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"training on {len(training):,} sentences, holding out {len(held_out)}, on {device}")
    model = Tagger().to(device)
    train(model, training, args.steps, device)
    evaluate(model, held_out, device)


if __name__ == "__main__":
    main()
