"""Chat messages, against transformers' `apply_chat_template`."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from muster import data
from tests.data import small
from tests.data.small import CHATML, cache_folder, prompt_folder, texts  # noqa: F401


def chat(*turns, system=None):
    first = [{"role": "system", "content": system}] if system else []
    return first + [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


CHATS = [
    chat("say yes", "yes"),
    chat("say yes", "<think>easy</think>yes", "and é?", "<think>hm</think>é 2", system="be yes"),
    chat("say no", "no", "again", "no", "thanks", system="be brief"),
]
DROPS_REASONING = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
MOVES_SYSTEM = (
    "{{ bos_token }}{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% for m in messages %}{% if m.role == 'user' %}[{{ system if loop.revindex <= 2 }}|{{ m.content }}]"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)
TAGGED = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}\n  {%- generation -%}\n"
    "{{ m.content }}<|end|>{% endgeneration %}\n{% else %}{{ m.content }}<|end|>{% endif %};{% endfor %}"
)


def prepared(folder, tok, rows=None, split="1,0,0", **options):
    rows = rows or [{"messages": each} for each in CHATS]
    return data.prompt_datasets(prompt_folder(folder, rows, rows), tok, split=split, **options)[0]


def ids(dataset):
    return sorted(item["input_ids"].tolist() for item in dataset)


def applied(tok, chats=CHATS, **options):
    return sorted(tok.apply_chat_template(each, return_dict=True, **options)["input_ids"] for each in chats)


def answers(ending):
    return sorted("".join(m["content"] + ending for m in each if m["role"] == "assistant") for each in CHATS)


@pytest.mark.integration
def test_smollm2(tmp_path):
    tok = small.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    train = prepared(tmp_path, tok.name_or_path, answers_only=True)
    assert ids(train) == applied(tok)
    assert sorted(texts(tok, train, "labels")) == answers("<|im_end|>\n")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHATML, answers("<|end|>\n")),
        (DROPS_REASONING, [each.replace("<think>easy</think>", "") for each in answers("<|end|>\n")]),
        (MOVES_SYSTEM, answers("<|end|>")),
        (TAGGED, answers("<|end|>")),
    ],
    ids=["plain", "drops reasoning", "moves the system prompt", "generation tag"],
)
def test_tokens_and_answers(template, expected, tmp_path):
    tok = small.tokenizer(wraps=True, template=template)
    train = prepared(tmp_path, tok, answers_only=True)
    assert ids(train) == applied(tok)
    assert sorted(texts(tok, train, "labels")) == sorted(expected)
    assert all((item["labels"] == item["input_ids"]).all() for item in prepared(tmp_path, tok))


def test_cut_off_counts_answers_and_not_what_follows_them(tmp_path):
    tok = small.tokenizer(wraps=True, template=CHATML)
    enough = len(applied(tok, [CHATS[2][:-1]])[0])
    longer = sum(len(each) > enough for each in applied(tok, CHATS[:2]))
    assert [prepared(tmp_path, tok, max_seq_len=enough - n).cut_off for n in (0, 1)] == [longer, longer + 1]


def test_phase_3_ends_with_the_generation_prompt(tmp_path):
    tok = small.tokenizer(template=CHATML)
    asked = [CHATS[0][:-1], CHATS[1][:-1], CHATS[2]]
    assert ids(prepared(tmp_path, tok, split="0,0,1", phase=3)) == applied(tok, asked, add_generation_prompt=True)


def test_tools_in_parquet(tmp_path):
    calls = "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}<|end|>"
    tok = small.tokenizer(template="{{ tools | tojson }}" + CHATML.replace("<|end|>", calls))
    messages = [*chat("é?"), {"role": "assistant", "content": None, "tool_calls": [{"name": "é"}]}]
    tools = [{"name": "é"}]
    pq.write_table(pa.Table.from_pylist([{"messages": messages, "tools": tools}]), tmp_path / "a.parquet")
    train, _ = data.prompt_datasets(tmp_path / "a.parquet", tok, split="1")
    assert ids(train) == applied(tok, [messages], tools=tools)


def test_an_edited_template_rebuilds_and_says_so(tmp_path, capsys):
    small.tokenizer(template=CHATML).save_pretrained(tmp_path / "tok")
    prepared(tmp_path / "rows", tmp_path / "tok")
    (tmp_path / "tok" / "chat_template.jinja").write_text("new" + CHATML)
    train = prepared(tmp_path / "rows", tmp_path / "tok")
    assert "the chat template changed" in capsys.readouterr().err
    assert ids(train) == applied(small.tokenizer(template="new" + CHATML))


def test_bad_chats(tmp_path, capsys):
    with pytest.raises(data.DataError, match="has no chat template"):
        prepared(tmp_path, small.tokenizer())
    tok = small.tokenizer(template="{{ raise_exception('too long') if messages[3] is defined else '' }}" + CHATML)
    with pytest.raises(data.DataError, match=r"(?s)train\.json:2: the chat template refuses.*too long"):
        prepared(tmp_path, tok)
    rows = [{"messages": each} for each in (*CHATS, None, chat("alone"), ["text"], 4)] + [{}]
    assert ids(prepared(tmp_path, tok, rows, skip_malformed=True)) == applied(tok, CHATS[:1])
    said = capsys.readouterr().err
    assert "left out 7 rows" in said
    assert "no answer from the assistant: 1" in said
