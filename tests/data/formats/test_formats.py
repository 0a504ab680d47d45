"""Reading rows from files of every format."""

import csv
import gzip
import io
import json
import pickle
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from muster.data.errors import DataError
from muster.data.formats import csv_parsing, streams
from muster.data.formats import text as text_format
from muster.data.formats.registry import chunks, columns, open_reader
from muster.data.sources.locate import find

TEXTS = ["plain", 'a, b; "c" | d\te', "two\nlines", "", "007", "nan", "café \u2028 😀"]
ROWS = [{"title": f"Title {index}", "text": text} for index, text in enumerate(TEXTS)]
COMPRESS = {"": bytes, ".gz": gzip.compress, ".zst": zstandard.compress}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, content):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def placed(name, required=("title", "text"), optional=(), skip=None, target=1 << 20, format=None):
    (source,) = find([name], format=format)
    cut = pickle.loads(pickle.dumps(chunks(source, target)))
    assert sum(chunk.size for chunk in cut) == source.size
    found = []
    for chunk in cut:
        rows = open_reader(chunk, required, optional, skip)
        found += [(rows.where(mark), row) for mark, row in rows]
        assert rows.bytes_read == chunk.size
    return found


def read(*args, **options):
    return [row for _, row in placed(*args, **options)]


def texts(name, **options):
    return [row["text"] for row in read(name, ["text"], **options)]


def refusal(*args, **options):
    with pytest.raises(DataError) as caught:
        read(*args, **options)
    return caught.value


def as_csv(rows, delimiter=",", **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CLEAN = {
    "a.jsonl": as_lines(ROWS),
    "lines.json": as_lines(ROWS),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": as_csv(ROWS),
    "quoted.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "semicolons.csv": as_csv(ROWS, ";"),
    "pipes.csv": as_csv(ROWS, "|"),
    "tabs.csv": as_csv(ROWS, "\t"),
    "a.tsv": as_csv(ROWS, "\t"),
}
HABITS = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: f"\n \n{text}\n\n",
    "no last newline": lambda text: text.rstrip("\n"),
    "case": lambda text: text.replace("title", "TITLE ").replace("text", "Text"),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("habit", HABITS)
def test_habits_of_saving_change_no_row(name, habit):
    for ending, compress in COMPRESS.items():
        saved = save((name + ending).upper(), compress(HABITS[habit](CLEAN[name]).encode()))
        assert read(saved, target=50) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    "top",
    [
        "Report\n",
        "articles\n\n",
        "Sales report,\n,\n",
        "Report, March 2024\n",
        "Exported:,2024-03-01\n\n",
        "# from the wiki, by a script\n",
        '"Articles; all, of | them"\nSecond title\n',
        "sep=,\n",
    ],
)
def test_the_header_is_found_under_titles(top, delimiter):
    name = save("a.csv", top.replace(",", delimiter) + as_csv(ROWS, delimiter))
    assert columns(find([name])[0]) == ["title", "text"]
    found = placed(name)
    assert [row for _, row in found] == ROWS
    assert found[0][0] == f"a.csv:{top.count(chr(10)) + 2}"


@pytest.mark.parametrize(
    "content",
    [
        "id,text,,\n1,a,,\n,,,\n2,b,,\n",
        "id,text,\n1,a\n2,b\n",
        "id,text\n1,a,\n2,b,\n",
        "id,text,\n1,a,note\n2,b,\n",
        "ID,Text,\n1,a,note\n2,b,note\n",
        ",text\n0,a\n1,b\n",
        'id, text\n1, "a"\n2, b\n',
        "text,2020,cost $\na,1,2\nb,3,4\n",
        "text\na\nb\n",
        "Details,,,Values\nid,text,year,score\n1,a,2,3\n2,b,4,5\n",
        "My articles\n\ntext\na\nb\n",
    ],
)
def test_odd_tables(content):
    assert texts(save("a.csv", content)) == ["a", "b"]


def test_one_column_is_not_cut_at_other_delimiters():
    assert texts(save("a.csv", "text\nfirst; second\nthird; fourth\n")) == ["first; second", "third; fourth"]
    assert refusal(save("b.csv", "text\nfirst, second\nthird, fourth\n"), ["text"]).message.startswith("b.csv:2: wrong")


def test_a_cell_that_spells_the_wanted_name_is_no_header():
    error = refusal(save("a.csv", "kind,body\nimage,a\ntext,b\nimage,c\n"), ["text"])
    assert error.message == "a.csv has no column 'text'"
    assert error.evidence == "its columns: 'kind', 'body'\nline 1 was taken as the header, and ',' as delimiter"


