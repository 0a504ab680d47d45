"""Masking secrets in what is recorded. `tests/display/test_report.py` has the rules for logs."""

import re
import shlex
import time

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
        ("--max_token 131072 --pool_token mean --sort_key input_ids_length_v2 --s3_key runs/exp_12/model_v2", None),
        ("--comet_key a1b2c3d4-e5f6-a7b8-c9d0 --hub_token 131072", "--comet_key '***' --hub_token '***'"),
        ("https://host:8080/a@v1 docker://ubuntu:22.04/a@sha256", None),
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


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("a.py", 'api_key: str | None = "«»"'),
        ("a.py", 'def f(token: str, name = "x", password: Optional[str] = "«»", secret: str="«»"): ...'),
        ("a.py", 'p.add_argument("--api_key", type=str, required=False, default="«»")'),
        ("a.py", 'add_argument(\n  "-k",\n  "--api_key",\n  help="a key (any)",\n  default="«»",\n)'),
        ("a.py", 'add_argument("--api_key")\nadd_argument("--name", default="x")'),
        ("a.py", 'add_argument("--token", default=os.getenv("X", "«»"))'),
        ("a.py", 'api_key = os.environ.get("X") or "«»"; f(os.getenv("HF_TOKEN") or "«»")'),
        ("a.py", 'f(token=args.token, name=args.name or "x"); token = os.environ.get("X")'),
        ("a.py", 'API_KEY = (\n    "«»"\n    "«»"\n)\n"text"'),
        ("a.py", 'api_key = """«»"""\nsecret = """\n  «»\n  «»\n"""\nif token:\n    "text"'),
        ("a.py", '"https://a/c?sv=1&sig=«abcdefgh%3D»&x=1", "AccountName=a;AccountKey=«ab/cdefgh==»;B=x"'),
        ("a.py", 'run(["x", "--api-key", "«»", "--use_auth_token", "--lr"]); "https://a?token=«»&x=1"'),
        ("a.py", r'password = "«a\"b»"; "pg://«me:a@b»@db/x"'),
        ("a.yaml", "password: \"«it's me»\"\nsecret: '«it»''«s»'"),
        ("a.yaml", "a:\n  - token: >-\n      «»\n\n      «»\n    n: 1\nrun: |\n  x --token «» -n 1"),
        ("a.yaml", "db_password: «ab&cd=e, it's» # why\r\ntoken: null # none\r\nsecret: ${oc.env:A}"),
        ("a.yaml", "run: HF_TOKEN=«» x\nall: {token: «YQ==», n: 1}"),
        ("a.sh", "PASSWORD=«ab&cd» x --token «»&& y pg://«me:ab/cd»@db/x"),
    ],
)
def test_exactly_the_secret_is_masked(path, text):
    """Each secret stands between « and »."""
    whole = text.replace("«»", "made-up").replace("«", "").replace("»", "")
    assert redactor.source(path, whole) == re.sub("«.*?»", "***", text)


def test_a_variable_loses_all_of_its_password():
    assert redactor.variable("DB", "pg://me:ab/cd@db/x") == "pg://***@db/x"
    assert redactor.variable("DB", 'password=ab&cd secret="it\'s" n=1') == 'password=*** secret="***" n=1'
    assert Redactor({"MAX_TOKEN": "131072"}).arguments(["--length", "131072"]) == ["--length", "131072"]


def test_a_printed_list_of_arguments_loses_its_secrets():
    printed = "['--api-key', 'made up', '--use_auth_token', '--pad_token', 'PAD']"
    assert redactor(printed) == printed.replace("made up", "***")


@pytest.mark.parametrize("part", ["token=", 'token="""', "token: ", 'get("token" ', "://a:", "token=('a'", " ", "a_"])
def test_masking_is_quick_on_repetitive_text(part):
    text, began = "key: " + part * (100_000 // len(part)), time.process_time()
    redactor(redactor.source("a.yaml", text))
    assert time.process_time() - began < 5


@given(st.lists(st.sampled_from(["token", "=", ":", " ", "'", '"', "\n", "\r", "--", "abcdef", "known-value"])))
def test_masking_source_keeps_its_lines(parts):
    masked = redactor.source("a.sh", text := "".join(parts))
    assert masked.count("\n") == text.count("\n") and "known-value" not in masked
