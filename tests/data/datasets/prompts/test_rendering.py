"""Real chat templates, against transformers' `apply_chat_template`, and the check of a rendering against its row."""

import datetime
import json
import types

import pytest
from transformers import AutoTokenizer

from muster import data
from muster.data.build.request import MalformedRow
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

TALK = [user("Yes?"), assistant("Yes."), user("And 2 + 2?"), assistant("It is 4.")]
# Each template, and the token that ends a turn that is not the last.
ENDS = {
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_training": "<|im_end|>",
    "gemma3": "<end_of_turn>",
    "gemma4": "<turn|>",
    "mistral": END,
    "mistral_medium_3_5": END,
    "deepseekv3": "<\uff5cend▁of▁sentence\uff5c>",
    "gptoss": "<|end|>",
    "glm4moe": "<|user|>",
    "smollm2": "<|im_end|>",
}


@pytest.fixture(autouse=True)
def pinned_date(monkeypatch):
    clock = types.SimpleNamespace(now=lambda: datetime.date(2024, 7, 26))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)


def with_template(name):
    tok = small.tokenizer(wraps=True, template=real_template(name))
    tok.add_tokens([*ENDS.values(), "<|return|>", "<|call|>", "<|tool_response>"], special_tokens=True)
    return tok


@pytest.mark.parametrize("name", ENDS)
def test_tokens_and_the_end_of_each_turn(name, tmp_path):
    tok = with_template(name)
    ((ids, text, (first, last)),) = converted(tmp_path, tok, [{"messages": TALK}])
    assert ids == tok.apply_chat_template(TALK)["input_ids"]
    assert first.rstrip().endswith(f"Yes.{ENDS[name]}") and "?" not in first + last
    assert "It is 4." in last and text.endswith(last)


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "gemma4", "mistral_medium_3_5", "gptoss", "glm4moe"])
def test_tool_calls(name, tmp_path):
    tok = with_template(name)
    ((ids, _, (call, answer)),) = converted(tmp_path, tok, [OPENAI])
    assert ids == tok.apply_chat_template(with_call(ARGUMENTS), tools=[tool()])["input_ids"]
    assert "Saint-Brévin" in call and "At ten past six." in answer and "06:10" not in call + answer


@pytest.mark.parametrize(
    ("name", "header"),
    [("gptoss", "<|start|>assistant"), ("qwen3", "<|im_start|>assistant\n")],
    ids=["gptoss", "qwen3"],
)
def test_every_answer_starts_where_its_generation_prompt_ends(name, header, tmp_path):
    thoughtful = with_call(ARGUMENTS, "")
    thoughtful[1] |= {"reasoning_content": "", "reasoning": "I should look."}
    rows = [{"messages": TALK}, {"messages": thoughtful}, {"messages": [*TALK[:2], thoughtful[1]]}]
    results = converted(tmp_path, with_template(name), rows)
    assert all(header + answer in text for _, text, answers in results for answer in answers)
    assert "I should look." in results[2][2][1]


def test_deepseek_takes_arguments_as_text(tmp_path):
    ((_, _, (call, _)),) = converted(tmp_path, with_template("deepseekv3"), [{"messages": with_call(ARGUMENTS)}])
    assert '```json\n{"port": "Saint-Brévin"}\n```' in call


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_earlier_reasoning_may_be_dropped(name, tmp_path):
    chat = [*with_call(ARGUMENTS), user("Sure?"), assistant("Yes.", reasoning_content="I looked.")]
    chat[1]["thinking"] = "I should look."
    tok = with_template(name)
    ((ids, text, (call, _, last)),) = converted(tmp_path, tok, [{"messages": chat}])
    assert ids == tok.apply_chat_template(chat)["input_ids"]
    assert "I should look." not in text and "Saint-Brévin" in call and "I looked." in last


NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
TWICE = CHATML.replace(END, "{{ m.tool_calls[0].function | tojson | tojson if m.tool_calls }}" + END)


