"""Each layout of fine-tuning data gives the tokens of the same chat or text written plainly."""

import contextlib
import copy
import json
import operator

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from muster import data
from muster.cli.data import main
from muster.data.build.request import MalformedRow
from muster.data.datasets.prompts import layouts
from muster.data.datasets.prompts.converters import Options, Prompts
from muster.data.tokenizers import spec
from tests.data import small
from tests.data.datasets.prompts.rows import (
    ARGUMENTS,
    OPENAI,
    assistant,
    converted,
    real_template,
    tool,
    user,
    with_call,
)
from tests.data.small import CHATML, END, cache_folder, write  # noqa: F401

pytestmark = pytest.mark.integration

SYSTEM = {"role": "system", "content": "Be brief."}
TALK = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
WORSE = [*TALK[:3], assistant("B2")]


def sharegpt(messages):
    return [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages]


@pytest.fixture(scope="module")
def tok():
    return small.tokenizer(wraps=True, template=CHATML)


@pytest.mark.parametrize(
    ("row", "chat", "answers"),
    [
        ({"conversations": sharegpt(TALK), "system": "Be brief."}, [SYSTEM, *TALK], ["A1", "A2"]),
        ({"messages": sharegpt(TALK)}, TALK, ["A1", "A2"]),
        ({"Messages": json.dumps(TALK)}, TALK, ["A1", "A2"]),
        ({"messages": [{"role": m["from"], "content": m["value"]} for m in sharegpt(TALK)]}, TALK, ["A1", "A2"]),
        ({"messages": [TALK[0], assistant("A1", weight=0), *TALK[2:]]}, TALK, ["A2"]),
        ({"messages": [TALK[0], assistant("A1", weight="0"), *TALK[2:]]}, TALK, ["A2"]),
        ({"messages": [TALK[0], assistant("A1", train=False), TALK[2], assistant("A2", train=True)]}, TALK, ["A2"]),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Q1", "A1"]}}, TALK[:2], ["A1"]),
        ({"prompt": "Q1", "completion": json.dumps(TALK[1:2])}, TALK[:2], ["A1"]),
        ({"prompt": "Q1", "chosen": repr(TALK[:2])}, TALK[:2], ["A1"]),
        ({"messages": [user([{"type": "text", "text": "Q1"}]), assistant(f"A1{END}")]}, TALK[:2], ["A1"]),
        ({"instruction": "Q", "input": "1", "output": "A1"}, [user("Q\n\n1"), TALK[1]], ["A1"]),
        ({"instruction": "Q", "context": "1", "response": "A1"}, [user("Q\n\n1"), TALK[1]], ["A1"]),
        ({"instruction": "Q1", "input": "", "output": "A1", "conversation": "c7"}, TALK[:2], ["A1"]),
        ({"instruction": "Q2", "output": "A2", "history": [["Q1", "A1"]]}, TALK, ["A2"]),
        ({"prompt": TALK[:3], "completion": TALK[3:]}, TALK, ["A2"]),
        ({"prompt": "Q1", "completion": TALK[1:2]}, TALK[:2], ["A1"]),
        ({"prompt": "Q1", "messages": TALK}, TALK, ["A1", "A2"]),
        ({"prompt": [SYSTEM], "completion": TALK[:2]}, [SYSTEM, *TALK[:2]], ["A1"]),
        ({"prompt": [SYSTEM, TALK[0]], "completion": TALK[:2]}, [SYSTEM, *TALK[:2]], ["A1"]),
        ({"instruction": "Q2", "output": TALK[3:], "history": [["Q1", "A1"]]}, TALK, ["A2"]),
        ({"instruction": "", "input": "Q1", "output": TALK[1:2]}, TALK[:2], ["A1"]),
        ({"instruction": "Q1", "input": float("nan"), "output": "A1"}, TALK[:2], ["A1"]),
    ],
)
def test_a_row_with_one_answer(row, chat, answers, tok, tmp_path):
    ((ids, _, trained),) = converted(tmp_path, tok, [row])
    assert ids == tok.apply_chat_template(chat)["input_ids"]
    assert trained == [f"{each}{END}\n" for each in answers]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": TALK[:3], "chosen": TALK[3:], "rejected": WORSE[3:]}, {}),
        ({"chosen": TALK, "rejected": WORSE}, {}),
        ({"prompt": "Q1", "chosen": json.dumps(TALK), "rejected": json.dumps(WORSE)}, {}),
        ({"input": {"messages": TALK[:3]}, "preferred_output": TALK[3:], "non_preferred_output": WORSE[3:]}, {}),
        ({"prompt": "Q1", "chosen": TALK, "rejected": "B2"}, {}),
        ({"prompt": TALK[:3], "chosen": TALK[3:], "rejected": WORSE}, {}),
        ({"messages": TALK, "chosen": "A2", "rejected": "B2"}, {}),
        ({"prompt": "Q1", "chosen": TALK, "rejected": WORSE, "messages": TALK}, {}),
        ({"conversations": sharegpt(TALK[:3]), "chosen": sharegpt(TALK)[3], "rejected": sharegpt(WORSE)[3]}, {}),
        ({"question": "Q2", "chosen": "A2", "rejected": "B2", "history": [["Q1", "A1"]]}, {}),
        (
            {
                side: f"\n\nHuman: Q1\n\nAssistant: A1\n\nHuman: Q2\n\nAssistant: {last}"
                for side, last in (("chosen", "A2"), ("rejected", "B2"))
            },
            {"as_chat": True},
        ),
    ],
)
def test_conversational_preference_pairs(row, options, tok, tmp_path):
    chosen, rejected = converted(tmp_path, tok, [row], phase=2, **options)
    assert [chosen[0], rejected[0]] == tok.apply_chat_template([TALK, WORSE])["input_ids"]
    assert chosen[2] + rejected[2] == [f"A2{END}\n", f"B2{END}\n"]
    ((asked, _, _),) = converted(tmp_path, tok, [row], phase=3, **options)
    assert asked == tok.apply_chat_template(TALK[:3], add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    ("row", "phase"),
    [
        ({"prompt": [*TALK[:2], user("It's } { array(, dtype=object\n")], "completion": TALK[3:]}, 1),
        ({"messages": [{"name": "Ann"} | TALK[0], TALK[1]], "chat_template_kwargs": {"enable_thinking": False}}, 1),
        ({"messages": with_call(ARGUMENTS, ""), "tools": [tool()]}, 1),
        ({"prompt": "Q1", "chosen": TALK, "rejected": WORSE}, 2),
        ({"conversations": sharegpt(TALK[:3]), "chosen": sharegpt(TALK)[3], "rejected": sharegpt(WORSE)[3]}, 2),
    ],
)
def test_messages_that_pandas_or_datasets_wrote_into_a_csv_file(row, phase, tmp_path):
    import datasets
    import pandas as pd

    tok = small.tokenizer(template=real_template("qwen3"))
    pd.DataFrame([row]).to_csv(tmp_path / "pandas.csv", index=False)
    datasets.Dataset.from_list([row]).to_csv(tmp_path / "datasets.csv")
    for name in ("pandas.csv", "datasets.csv"):
        assert converted(tmp_path / name, tok, phase=phase) == converted(tmp_path, tok, [row], phase=phase)


