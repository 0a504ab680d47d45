"""Masking secrets in what is recorded. `tests/display/test_report.py` has the rules for logs."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.provenance.redaction import Redactor

redactor = Redactor({"HF_TOKEN": "known-value"})
KEY = "0123456789abcdef" * 2 + "01234567"


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("--hub_token abc --lr 1", "--hub_token '***' --lr 1"),
        ("--db-password=1234567 logger.api_key=abc", "'--db-password=***' 'logger.api_key=***'"),
        (f"--use_wandb {KEY} --revision {KEY}", f"--use_wandb '***' --revision {KEY}"),
        ("-c 'env TOKEN=abc run --secret def'", "-c 'env TOKEN=*** run --secret ***'"),
        ("""--config '{"token": "abc", "n": 1}'""", """--config '{"token": "***", "n": 1}'"""),
        ("--login known-value https://h/x?a=1&sig_token=abc", "--login '***' 'https://h/x?a=1&sig_token=***'"),
        ("-c 'TOKEN=abc torchrun a.py'", "-c 'TOKEN=*** torchrun a.py'"),
        ("--password '$3cret' --auth '*x1' --api-key-2 abc", "--password '***' --auth '***' --api-key-2 '***'"),
        (f"https://{KEY}@host/1 ssh://git@host/a", "https://***@host/1 ssh://git@host/a"),
        ("--pad_token PAD --end_of_conversation_token '</s>' --token '<|im_end|>'", None),
        ("--max_tokens 512 --bytes_per_token 4 --use_auth_token true --input_key text --token --lr", None),
        ("--credentials ./keys/gcp.json --tokenizer gpt2", None),
    ],
)
def test_arguments(typed, stored):
    assert redactor.arguments(shlex.split(typed)) == shlex.split(stored or typed)


@pytest.mark.parametrize(
    ("path", "line", "stored"),
    [
        ("a.py", 'os.environ["HF_TOKEN"] = "abc"', 'os.environ["HF_TOKEN"] = "***"'),
        ("a.py", f"wandb.login(key='{KEY}')", "wandb.login(key='***')"),
        ("a.py", "password: str = 'abc'", "password: str = '***'"),
        ("a.sh", f"export OPENAI_KEY={KEY}; x --token def", "export OPENAI_KEY=***; x --token ***"),
        ("a.yaml", "  secret: abc # why", "  secret: *** # why"),
        ("a.py", 'os.getenv("DB_PW", "abc"), dict(secret=b"abc")', 'os.getenv("DB_PW", "***"), dict(secret=b"***")'),
        ("a.py", 'p.add_argument("--api-key", default="abc")', 'p.add_argument("--api-key", default="***")'),
        ("a.yaml", "  -----BEGIN PRIVATE KEY-----\r\n  abc\r\n  de==\r\nn: 1", "  ***\n  ***\r\n  ***\r\nn: 1"),
        ("a.yaml", "secrets:\n  DB: a b\n  HF: null\nrun: x", "secrets:\n  DB: ***\n  HF: null\nrun: x"),
        ("a.py", 'add_argument("--token", "-t"); names = ["token", "text"]; get("eos_token", "end")', None),
        ("a.py", '{"Authorization": f"Bearer {args.key}"}', None),
        ("a.py", "tokenizer.pad_token = tokenizer.eos_token", None),
        ("a.py", "load(token=args.token, hf_hub_download_kwargs=1, mask_token='MASK')", None),
        ("a.py", 'DEFAULT_PAD_TOKEN = "[PAD]"; TEXT_KEY = "text"', None),
        ("a.sh", 'x --token "$TOKEN" # a token for it', None),
    ],
)
def test_source(path, line, stored):
    assert redactor.source(path, line) == (stored or line)


@given(st.lists(st.sampled_from(["token", "=", ":", " ", "'", '"', "\n", "\r", "--", "abcdef", "known-value"])))
def test_masking_source_keeps_its_lines(parts):
    masked = redactor.source("a.sh", text := "".join(parts))
    assert masked.count("\n") == text.count("\n") and "known-value" not in masked
