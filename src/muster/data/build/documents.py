"""Plain documents, as Megatron's `preprocess_data.py` stores them."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from muster.data.build import builder, pool
from muster.data.build.request import Task, not_text
from muster.data.corpus.reader import Corpus, as_output_prefix
from muster.data.corpus.writer import Batch
from muster.data.errors import DataError, need
from muster.data.formats import base
from muster.data.sources import locate
from muster.data.tokenizers import spec
from muster.data.tokenizers.encoders import Encoder, with_affixes

_NAMING = "name the column of text with --json-keys (key=)"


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
    """Tokenise the column `key` of `inputs`, unless that has been done. Call it on every rank: one does the work."""
    if not isinstance(key, str):
        raise DataError(f"key is the name of one column, not {key!r}", hint="call prepare once for each")
    found = locate.find(inputs, format=format)
    documents = Documents((key,), bool(append_eod), bool(add_special_tokens))
    (corpus,) = documents.prepare(found, spec.find(tokenizer), eod_token, bool(skip_malformed), output_prefix)
    return corpus


class Documents(NamedTuple):
    streams: tuple[str, ...]  # the columns
    append_eod: bool
    add_special_tokens: bool
    sentences: str = ""  # the language, if documents are to be split into them
    keep_newlines: bool = False

    def prepare(
        self,
        inputs: list[base.Source],
        tokenizer: spec.Spec,
        eod_token: str | None,
        skip_malformed: bool,
        output_prefix: str | os.PathLike[str] | None,
        share: pool.Share = pool.ALONE,
    ) -> list[Corpus]:
        level = "sentence" if self.sentences else "document"
        base = output_prefix and as_output_prefix(output_prefix)
        prefixes = [f"{base}_{key.replace(os.sep, '_')}_{level}" for key in self.streams] if base else []
        tokenizer = tokenizer.configured(eos_token=eod_token) if eod_token else tokenizer
        return builder.corpora(Task(inputs, tokenizer, self, skip_malformed, _NAMING), prefixes, share)

    @property
    def columns(self) -> tuple[Sequence[str], Sequence[str]]:
        return self.streams, ()

    def settings(self) -> dict[str, Any]:
        settings = self._asdict()
        return {"keys": list(settings.pop("streams")), **settings}

    def read(self, row: dict[str, Any]) -> tuple[Any, str]:
        documents = [self._sequences(key, row[key]) for key in self.streams]
        empty = [key for key, document in zip(self.streams, documents, strict=True) if not document]
        return documents, f"empty {empty[0]}" if empty else ""

    def _sequences(self, key: str, value: Any) -> list[str]:
        if isinstance(value, str):
            return _sentences(value, self.sentences, self.keep_newlines) if self.sentences else [value] * bool(value)
        if value is None or (isinstance(value, list) and all(isinstance(each, str) for each in value)):
            return [each for each in value or () if each]
        raise not_text(key, value)

    def encode(self, items: list[Any], encoder: Encoder) -> Sequence[Batch]:
        return [self._batch([item[stream] for item in items], encoder) for stream in range(len(self.streams))]

    def _batch(self, documents: list[list[str]], encoder: Encoder) -> Batch:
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
        return Batch(tokens, lengths, sizes, lengths[:0])


def _eod(encoder: Encoder) -> int:
    if (eod := encoder.special_id("eos_token")) is None:
        named = encoder.spec.config.get("eos_token")
        raise DataError(
            f"the tokenizer {encoder.spec.name} has no " + (f"token {named!r}" if named else "end-of-text token"),
            hint="name the token that ends a document with --eod-token (eod_token=), or append none",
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
        return need("nltk.tokenize").PunktTokenizer(language)
    except (DataError, LookupError, AttributeError):
        raise DataError(
            f"--split-sentences needs NLTK 3.9 or later, with its model for {language}",
            hint="pip install nltk && python -m nltk.downloader punkt_tab",
        ) from None
