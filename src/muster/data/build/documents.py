"""`data.prepare`: tokenize plain documents, as Megatron's `preprocess_data.py` does."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from muster.data.build import builder, pool
from muster.data.build.request import BuildRequest, not_text_error
from muster.data.corpus.reader import Corpus, as_output_prefix
from muster.data.corpus.writer import DocumentBlock
from muster.data.errors import DataError, require
from muster.data.formats import base
from muster.data.sources import locate
from muster.data.text_pieces import Text
from muster.data.tokenizers import spec
from muster.data.tokenizers.encoders import Encoder, with_affixes

_COLUMN_HINT = "choose the text column with --json-keys (key= in Python)"


def prepare(
    inputs: locate.Paths,
    tokenizer: Any,
    *,
    key: str = "text",
    append_eod: bool = True,
    eod_token: str | None = None,
    add_special_tokens: bool = False,
    format: str | None = None,
    skip_malformed: bool = False,
    output_prefix: str | os.PathLike[str] | None = None,
) -> Corpus:
    """Tokenize files into a corpus, or reuse the corpus if that has already been done.

    Call this on every rank. One process does the work while the others wait, without a barrier that could time out. An
    interrupted call resumes where it stopped. The corpus is rebuilt when the content of an input file, the tokenizer or
    an option changes.

    Args:
        inputs: One input or a list of them. Each is a file, a glob pattern, a directory, a URL or a dataset on the
            Hugging Face Hub. Add `:SPLIT` to choose a split other than `train`.
        tokenizer: The name of a model on the Hub, the path of a tokenizer's directory or file, or a tokenizer object
            from `transformers` or `tokenizers`.
        key: The column that holds the text.
        append_eod: Whether to end each document with the end-of-document (EOD) token.
        eod_token: The text of the EOD token. By default it is the tokenizer's EOS token.
        add_special_tokens: Whether to add the tokenizer's own special tokens, such as BOS and EOS, to each text.
        format: The format of the files: `jsonl`, `json`, `csv`, `tsv`, `parquet`, `arrow`, `text` (a document on each
            line) or `document` (a document in each file). By default, each file's extension decides.
        skip_malformed: Whether to skip and count malformed rows instead of raising an error.
        output_prefix: Write the corpus to `{output_prefix}_{key}_document.bin` and `.idx`, as Megatron names them. It
            may be a URL, such as `s3://bucket/web`. By default the corpus goes into the cache, `$MUSTER_CACHE`.

    Returns:
        The corpus, as `data.open` returns it. `corpus.dropped` counts the rows that were left out, by reason.

    Raises:
        DataError: An input or the tokenizer cannot be read, a row is malformed, no row has any text, or the output
            cannot be written.

    Example:
        ```python
        from muster import data

        corpus = data.prepare(["web/*.jsonl"], tokenizer="openai-community/gpt2")
        print(len(corpus), corpus[0])
        ```
    """
    if not isinstance(key, str):
        raise DataError(f"key must be the name of one column, not {key!r}", hint="call prepare once for each column")
    found = locate.find(inputs, format=format)
    documents = Documents((key,), bool(append_eod), bool(add_special_tokens))
    (corpus,) = documents.prepare(found, spec.find(tokenizer), eod_token, bool(skip_malformed), output_prefix)
    return corpus


class Documents(NamedTuple):
    """The `Converter` for plain documents. Its field names are part of the cache key."""

    outputs: tuple[str, ...]  # the columns to tokenize, each into its own corpus
    append_eod: bool
    add_special_tokens: bool
    sentences: str = ""  # the language, if documents are to be split into sentences
    keep_newlines: bool = False

    def prepare(
        self,
        inputs: list[base.Source],
        tokenizer: spec.Spec,
        eod_token: str | None,
        skip_malformed: bool,
        output_prefix: str | os.PathLike[str] | None,
        parallelism: pool.Parallelism = pool.SINGLE_PROCESS,
    ) -> list[Corpus]:
        """Return a corpus for each column, named as Megatron names it, building those that are missing."""
        level = "sentence" if self.sentences else "document"
        stem = output_prefix and as_output_prefix(output_prefix)
        prefixes = [f"{stem}_{key.replace(os.sep, '_')}_{level}" for key in self.outputs] if stem else []
        tokenizer = tokenizer.configured(eos_token=eod_token) if eod_token else tokenizer
        request = BuildRequest(inputs, tokenizer, self, skip_malformed, _COLUMN_HINT, allow_pieces=not self.sentences)
        return builder.open_or_build(request, prefixes, parallelism)

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        return self.outputs, ()

    def settings(self) -> dict[str, Any]:
        settings = self._asdict()
        return {"keys": list(settings.pop("outputs")), **settings}

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        """Return the texts of each column's document, and the reason if a column is empty."""
        documents = [self._sequences(key, row[key]) for key in self.outputs]
        empty = [key for key, document in zip(self.outputs, documents, strict=True) if not document]
        return documents, f"empty {empty[0]}" if empty else ""

    def _sequences(self, key: str, value: Any) -> Sequence[Text]:
        if isinstance(value, Text):
            if self.sentences:
                return _sentences(str(value), self.sentences, self.keep_newlines)
            return [value] if value else []
        if value is None or (isinstance(value, list) and all(isinstance(each, str) for each in value)):
            return [each for each in value or () if each]
        raise not_text_error(key, value)

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[DocumentBlock]:
        return [
            self._encode_documents([item[output] for item in items], encoder) for output in range(len(self.outputs))
        ]

    def _encode_documents(self, documents: list[Sequence[Text]], encoder: Encoder) -> DocumentBlock:
        tokens, lengths = encoder.encode([text for document in documents for text in document])
        owners = np.repeat(np.arange(len(documents)), [len(document) for document in documents])[lengths > 0]
        lengths = lengths[lengths > 0]
        if self.add_special_tokens:
            tokens, lengths = with_affixes((tokens, lengths), encoder.affixes)
        sizes = np.bincount(owners, minlength=len(documents))
        if self.append_eod:
            last = np.cumsum(sizes)[sizes > 0] - 1
            tokens = np.insert(tokens, np.cumsum(lengths)[last], _eod(encoder))
            lengths[last] += 1
        return DocumentBlock(tokens, lengths, sizes, lengths[:0])


def _eod(encoder: Encoder) -> int:
    if (eod := encoder.special_id("eos_token")) is None:
        named = encoder.spec.config.get("eos_token")
        raise DataError(
            f"the tokenizer {encoder.spec.name} has no " + (f"token {named!r}" if named else "end-of-text token"),
            hint="name the token that ends a document with --eod-token (eod_token= in Python), or do not append one",
        )
    return eod


def _sentences(text: str, language: str, keep_newlines: bool) -> list[str]:
    spans = list(_splitter(language).span_tokenize(text))
    if keep_newlines and spans:
        stops = [*(start for start, _ in spans[1:]), spans[-1][1]]
        return [text[start:stop] for (start, _), stop in zip(spans, stops, strict=True)]
    return [text[start:stop] for start, stop in spans]


@functools.cache
def _splitter(language: str) -> Any:
    try:
        return require("nltk.tokenize").PunktTokenizer(language)
    except (DataError, LookupError, AttributeError):
        raise DataError(
            f"--split-sentences needs NLTK 3.9 or later, with its model for {language}",
            hint="pip install nltk && python -m nltk.downloader punkt_tab",
        ) from None