def test_printed_messages_that_are_cut_off_are_not_taken_for_text(tok, tmp_path):
    with pytest.raises(MalformedRow, match="prompt is not a list"):
        converted(tmp_path, tok, [{"prompt": "[{'role': 'user', 'content': array([", "completion": "A"}])


@pytest.mark.parametrize("answer", [TALK, TALK[1]])
def test_an_answer_that_happens_to_be_a_chat_as_json_stays_text(answer, tok, tmp_path):
    ((_, _, trained),) = converted(tmp_path, tok, [{"prompt": "Write a chat:", "completion": json.dumps(answer)}])
    assert trained == [json.dumps(answer) + END]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"chosen": "\n\nHuman: Q\n\nAssistant: ", "rejected": "\n\nHuman: Q\n\nAssistant: No"}, "no chosen"),
        ({"instruction": "Q", "output": " "}, "no chosen"),
        ({"prompt": "Q", "completion": "\n"}, "no chosen"),
        ({"context": TALK[:3], "chosen": TALK[3:], "rejected": WORSE[3:]}, "no prompt"),
    ],
)
def test_a_row_with_a_blank_answer_or_no_question_is_left_out(row, reason, tok, tmp_path):
    assert converted(tmp_path, tok, [row], as_chat=False) == [reason]