@pytest.mark.parametrize(
    ("template", "row", "reason"),
    [
        ("smollm2", {"messages": OPENAI["messages"]}, "drops a tool call"),
        ("smollm2", {"messages": TALK, "tools": [tool()]}, "drops a tool's definition"),
        ("phi3", {"messages": [TALK[0], {"role": "critic", "content": "No."}, TALK[1]]}, "of another role"),
        ("llama3_1", {"messages": [TALK[0], assistant("Yes.", thinking="Hm.")]}, "drops the reasoning"),
        ("deepseekv3", {"messages": [TALK[0], assistant("<think>Hm.</think>Yes.")]}, "drops the reasoning"),
        ("llama3_1", {"messages": with_call(ARGUMENTS, "Let me look.")}, "drops the assistant's message"),
        ("qwen3", {"messages": [TALK[0], assistant(" ")]}, "comes out empty"),
        ("qwen2_5", {"messages": with_call('{"port": "cut off')}, "garbles a tool call's arguments"),
        ("gemma3", {"messages": [user([{"type": "audio"}, {"type": "text", "text": "Hi"}]), TALK[1]]}, "not text"),
        ("qwen3", {"messages": [TALK[0], assistant("Wait.", function_calls='tide(port="A")')]}, "drops a tool call"),
        ("qwen3", {"messages": [TALK[0] | {"functions": [tool()]}, TALK[1]]}, "drops a tool's definition"),
        ("smollm2", {"messages": [*TALK[:3], {"role": "gpt-4", "content": "4."}]}, "has an unknown role"),
        (NO_SYSTEM, {"system": "Yes", "messages": TALK}, "drops the system's message"),
        (CHATML.replace("m.content", "m.content | e"), {"messages": [user("1 < 2?"), TALK[1]]}, "garbles the user's"),
        (TWICE, {"messages": with_call({"port": 'a "b"'}, "")}, "garbles a tool call's arguments"),
    ],
)
def test_a_lost_piece_is_refused_unless_allowed(template, row, reason, tmp_path):
    tok = small.tokenizer(template=template) if "{" in template else with_template(template)
    with pytest.raises(MalformedRow) as caught:
        converted(tmp_path, tok, [row])
    assert reason in caught.value.reason
    assert converted(tmp_path, tok, [row], allow_lossy_template=True)


def test_a_refusal_names_the_row_the_piece_the_template_and_the_flag(tmp_path):
    with_template("smollm2").save_pretrained(tmp_path / "model")
    path = write(tmp_path / "calls.jsonl", [{"messages": TALK}, OPENAI])
    message = r"(?s)calls\.jsonl:2: .*message 2 \(assistant\): 'tide'.*that of .*model.*--allow-lossy-template"
    with pytest.raises(data.DataError, match=message):
        data.prompt_datasets(path, tmp_path / "model")


def test_a_template_that_ends_no_turn_is_named(tmp_path, capsys):
    converted(tmp_path, with_template("qwen3"), [{"messages": TALK}])
    assert "does not learn to stop" not in capsys.readouterr().err
    converted(tmp_path, with_template("glm4moe"), [{"messages": TALK}])
    assert "does not learn to stop" in capsys.readouterr().err


def test_a_name_gives_the_tokens_of_the_object(tmp_path):
    tok = small.from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [user("Count:  1  2\n\n3"), assistant("   4 and 12,345")]  # its tokenizer.json splits these otherwise
    ((ids, _, _),) = converted(tmp_path, tok.name_or_path, [{"messages": chat}])
    assert ids == tok.apply_chat_template(chat)["input_ids"]


def test_the_tool_use_template_and_tokens_that_only_the_config_lists(tmp_path):
    templates = {"default": CHATML, "tool_use": "{{ tools | tojson }}<new>" + CHATML}
    small.tokenizer(template=templates).save_pretrained(tmp_path / "model")
    config = tmp_path / "model" / "tokenizer_config.json"
    added = {"added_tokens_decoder": {"320": {"content": "<new>", "special": True}}}
    config.write_text(json.dumps(json.loads(config.read_text()) | added))
    tok = AutoTokenizer.from_pretrained(tmp_path / "model")
    expected = [tok.apply_chat_template(TALK, tools=tools)["input_ids"] for tools in (None, [tool()])]
    rows = [{"messages": TALK}, {"messages": TALK, "tools": [tool()]}]
    for given in (tok, tmp_path / "model"):
        assert [ids for ids, _, _ in converted(tmp_path, given, rows)] == expected
    ((ids, _, _),) = converted(tmp_path, tmp_path / "model", [{"prompt": "Q<new>", "completion": "A"}])
    assert ids == tok.encode(f"Q<new>A{END}")
