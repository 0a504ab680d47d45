"""ROUGE F-scores, as Google's `rouge-score` gives them without stemming."""

import re
from collections import Counter
from collections.abc import Sequence


def scores(summaries: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Return the mean ROUGE-1, ROUGE-2 and ROUGE-L over all pairs, from 0 to 100."""
    pairs = [(_words(summary), _words(reference)) for summary, reference in zip(summaries, references, strict=True)]
    each = {
        "rouge1": [_overlap(*pair, 1) for pair in pairs],
        "rouge2": [_overlap(*pair, 2) for pair in pairs],
        "rougeL": [_f_score(_longest_common(*pair), *map(len, pair)) for pair in pairs],
    }
    return {name: 100 * sum(values) / max(len(values), 1) for name, values in each.items()}


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())  # unlike rouge-score, this keeps non-ASCII letters


def _overlap(one: list[str], other: list[str], size: int) -> float:
    a, b = (Counter(tuple(words[n : n + size]) for n in range(len(words) - size + 1)) for words in (one, other))
    return _f_score((a & b).total(), a.total(), b.total())


def _longest_common(one: list[str], other: list[str]) -> int:
    row = [0] * (len(other) + 1)
    for word in one:
        above, row = row, [0]
        for place, candidate in enumerate(other):
            row.append(above[place] + 1 if word == candidate else max(above[place + 1], row[-1]))
    return row[-1]


def _f_score(shared: int, one: int, other: int) -> float:
    return 2 * shared / (one + other) if shared else 0.0