def test_a_table_whose_later_rows_have_another_layout(tok, tmp_path):
    rows = [{"instruction": "Q", "output": "A", "messages": chat} for chat in (TALK, None)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert [answers for _, _, answers in converted(tmp_path / "rows.parquet", tok)][1] == [f"A{END}\n"]


def test_a_split_that_gives_the_phase_nothing_is_named(tok, tmp_path, capsys):
    path = write(tmp_path / "pairs.jsonl", [{"chosen": TALK, "rejected": WORSE}])
    data.prompt_datasets(path, tok, split="1,0,0", phase=2)
    assert "gives phase 2 no rows; 0,1,0 gives it all of them" in capsys.readouterr().err


HH = "\n\nHuman: Hi\n\nAssistant:"
FORMATTED = {"prompt": "<s><|start|>Q\n", "completion": f"A{END}\n"}


@pytest.mark.parametrize(
    ("row", "options", "prompt", "answer"),
    [
        ({"prompt": "Q:", "completion": " A"}, {}, "Q:", " A"),
        ({"instruction": "Q", "input": "I", "output": "A"}, {}, "Q\n\nI\n", "A"),
        ({"q": "Q", "input": "I", "a": "A"}, {"columns": ("q", "input", "a")}, "Q\n\nI\n", "A"),
        ({"chosen": f"{HH} I will", "rejected": f"{HH} I won't"}, {}, HH, " I will"),
        ({"chosen": "The sky is blue", "rejected": "The sky is black"}, {}, "The sky is", " blue"),
        ({"prompt": "Q", "chosen": f"A{END}"}, {}, " Q", " A"),
        (FORMATTED, {}, "<|start|>Q\n", "A"),
        (FORMATTED, {"columns": ("prompt", "completion")}, "<|start|>Q\n", "A"),
    ],
)
def test_plain_text_has_one_bos_and_one_eos(row, options, prompt, answer, tmp_path):
    ((_, text, trained),) = converted(tmp_path, small.tokenizer(wraps=True), [row], **options)
    assert (text, trained) == (f"<s>{prompt}{answer}{END}", [answer + END])


def test_tool_calls_in_each_spelling(tmp_path):
    tok, function = small.tokenizer(template=real_template("qwen2_5")), tool()["function"]
    tidy = with_call(ARGUMENTS)
    call = {"name": "tide", "arguments": json.dumps(ARGUMENTS)}
    older = [tidy[0], assistant(None, function_call=call), {"role": "function", "content": "06:10"}, tidy[3]]
    said = {"human": "When?", "function_call": json.dumps(call), "observation": "06:10", "gpt": tidy[3]["content"]}
    rows = [
        OPENAI,
        {"messages": tidy, "tools": json.dumps([tool()])},
        {"messages": older, "functions": [function]},
        {
            "conversations": [{"from": who, "value": text} for who, text in said.items()],
            "tools": json.dumps([function]),
        },
    ]
    expected = tok.apply_chat_template(tidy, tools=[tool()])["input_ids"]
    assert [ids for ids, _, _ in converted(tmp_path, tok, rows)] == [expected] * len(rows)


def test_the_same_rows_give_the_same_tokens_in_every_format(tmp_path):
    import datasets

    tok = small.tokenizer(template=real_template("qwen2_5"))
    rows = [
        {"messages": with_call({key: "x"}, "", name), "tools": [tool(name, key)]}
        for name, key in (("tide", "port"), ("define", "word"))
    ]
    expected = converted(tmp_path, tok, rows)
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "structs.parquet")
    datasets.Dataset(table).save_to_disk(tmp_path / "arrow")
    write(tmp_path / "exported.jsonl", table.to_pylist())
    for name in ("structs.parquet", "arrow", "exported.jsonl"):
        assert converted(tmp_path / name, tok) == expected

    rows[0]["messages"] = with_call({"port": None}, "")  # a null of the row's own is kept
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in rows[0]})
    datasets.Dataset.from_list(rows, features=features).to_parquet(tmp_path / "json.parquet")
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "mixed.parquet")
    expected = converted(tmp_path, tok, rows)
    assert '{"port": null}' in expected[0][1]
    assert converted(tmp_path / "json.parquet", tok) == converted(tmp_path / "mixed.parquet", tok) == expected


def test_integers_and_dates_that_arrow_has_converted(tmp_path):
    tok, rows = small.tokenizer(template=real_template("qwen2_5")), []
    for name, kind, number in (("count", "integer", 5), ("weigh", "number", 2.5)):
        rows.append({"messages": with_call({"n": number, "day": "2024-05-01"}, "", name), "tools": [tool(name, "n")]})
        rows[-1]["tools"][0]["function"]["parameters"]["properties"]["n"]["type"] = kind
    expected = converted(tmp_path, tok, rows)
    pq.write_table(pyarrow.json.read_json(tmp_path / "rows.jsonl"), tmp_path / "rows.parquet")
    assert converted(tmp_path / "rows.parquet", tok) == expected


