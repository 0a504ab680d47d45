"""Rows of chats for tests, and a way to convert them without starting a build."""

import importlib.util
import json
from pathlib import Path

from muster.data.datasets.prompts import inputs, reading
from muster.data.datasets.prompts.converters import Options
from muster.data.formats import registry
from muster.data.tokenizers import encoders, spec
from tests.data.small import write


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def tool(name="tide", key="port"):
    parameters = {"type": "object", "properties": {key: {"type": "string", "description": "Which one."}}}
    return {"type": "function", "function": {"name": name, "description": "Look it up.", "parameters": parameters}}


def with_call(arguments, content=None, name="tide"):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "abcdefghi", "content": "06:10"}
    return [user("When?"), assistant(content, tool_calls=[call]), result, assistant("At ten past six.")]


ARGUMENTS = {"port": "Saint-Brévin"}
OPENAI = {"messages": with_call(json.dumps(ARGUMENTS)), "tools": [tool()]}


def real_template(name):
    return (Path(importlib.util.find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def converted(path, tokenizer, rows=None, **options):
    """Return the ids, the text and the answers' texts of each output of each row, or the reason it is left out."""
    if rows is not None:
        path = write(path / "rows.jsonl", rows)
    request, _ = reading.request(inputs.find_files(str(path)), spec.find(tokenizer), Options(**options), False)
    converter, encoder, results = request.converter, encoders.load(request.tokenizer), []
    (chunk,) = registry.chunks(request.inputs[0], 1 << 30)
    for _, row in registry.open_reader(chunk, *converter.columns, restore_json=True):
        item, reason = converter.read(row)
        results += [reason] if reason else [_decoded(each, encoder) for each in converter.encode([item], encoder)]
    return results


def _decoded(block, encoder):
    ids, stops = block.tokens.tolist(), block.lengths.cumsum().tolist()
    spans = zip([0, *stops], stops, block.modes, strict=False)
    return ids, encoder.decode(ids), [encoder.decode(ids[start:stop]) for start, stop, mode in spans if mode]
