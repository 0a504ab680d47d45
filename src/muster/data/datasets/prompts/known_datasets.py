"""Prompt data as it is published: where each of DeepSpeed-Chat's named sets keeps its prompt and its answers.

A reader gives the prompt as step 3 sees it, the text that precedes an answer in steps 1 and 2, and the two answers.
None stands for a field that the row lacks.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

Row = dict[str, Any]


class Exchange(NamedTuple):
    prompt: str | None
    lead: str | None
    chosen: str | None
    rejected: str | None


class PromptSet(NamedTuple):
    columns: tuple[str, ...]
    read: Callable[[Row], Exchange]
    evaluation: tuple[str, ...] = ()  # the names of its split; with none, a tenth of train is held out
    hub: str = ""  # where that is not its name
    file: str = ""  # the one with all rows, where the other configurations repeat them


def _join(*texts: str | None) -> str | None:
    return None if None in texts else "".join(texts)  # type: ignore[arg-type]


def spaced(prompt: str | None, chosen: str | None = None, rejected: str | None = None) -> Exchange:
    return Exchange(_join(" ", prompt), _join(" ", prompt), _join(" ", chosen), _join(" ", rejected))


def _asked(question: str | None, chosen: str | None, rejected: str | None = None) -> Exchange:
    return spaced(_join("Human: ", question, " Assistant:"), chosen, rejected)


def _first(items: Any, field: str = "") -> Any:
    return (items[0][field] if field else items[0]) if items else None


def _as_written(row: Row) -> Exchange:
    return Exchange(row["prompt"], row["prompt"], row["chosen"], row["rejected"])


def _yitingxie(row: Row) -> Exchange:
    return _as_written(row)._replace(prompt=_join(row["prompt"], "Assistant:"))


def _webgpt(row: Row) -> Exchange:
    answers = [row["answer_0"], row["answer_1"]]
    for pattern in (r" [(\[][^)\]\n]*[)\]]", r"[(\[][^)\]\n]*[)\]]"):  # citations
        answers = [answer and re.sub(pattern, "", answer) for answer in answers]
    first_wins = float(row["score_0"]) >= float(row["score_1"])
    return _asked(row["question"]["full_text"], *(answers if first_wins else answers[::-1]))


def _shp(row: Row) -> Exchange:
    answers = [row["human_ref_A"], row["human_ref_B"]]
    return _asked(row["history"], *(answers if int(row["labels"]) == 1 else answers[::-1]))


def _vicuna(row: Row) -> Exchange:
    prompt = (row["prompt"] or "").replace("USER", "Human").replace("ASSISTANT", "Assistant") or None
    return Exchange(prompt, prompt, _join(" ", row["label"] or None), None)


def _miracl(row: Row) -> Exchange:
    return _asked(row["query"], _first(row["positive_passages"], "text"), _first(row["negative_passages"], "text"))


def _mkqa(language: str) -> PromptSet:
    def read(row: Row) -> Exchange:
        return _asked(row["queries"][language], _first(row["answers"][language], "text"))

    return PromptSet(("queries", "answers"), read, hub="apple/mkqa")


_TEST, _VALIDATION = ("test",), ("validation", "dev")
PREFERENCES = ("prompt", "chosen", "rejected")
_PASSAGES = ("query", "positive_passages", "negative_passages")

NAMED = {
    "Dahoas/rm-static": PromptSet(PREFERENCES, _as_written, _TEST),
    "Dahoas/full-hh-rlhf": PromptSet(PREFERENCES, _as_written, _TEST),
    "Dahoas/synthetic-instruct-gptj-pairwise": PromptSet(PREFERENCES, lambda row: _asked(*map(row.get, PREFERENCES))),
    "yitingxie/rlhf-reward-datasets": PromptSet(PREFERENCES, _yitingxie, _TEST),
    "openai/webgpt_comparisons": PromptSet(("question", "answer_0", "answer_1", "score_0", "score_1"), _webgpt),
    "stanfordnlp/SHP": PromptSet(("history", "human_ref_A", "human_ref_B", "labels"), _shp, _VALIDATION),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": PromptSet(("prompt", "label"), _vicuna, _TEST),
    "wangrui6/Zhihu-KOL": PromptSet(
        ("INSTRUCTION", "RESPONSE"), lambda row: _asked(row["INSTRUCTION"], row["RESPONSE"])
    ),
    "Cohere/miracl-zh-queries-22-12": PromptSet(_PASSAGES, _miracl, _VALIDATION),
    "Cohere/miracl-ja-queries-22-12": PromptSet(_PASSAGES, _miracl, _VALIDATION),
    "Hello-SimpleAI/HC3-Chinese": PromptSet(
        ("question", "human_answers"),
        lambda row: _asked(row["question"], _first(row["human_answers"])),
        file="all.jsonl",
    ),
    "mkqa-Chinese": _mkqa("zh_cn"),
    "mkqa-Japanese": _mkqa("ja"),
    "lmqg/qg_jaquad": PromptSet(
        ("question", "sentence"), lambda row: _asked(row["question"], row["sentence"]), _VALIDATION
    ),
    "lmqg/qag_jaquad": PromptSet(
        ("questions", "paragraph"), lambda row: _asked(_first(row["questions"]), row["paragraph"]), _VALIDATION
    ),
}