KEYS = "role content from value tool_calls function function_call name arguments parameters properties type text weight"
WORDS = st.sampled_from(["user", "assistant", "gpt", "function_call", "text", "", "[", "{}", END, "</think>"])
VALUES = st.recursive(
    st.none() | st.integers(0, 1) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.lists(
    st.builds(operator.or_, st.sampled_from(TALK), st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=2)),
    max_size=3,
)


@settings(derandomize=True, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.data(), st.sampled_from([1, 2, 3]), st.booleans())
def test_any_row_gives_text_a_reason_or_a_clear_error(draws, phase, as_chat):
    layout = draws.draw(st.sampled_from(layouts.candidates((), phase)))
    others = draws.draw(st.dictionaries(st.sampled_from(layout.columns()), VALUES | MESSAGES, max_size=2))
    row = dict.fromkeys(layout.columns()) | {name: draws.draw(MESSAGES | WORDS) for name in layout.needed} | others
    tokenizer = spec.null(1)._replace(chat_template=real_template("qwen3"))
    with contextlib.suppress(MalformedRow):
        item, reason = Prompts(tokenizer, Options(phase, as_chat=as_chat), [layout]).read(row)
        assert bool(item) != bool(reason)


def test_a_csv_file_with_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Export of May\n\nInstruction,Input,Output\nQ,,A\nQ,I,\n")
    first, second = converted(tmp_path / "a.csv", small.tokenizer())
    assert (first[1], second) == (f"Q\nA{END}", "no output")


def test_the_layout_unread_columns_and_useless_files_are_named(tok, tmp_path, capsys):
    write(tmp_path / "a.jsonl", [{"messages": TALK, "note": ""}] * 200 + [{"messages": TALK, "source": "web"}])
    write(tmp_path / "b.jsonl", [{"conversations": sharegpt(TALK)}] * 9)
    write(tmp_path / "c.jsonl", [{"messages": [{"role": "Ann", "content": "Hi"}]}])
    assert sum(map(len, data.prompt_datasets(tmp_path, tok, split="1"))) == 210
    said = capsys.readouterr().err
    assert "the layout is messages (messages), through the chat template and ShareGPT (conversations)" in said
    assert "filled columns that are not read: 'source'\n" in said
    assert f"no row of {tmp_path / 'c.jsonl'} can be used" in said
    assert "no answer from the assistant, but from Ann: 1" in said


def test_the_hint_for_pairs_in_unknown_columns_names_three(tok, tmp_path):
    path = tmp_path / "pairs.jsonl"
    path.write_text('{"q": "a", "good": "b", "bad": "c"}\n')
    with pytest.raises(data.DataError) as raised:
        data.prompt_datasets([str(path)], tok, phase=2)
    assert "--columns prompt chosen rejected" in raised.value.hint


def test_as_chat_without_a_template_says_how_to_turn_it_off(tok, tmp_path):
    path = tmp_path / "plain.jsonl"
    path.write_text('{"prompt": "a", "completion": "b"}\n')
    tok = copy.deepcopy(tok)
    tok.chat_template = None
    with pytest.raises(data.DataError, match="has none") as raised:
        data.prompt_datasets([str(path)], tok, as_chat=True)
    assert "--no-as_chat" in raised.value.hint


def test_show_and_info(tok, tmp_path, capsys):
    tok.save_pretrained(tmp_path / "model")
    path = write(tmp_path / "chats.jsonl", [{"messages": TALK}, {"messages": TALK[:2]}, {"messages": TALK[:1]}])
    flags = ["--tokenizer", str(tmp_path / "model"), "--answers-only"]
    assert main(["show", str(path), "1", "2", *flags]) == 0
    shown = capsys.readouterr()
    assert shown.out == f"<|start|>user\nQ1{END}\n<|start|>assistant\n⟦A1{END}\n⟧\n"
    assert "row 2 is left out: no answer from the assistant" in shown.err

    short, long = (len(tok.apply_chat_template(each)["input_ids"]) for each in (TALK[:2], TALK))
    assert main(["info", str(path), *flags, "--max-seq-len", str(short), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["rows"], facts["shortest"], facts["longest"]) == (2, short, long)
    assert facts["limits"] == [{"length": short, "cut": 1, "answers_cut": 1, "left_out": 0}]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_show_says_what_to_do_about_an_unknown_layout(name, tok, tmp_path):
    tok.save_pretrained(tmp_path / "model")
    (tmp_path / name).write_text("q,a\nQ,A\n" if name.endswith("csv") else '{"q": "Q", "a": "A"}\n')
    with pytest.raises(data.DataError, match=r"(?s)not recognized.*'q', 'a'.*--columns"):
        main(["show", str(tmp_path / name), "--tokenizer", str(tmp_path / "model")])
