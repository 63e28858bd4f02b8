import importlib
from pathlib import Path

import pytest

from conformae_jax.errors import InputError


def test_an_output_url_is_refused_when_flags_are_parsed(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    options = importlib.import_module("experiments.options")
    with pytest.raises(InputError, match="gs://bucket/results is a URL"):
        options.Output(out="gs://bucket/results", name="umls")
