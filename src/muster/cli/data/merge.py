"""`muster data merge`: concatenate corpora."""

import os
from pathlib import Path

from muster.cli.parser import Parser
from muster.data.corpus import merge
from muster.data.corpus.reader import Corpus, as_output_prefix, prefix_of
from muster.display.console import notice
from muster.errors import UsageError


def main(argv: list[str]) -> int:
    """Merge the corpora, print the new prefix, and return the exit code."""
    example = "  muster data merge a_text_document b_text_document --output-prefix all_text_document"
    parser = Parser("data merge", "Concatenate corpora into one, in the order given.", examples=example)
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="a corpus, or a directory of corpora")
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="DIR",
        help="the same as PREFIX, as Megatron's merge_datasets.py spells it",
    )
    parser.add_argument("--output-prefix", required=True, metavar="P", help="write P.bin and P.idx")
    options = parser.parse_intermixed_args(argv)
    output = prefix_of(as_output_prefix(options.output_prefix))
    names: list[str] = []
    for name in [*options.prefixes, *options.input]:
        if os.path.isdir(name) and not os.path.exists(f"{name}.idx"):
            names += [each for each in map(prefix_of, sorted(Path(name).glob("*.idx"))) if each != output]
        elif name.endswith((".bin", ".idx", ".json")) and prefix_of(name) in names:
            continue  # a shell pattern such as `a*` lists every file of a corpus
        else:
            names.append(prefix_of(name))
    if not names:
        raise UsageError("there is no corpus to merge", hint="name each by the prefix of its .bin and .idx files")
    merged = merge.merge([Corpus(name) for name in names], output)
    count = "1 corpus" if len(names) == 1 else f"{len(names)} corpora"
    notice(f"merged {count}: {len(merged.documents) - 1:,} documents, {len(merged.tokens):,} tokens")
    print(merged.prefix)
    return 0
