"""The API reference is generated from docstrings, so each public name must document all that it takes."""

import ast
import inspect
import re
import textwrap

import pytest

from muster import data
from muster.data.corpus.reader import Corpus
from muster.data.datasets.base import Dataset

NAMES = {name: getattr(data, name) for name in data.__all__}
METHODS = {
    f"{owner.__name__}.{name}": method
    for owner in (data.Loader, data.DataError, Corpus, Dataset)
    for name, method in vars(owner).items()
    if inspect.isfunction(method) and not name.startswith("_")
}
PUBLIC = NAMES | METHODS


def section(documented, title):
    """Return the body of one section of a Google-style docstring, or "" if there is no such section."""
    match = re.search(rf"^{title}:\n((?:(?: {{4}}.*)?\n)+)", inspect.getdoc(documented) + "\n", re.MULTILINE)
    return textwrap.dedent(match[1]).strip() if match else ""


@pytest.mark.parametrize("name", PUBLIC)
def test_each_parameter_is_documented_in_order(name):
    parameters = [each for each in inspect.signature(PUBLIC[name]).parameters if each != "self"]
    assert re.findall(r"^(\w+): \S", section(PUBLIC[name], "Args"), re.MULTILINE) == parameters


@pytest.mark.parametrize("name", [name for name in PUBLIC if inspect.isfunction(PUBLIC[name])])
def test_a_result_is_documented(name):
    has_result = inspect.signature(PUBLIC[name]).return_annotation is not None
    assert bool(section(PUBLIC[name], "Returns")) == has_result


@pytest.mark.parametrize("name", NAMES)
def test_each_name_documents_its_errors_and_has_an_example(name):
    assert name == "DataError" or section(NAMES[name], "Raises").startswith("DataError: ")
    example = re.fullmatch(r"```python\n(.+)\n```", section(NAMES[name], "Example"), re.DOTALL)
    assert example and name in example[1]
    ast.parse(example[1])