@pytest.mark.parametrize("cells", [['"Hi" she said', '5" nail'], ['"open', "middle", 'close"'], ['"whole"', 'a "b" c']])
def test_tsv_with_stray_quotes(cells):
    cells = ["plain"] * 200 + cells
    assert texts(save("a.tsv", "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells))) == cells


def test_an_unclosed_quote_costs_one_row():
    name = save("a.csv", 'id,text\n1,a\n2,"open\n3,c\n4,"d"\n5,e,f\n6,"open\n7,g\n')
    error = refusal(name, ["text"])
    assert error.message == "a.csv:3: unclosed or stray quote"
    assert "--skip-malformed" in error.hint
    reasons = []
    found = placed(name, ["text"], skip=reasons.append)
    assert [(where, row["text"]) for where, row in found] == [
        ("a.csv:2", "a"),
        ("a.csv:4", "c"),
        ("a.csv:5", "d"),
        ("a.csv:8", "g"),
    ]
    assert reasons == ["unclosed or stray quote", "wrong number of fields", "unclosed or stray quote"]


@pytest.mark.parametrize("seed", range(4))
def test_random_tables_come_back(seed):
    rng = random.Random(seed)
    atoms = ["word", "Text", " ", " ", ",", ";", "\t", "|", '"', "\n", "12", "é", ": "]
    for _ in range(100):
        names = rng.sample(["id", "text", "Title", "first name", "sectionLabel", "answer_0"], rng.randint(2, 5))
        rows = [
            {name: "x" * (name == names[0]) + "".join(rng.choices(atoms, k=rng.randint(0, 6))) for name in names}
            for _ in range(rng.randint(1, 12))
        ]
        content = as_csv(rows, rng.choice(",;\t|"))
        assert read(save("a.csv", content), names) == rows, content
        assert columns(find(["a.csv"])[0]) == names, content


@pytest.mark.parametrize("seed", range(4))
def test_any_cut_gives_each_line_once_with_its_number(seed, monkeypatch):
    rng = random.Random(seed)
    for _ in range(25):
        monkeypatch.setattr(text_format, "_BLOCK", rng.randint(1, 80))
        cells = ["é" * rng.choice([0, 0, 1, 5, 40]) for _ in range(rng.randint(0, 15))]
        ending, target = rng.choice(["\n", "\r\n"]), rng.randint(3, 99)
        for name, spell in ("a.txt", str), ("a.jsonl", lambda text: json.dumps({"text": text})):
            save(name, ending.join(cell and spell(cell) for cell in cells))
            expected = [(f"{name}:{line}", {"text": cell}) for line, cell in enumerate(cells, 1) if cell]
            assert placed(name, ["text"], target=target) == expected


def test_an_array_is_read_through_a_window_of_any_size(monkeypatch):
    rows = [{"text": '😀\\"]},\r\n' * i, "more": [True, None, -1.5e-7, float("-inf"), {"a": []}]} for i in range(9)]
    name = save("a.json", json.dumps(rows, indent=1))
    for size in range(1, 60):
        monkeypatch.setattr(streams, "BLOCK", size)
        assert placed(name, ["text", "more"]) == [(f"a.json:{2 + 12 * i}", row) for i, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "cut', "malformed JSON"),
        (b'{"text": ' + b"9" * 5000 + b"x}", "malformed JSON"),
        (b'"text"', "not a JSON object"),
        (b'{"body": "x"}', "missing column"),
        (b'{"text": "caf\xe9"}', "not UTF-8 text"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"text": ' + b"[" * 200_000, "JSON nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_line(line, reason):
    good = b'{"text": "a", "unused": [NaN, "\\ud83d"]}\n'
    name = save("a.jsonl", good * 30 + b"\n" + line + b"\n" + good)
    error = refusal(name, ["text"], target=500)
    assert error.message == f"a.jsonl:32: {reason}"
    assert "--skip-malformed (skip_malformed=True in Python)" in error.hint
    reasons = []
    assert texts(name, skip=reasons.append) == ["a"] * 31
    assert reasons == [reason]


@pytest.mark.parametrize(
    "content", ['[{"text": "a"},\n{"text": b}]', '[{"text": "a"},\n{"text": "b', '[{"text": "a"},\n']
)
def test_a_broken_array_is_never_skipped(content):
    assert refusal(save("a.json", content), ["text"], skip=[].append).message == "a.json:2: malformed JSON"


def test_names_and_nulls():
    name = save("a.jsonl", '{"text": null, "Text": 1}\n{"TEXT": [1], "Extra": {"a": 2}}\n')
    assert read(name, ["text"], ["extra"]) == [{"text": None, "extra": None}, {"text": [1], "extra": {"a": 2}}]
    assert refusal(name, ["TEXT"]).evidence.splitlines()[0] == "'text', 'Text'"
    assert "more than one column" in refusal(save("a.csv", "text,text\na,b\n"), ["text"]).message


@pytest.mark.parametrize("name", CLEAN)
def test_a_missing_column_is_an_error_even_when_skipping(name):
    error = refusal(save(name, CLEAN[name]), ["body"], skip=[].append)
    assert error.message == f"{name} has no column 'body'"
    assert error.evidence.splitlines()[0] == "its columns: 'title', 'text'"
    assert ("line 1 was taken as the header" in error.evidence) == name.endswith("sv")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.txt"])
def test_an_empty_file_has_no_rows(name):
    assert texts(save(name, "")) == texts(save(name, "\ufeff\r\n")) == []


@pytest.mark.parametrize("name", ["a.jsonl", "pretty.json", "a.csv"])
def test_other_encodings_are_refused_with_the_line(name):
    line = CLEAN[name][: CLEAN[name].index("é")].count("\n") + 1
    assert refusal(save(name, CLEAN[name].encode("cp1252", "replace"))).message.startswith(f"{name}:{line}: ")
    error = refusal(save(name, CLEAN[name].encode("utf-16")), skip=[].append)
    assert error.message == f"{name}:1: this is not UTF-8 text"


@pytest.mark.parametrize("ending", [".gz", ".zst"])
def test_compressed_files_may_be_joined_but_not_cut(ending):
    packed = COMPRESS[ending](as_lines(ROWS).encode())
    assert read(save("a.jsonl" + ending, packed * 3)) == ROWS * 3
    assert read(save("unmarked.jsonl", packed)) == ROWS
    for content in [b"", packed + b"garbage", *(packed + packed[:size] for size in range(2, len(packed), 5))]:
        assert "truncated, damaged" in refusal(save("a.jsonl" + ending, content), skip=[].append).message


def test_a_document_is_a_file():
    assert texts(save("a.md", "\ufeffone\r\n\r\ntwo\r\n"), format="document") == ["one\n\ntwo\n"]


def test_huge_cells_are_read_up_to_the_limit(monkeypatch):
    rows = [{"title": "a", "text": "word, word\n" * 200_000}, {"title": "b", "text": "c"}]
    contents = {"a.csv": as_csv(rows), "a.jsonl": as_lines(rows), "a.json": json.dumps(rows)}
    for name, content in contents.items():
        assert read(save(name, content)) == rows
    monkeypatch.setenv("MUSTER_MAX_ROW_MIB", "1")
    for name, format in [*((name, None) for name in contents), ("a.csv", "document")]:
        assert "longer than the limit" in refusal(name, ["text"], format=format).message


@pytest.mark.parametrize("kind", ["parquet", "file", "stream", "dictionary"])
def test_tables_have_the_same_limit(kind, monkeypatch):
    monkeypatch.setenv("MUSTER_MAX_ROW_MIB", "1")
    under = [letter * 900_000 for letter in "abc"]
    assert texts(save_table(kind, pa.table({"Text": under, "unread": ["d" * (4 << 20)] * 3}))) == under
    for cells, where in [([*under, "é" * 600_000], "row 4"), (["a" * (2 << 20)], "row 1")]:
        error = refusal(save_table(kind, pa.table({"Text": cells})), ["text"])
        assert f"{where}: this row is longer" in error.message and "--max-row-mib" in error.hint


def test_the_limit_counts_bytes_in_every_format(monkeypatch):
    monkeypatch.setenv("MUSTER_MAX_ROW_MIB", "1")
    row = {"title": "a", "text": "中" * 400_000}
    text = json.dumps(row, ensure_ascii=False)
    for name, content in {"a.csv": as_csv([row]), "a.jsonl": text, "a.json": f"[{text}]", "a.txt": text}.items():
        assert "longer than the limit" in refusal(save(name, content), ["text"]).message
    assert "longer than the limit" in refusal("a.txt", ["text"], format="document").message


def test_a_long_string_of_json_lines_comes_in_pieces_that_slice_as_it_does(monkeypatch):
    monkeypatch.setattr("muster.data.formats.json._LONG_LINE", 0)
    monkeypatch.setattr("muster.data.formats.json._PIECE", 7)
    chance = random.Random(0)
    wanted = ["".join(chance.choices('aun0 \\"\n\0é中😀', k=chance.randrange(8, 60))) for _ in range(300)]
    lines = [json.dumps({"n": [1], "text": text}, ensure_ascii=chance.random() < 0.5) for text in wanted]
    bad = ['{"text": "0123456789\\ud83d0123456789"}', '{"text": "0123456789', "[1]"]
    (chunk,), skipped = chunks(find([save("a.jsonl", "\n".join(lines + bad))])[0], 1 << 20), []
    reader = open_reader(chunk, ["text"], skip=skipped.append)
    reader.allow_pieces = True
    for (_, row), text in zip(reader, wanted, strict=True):
        span = slice(chance.randrange(60), chance.randrange(60))
        assert not isinstance(row["text"], str)
        assert (str(row["text"]), len(row["text"]), row["text"][span]) == (text, len(text), text[span])
    assert skipped == ["half of a surrogate pair", "malformed JSON", "not a JSON object"]


def test_blocks_that_bypass_the_csv_parser_change_no_record(monkeypatch):
    chance = random.Random(0)
    for _ in range(3000):
        text = "".join(chance.choices(["a", "bcdé", "\n", "x\n", ",", '"', '""', ',"', '"\n'], k=chance.randrange(40)))
        found = []
        for long_cell in (1000, chance.randrange(1, 9)):
            monkeypatch.setattr(csv_parsing, "_LONG_CELL", long_cell)
            found.append(list(csv_parsing.records(io.StringIO(text), csv_parsing.Dialect(","), "a")))
        assert found[0] == found[1], text
        if not any(record.fault for record in found[0]):
            assert [record.cells for record in found[0]] == list(csv.reader(io.StringIO(text)))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl.gz", "a.csv"])
def test_memory_does_not_grow_with_the_file(name):
    rows = [{"title": "a", "text": "word " * 4000}] * 1000
    spell = {
        "a.json": json.dumps,
        "a.csv": as_csv,
        "a.jsonl.gz": lambda rows: gzip.compress(as_lines(rows).encode(), 1),
    }
    (chunk,) = chunks(find([save(name, spell[name](rows))])[0], 1 << 20)
    assert not chunk.bounded
    tracemalloc.start()
    try:
        assert sum(1 for _ in open_reader(chunk, ["text"])) == 1000
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def save_table(kind, table):
    if kind == "parquet":
        pq.write_table(table, "a.parquet", row_group_size=10)
        return "a.parquet"
    if kind == "dictionary":
        table = table.set_column(0, "Text", table["Text"].dictionary_encode())
    with (pa.ipc.new_file if kind == "file" else pa.ipc.new_stream)("a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=10)
    return "a.arrow"


@pytest.mark.parametrize("kind", ["parquet", "file", "stream", "dictionary"])
def test_tables(kind):
    values = [{"Text": f"row {i}" if i % 7 else None, "a.b": [{"role": "user", "n": i}]} for i in range(95)]
    name = save_table(kind, pa.Table.from_pylist(values))
    (source,) = find([name])
    assert columns(source) == ["Text", "a.b"]
    assert len(chunks(source, 1)) == (1 if kind == "dictionary" else 10)
    expected = [
        (f"{name}, row {number}", {"text": row["Text"], "a.b": row["a.b"], "absent": None})
        for number, row in enumerate(values, 1)
    ]
    for target in 1, 1500, 1 << 20:
        assert placed(name, ["text", "a.b"], ["absent"], target=target) == expected
    assert read(name, [], ["absent"]) == [{"absent": None}] * 95
    assert refusal(name, ["body"]).evidence == "its columns: 'Text', 'a.b'"
    with open(name, "r+b") as file:
        file.truncate(source.size // 2 + 1)
    assert "truncated, damaged" in refusal(name, ["text"]).message
    assert texts(save_table(kind, pa.Table.from_pylist(values).slice(0, 0))) == []


def test_real_samples_match_the_standard_library(real):
    with open(real / "scitldr_validation.csv", newline="", encoding="utf-8") as file:
        assert read(str(real / "scitldr_validation.csv"), ["headline", "title", "text"]) == list(csv.DictReader(file))
