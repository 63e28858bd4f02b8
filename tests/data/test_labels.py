import pytest

from conformae_jax.data.labels import Vocabulary
from conformae_jax.data.options import DEFAULT_DIALECT
from conformae_jax.errors import InputError
from conformae_jax.io.annotations import read_types
from conformae_jax.io.encoding import extend_graph
from conformae_jax.io.indexing import read_graph

LABEL = "Zoë Smith"
CONFUSABLES = {
    "no-break space": "Zoë\xa0Smith",
    "zero-width space": "Zoë Smith\u200b",
    "full-width letter": "Ｚoë Smith",
    "colour codes": "\x1b[32mZoë Smith\x1b[0m",
}


@pytest.fixture(params=CONFUSABLES.values(), ids=CONFUSABLES.keys())
def confusable(request):
    return request.param


def test_confusable_entities_stay_distinct_with_a_warning(confusable, caplog):
    graph = read_graph([(LABEL, "knows", confusable)], DEFAULT_DIALECT)
    assert set(graph.entities) == {LABEL, confusable}
    assert ascii(confusable) in caplog.text


def test_canonically_equivalent_spellings_are_one_entity():
    decomposed = "Zoe\u0308 Smith"
    graph = read_graph([(LABEL, "knows", "a"), (decomposed, "knows", "e\u0301")], DEFAULT_DIALECT)
    assert graph.entities == (LABEL, "a", "e\u0301")
    assert Vocabulary(graph.entities).ids([decomposed, "é"]).tolist() == [0, 2]
    assert extend_graph(graph, [(decomposed, "knows", "é")]).entities == graph.entities
    assert read_types({decomposed: "person"}, graph.entities)["person"].tolist() == [0]


def test_letter_case_warns_only_for_relations_and_types(caplog):
    graph = read_graph([("Paris", "near", "paris"), ("Zoë", "near", "Zoe")], DEFAULT_DIALECT)
    assert not caplog.text
    extend_graph(graph, [("Paris", "Near", "Zoë")])
    assert "'near' and 'Near'" in caplog.text
    assert len(read_types({"Paris": "city", "paris": "city."}, graph.entities)) == 2
    assert "'city' and 'city.'" in caplog.text


def test_an_unknown_confusable_label_is_escaped(confusable):
    with pytest.raises(InputError) as error:
        Vocabulary(("Zoe", LABEL)).ids([confusable])
    assert ascii(confusable) in str(error.value)
    assert ascii(LABEL) in str(error.value)
