"""The datasets that DeepSpeed-Chat knows by name, and how to read a prompt and its answers from a row of each."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from muster.data.build.request import MalformedRow
from muster.data.datasets.prompts.examples import Exchange

Row = dict[str, Any]


class KnownDataset(NamedTuple):
    """Where one known dataset is, and how its rows are read."""

    columns: tuple[str, ...]
    read: Callable[[Row], Exchange]
    evaluation: tuple[str, ...] = ()  # the possible names of its valid split; without one, a tenth of train is held out
    hub: str = ""  # its name on the Hub, if that differs
    file: str = ""  # the file with all rows, if its other files repeat them


def _join(*texts: str | None) -> str | None:
    return None if None in texts else "".join(texts)  # type: ignore[arg-type]


def spaced(prompt: str | None, chosen: str | None = None, rejected: str | None = None) -> Exchange:
    """Return an exchange with a space before each field, as DeepSpeed-Chat writes them."""
    return Exchange(_join(" ", prompt), _join(" ", prompt), _join(" ", chosen), _join(" ", rejected))


def _question_and_answers(question: str | None, chosen: str | None, rejected: str | None = None) -> Exchange:
    return spaced(_join("Human: ", question, " Assistant:"), chosen, rejected)


def _first(items: Any, field: str = "") -> Any:
    return (items[0][field] if field else items[0]) if items else None


def _as_written(row: Row) -> Exchange:
    return Exchange(row["prompt"], row["prompt"], row["chosen"], row["rejected"])


def _yitingxie(row: Row) -> Exchange:
    return _as_written(row)._replace(prompt=_join(row["prompt"], "Assistant:"))


def _webgpt(row: Row) -> Exchange:
    answers = [row["answer_0"], row["answer_1"]]
    for pattern in (r" [(\[][^)\]\n]*[)\]]", r"[(\[][^)\]\n]*[)\]]"):  # these match citations such as [1]
        answers = [answer and re.sub(pattern, "", answer) for answer in answers]
    first_wins = float(row["score_0"]) >= float(row["score_1"])
    return _question_and_answers(row["question"]["full_text"], *(answers if first_wins else answers[::-1]))


def _shp(row: Row) -> Exchange:
    answers = [row["human_ref_A"], row["human_ref_B"]]
    return _question_and_answers(row["history"], *(answers if int(row["labels"]) == 1 else answers[::-1]))


def _vicuna(row: Row) -> Exchange:
    prompt = (row["prompt"] or "").replace("USER", "Human").replace("ASSISTANT", "Assistant") or None
    return Exchange(prompt, prompt, _join(" ", row["label"] or None), None)


def _miracl(row: Row) -> Exchange:
    return _question_and_answers(
        row["query"], _first(row["positive_passages"], "text"), _first(row["negative_passages"], "text")
    )


def _mkqa(language: str) -> KnownDataset:
    def read(row: Row) -> Exchange:
        return _question_and_answers(row["queries"][language], _first(row["answers"][language], "text"))

    return KnownDataset(("queries", "answers"), read, hub="apple/mkqa")


_TEST, _VALIDATION = ("test",), ("validation", "dev")
PREFERENCES = ("prompt", "chosen", "rejected")
_PASSAGES = ("query", "positive_passages", "negative_passages")

KNOWN_DATASETS = {
    "Dahoas/rm-static": KnownDataset(PREFERENCES, _as_written, _TEST),
    "Dahoas/full-hh-rlhf": KnownDataset(PREFERENCES, _as_written, _TEST),
    "Dahoas/synthetic-instruct-gptj-pairwise": KnownDataset(
        PREFERENCES, lambda row: _question_and_answers(*map(row.get, PREFERENCES))
    ),
    "yitingxie/rlhf-reward-datasets": KnownDataset(PREFERENCES, _yitingxie, _TEST),
    "openai/webgpt_comparisons": KnownDataset(("question", "answer_0", "answer_1", "score_0", "score_1"), _webgpt),
    "stanfordnlp/SHP": KnownDataset(("history", "human_ref_A", "human_ref_B", "labels"), _shp, _VALIDATION),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": KnownDataset(("prompt", "label"), _vicuna, _TEST),
    "wangrui6/Zhihu-KOL": KnownDataset(
        ("INSTRUCTION", "RESPONSE"), lambda row: _question_and_answers(row["INSTRUCTION"], row["RESPONSE"])
    ),
    "Cohere/miracl-zh-queries-22-12": KnownDataset(_PASSAGES, _miracl, _VALIDATION),
    "Cohere/miracl-ja-queries-22-12": KnownDataset(_PASSAGES, _miracl, _VALIDATION),
    "Hello-SimpleAI/HC3-Chinese": KnownDataset(
        ("question", "human_answers"),
        lambda row: _question_and_answers(row["question"], _first(row["human_answers"])),
        file="all.jsonl",
    ),
    "mkqa-Chinese": _mkqa("zh_cn"),
    "mkqa-Japanese": _mkqa("ja"),
    "lmqg/qg_jaquad": KnownDataset(
        ("question", "sentence"), lambda row: _question_and_answers(row["question"], row["sentence"]), _VALIDATION
    ),
    "lmqg/qag_jaquad": KnownDataset(
        ("questions", "paragraph"),
        lambda row: _question_and_answers(_first(row["questions"]), row["paragraph"]),
        _VALIDATION,
    ),
}


def read(name: str, row: Row) -> Exchange:
    """Return the exchange in a row of the known dataset `name`."""
    try:
        exchange = KNOWN_DATASETS[name].read(row)
        if not all(isinstance(text, str | None) for text in exchange):
            raise TypeError("a field is not text")
    except (TypeError, LookupError, ValueError, AttributeError) as error:
        raise MalformedRow(f"not a row of {name}", f"{type(error).__name__}: {error}") from None
    return exchange
