import dataclasses

import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.calibration.sampling import corrupt_triples
from conformae_jax.data.triples import is_in
from conformae_jax.inference.audit import Auditor


def replace_facts(model, train):
    """The audit's scores read no embedding, so the model need not train on the errors."""
    return model.replace(graph=dataclasses.replace(model.graph, train=np.array(train, np.int32)))


def test_most_suspects_are_planted_errors_and_are_corrected(quick_model):
    graph, rng = quick_model.graph, np.random.default_rng(0)
    errors, _ = corrupt_triples(rng, graph.train[::25], graph, uniform_fraction=1)
    model = replace_facts(quick_model, np.concatenate([graph.train, errors]))
    suspects = model.audit(top_k=len(errors))
    # One in twenty of the demo's own facts joins two body systems at random.
    assert is_in(model.encode([x[:3] for x in suspects]), errors).mean() > 0.7
    assert [x.score for x in suspects] == sorted(x.score for x in suspects)
    assert not is_in(model.encode([x.correction for x in suspects]), model.graph.facts).any()

    def get_types(triple):
        return triple[0].split("_")[1], triple[1], triple[2].split("_")[1]

    schema = {
        get_types((graph.entities[s], graph.relations[r], graph.entities[o]))
        for s, r, o in graph.train
    }
    misfits = [x for x in suspects if get_types(x) not in schema]
    assert np.mean([x.reasons[0].startswith("concept misfit") for x in misfits]) > 0.9
    # This model is barely trained. A random entity has the right type one time in eight.
    assert np.mean([get_types(x.correction) in schema for x in misfits]) > 0.4
    assert all(
        x.subject == x.correction.subject or x.object == x.correction.object for x in suspects
    )


def test_a_conflict_and_a_self_loop_are_found_with_their_reasons(quick_model):
    """Persons 0 to 199 live in city `200 + person % 10`, and know persons of their city."""
    resides = [(x, 0, 200 + x % 10) for x in range(200)]
    knows = [(x, 1, (x + step) % 200) for x in range(200) for step in (10, 20, 50)]
    graph = cj.Graph(
        tuple(f"e{x}" for x in range(210)),
        ("resides", "knows"),
        np.array([*resides, *knows, (3, 0, 207), (5, 1, 5)]),
    )
    model = quick_model.replace(graph=graph, roles=None)
    suspects = Auditor(model).find_suspects(np.arange(2), 2)
    reasons = {x[:3]: x.reasons for x in suspects}
    assert reasons.keys() == {("e3", "resides", "e207"), ("e5", "knows", "e5")}
    conflict, no_path = reasons["e3", "resides", "e207"]
    assert conflict.startswith("conflict: e3 also has the object e203")
    assert no_path.startswith("no supporting path")


@pytest.mark.parametrize(
    "facts",
    [[(0, 0, 1)], [(0, 0, 0)], [(0, 0, 1), (1, 0, 0)], [(0, 0, x) for x in range(1, 9)]],
    ids=["one fact", "one self loop", "complete", "star"],
)
def test_a_degenerate_graph_is_audited(quick_model, facts):
    graph = cj.Graph(tuple("abcdefghi")[: np.max(facts) + 1], ("r",), np.array(facts))
    suspects = Auditor(quick_model.replace(graph=graph, roles=None)).find_suspects(np.arange(1), 9)
    assert len(suspects) == len(facts)
    assert all(np.isfinite(x.score) and x.reasons for x in suspects)
