"""Datasets of prompts and chats, of which `prompts/states.json` has the released version's loader states."""

import json

import tokenizers

from muster import data

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function | tojson }}{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def _chat(number, **answer):
    return [{"role": "user", "content": f"Q{number}"}, {"role": "assistant", "content": "A"} | answer]


CALL = {"function": {"name": "tide", "arguments": '{"port": "Eastby"}'}}
ROWS = {
    "right prompts": lambda n: {"prompt": f"Q{n}", "chosen": "A"},
    "right chats": lambda n: {"messages": _chat(n)},
    "doubled EOS": lambda n: {"prompt": f"Q{n}", "chosen": "A</s>"},
    "arguments as text": lambda n: {"messages": _chat(n, tool_calls=[CALL])},
    "rows that were left out": lambda n: {"messages" if n % 2 else "conversations": _chat(n)},
}


def loader(folder, name, first=0):
    """Return a loader of one case, which is packed if it has tool calls."""
    alphabet = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens(["</s>"])
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": TEMPLATE}))
    (folder / "rows.jsonl").write_text("".join(json.dumps(ROWS[name](n)) + "\n" for n in range(first, first + 20)))
    train, _ = data.prompt_datasets(folder / "rows.jsonl", folder, split="1,0,0", answers_only=True)
    return data.Loader(data.pack(train, 200) if name == "arguments as text" else train, global_batch=2)
