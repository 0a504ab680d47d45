import random

import pytest
from rouge_score.rouge_scorer import RougeScorer

from muster.training import rouge


def test_rouge_is_googles():
    chance, scorer = random.Random(0), RougeScorer(["rouge1", "rouge2", "rougeL"])
    for _ in range(200):
        texts = [" ".join(chance.choices(["A", "a,", "b", "c-d", "7", "."], k=chance.randrange(9))) for _ in range(2)]
        theirs = {name: 100 * score.fmeasure for name, score in scorer.score(*texts).items()}
        assert rouge.scores(texts[1:], texts[:1]) == pytest.approx(theirs)
