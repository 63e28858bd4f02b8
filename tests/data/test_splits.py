import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from conformae_jax.data.graph import Graph
from conformae_jax.data.options import SplitOptions
from conformae_jax.data.splits import merge_splits, sparsify, split_graph
from conformae_jax.data.statistics import assign_frequency_bins, graph_statistics
from conformae_jax.datasets.loading import load_graph
from conformae_jax.errors import InputError

DENSE = [(f"g{i}", "binds", f"g{j}") for i in range(12) for j in range(i)]


def convert_to_set(triples):
    return set(map(tuple, triples.tolist()))


def collect_vocabulary(triples):
    return {end for s, _, o in triples for end in (s, o)}, {r for _, r, _ in triples}


def build_graph(*splits, entities=9, relations="pqr"):
    arrays = [np.array(split, np.int32).reshape(-1, 3) for split in splits]
    return Graph(tuple(map(str, range(entities))), tuple(relations), *arrays)


@given(
    st.sets(st.tuples(st.integers(0, 8), st.integers(0, 2), st.integers(0, 8)), min_size=1),
    st.integers(0, 9),
)
def test_train_keeps_every_entity_and_relation(rows, seed):
    options = SplitOptions(
        valid_fraction=0.4, test_fraction=0.4, split_seed=seed, keep_mirrors=False
    )
    if any(collect_vocabulary(rows - {row}) == collect_vocabulary(rows) for row in rows):
        graph = split_graph(build_graph(sorted(rows)), options)
        assert sorted(map(tuple, graph.facts.tolist())) == sorted(rows)
        assert collect_vocabulary(convert_to_set(graph.train)) == collect_vocabulary(rows)
        assert len(graph.valid)
    else:
        with pytest.raises(InputError, match="Nothing can be held out"):
            split_graph(build_graph(sorted(rows)), options)


def test_the_seed_decides_the_split():
    tests = [
        convert_to_set(load_graph(DENSE, split=SplitOptions(split_seed=s)).test) for s in (0, 0, 1)
    ]
    assert tests[0] == tests[1] != tests[2]


@pytest.mark.parametrize(("entities", "expected"), [(500, 10_000), (1_000_000, 5_000)])
def test_default_splits_shrink_on_large_graphs(entities, expected):
    triples = np.argwhere(np.ones((400, 1, 400)))
    graph = split_graph(build_graph(triples, entities=entities, relations="r"), SplitOptions())
    assert len(graph.valid) == len(graph.test) == expected


def test_disjoint_edges():
    rows = [(f"a{i}", "r", f"b{i}") for i in range(100)]
    with pytest.raises(InputError, match=r"Nothing can be held out.*`test_fraction=0"):
        load_graph(rows)
    assert len(load_graph(rows, split=SplitOptions(0, 0)).train) == 100


def test_a_relation_that_cannot_be_tested(caplog):
    graph = load_graph(DENSE + [(f"drug{i}", "treats", f"g{i % 3}") for i in range(20)])
    statistics = graph_statistics(graph)
    assert statistics["relations"]["treats"] == {"train": 20, "valid": 0, "test": 0}
    assert statistics["untested_relations"] == ["treats"]
    assert "Not tested: 'treats'" in caplog.text


def test_chosen_relations():
    graph = load_graph("demo", split=SplitOptions(test_relations=("treats",)))
    counts = graph_statistics(graph)["relations"]["treats"]
    assert counts["valid"] == counts["test"] == len(graph.test) == round(sum(counts.values()) / 10)
    assert len(set(graph.valid[:, 1])) == graph.num_relations
    assert len(graph.valid) == pytest.approx(len(graph.facts) / 10, abs=2)
    with pytest.raises(InputError, match="Did you mean 'treats'"):
        load_graph("demo", split=SplitOptions(test_relations=("treat",)))


@pytest.mark.parametrize("keep_mirrors", [False, True, None])
def test_mirrors(keep_mirrors):
    rows = DENSE + [(o, r, s) for s, r, o in DENSE]
    rows += [(f"h{s}", "above", o) for s, _, o in DENSE] + [
        (o, "below", f"h{s}") for s, _, o in DENSE
    ]
    graph = load_graph(rows, split=SplitOptions(keep_mirrors=keep_mirrors))
    statistics = graph_statistics(graph)
    assert statistics["symmetric_relations"] == ["binds"]
    assert statistics["inverse_relations"] == [["above", "below"]]
    assert len(graph.valid) == len(graph.test) == 26
    for leaks in statistics["leaks"].values():
        assert (leaks["mirrored"] == 0) == (leaks["inverse"] == 0) == (keep_mirrors is not False)


def test_partial_inverses_stay_in_one_split():
    rows = [(s, ("father_of", "mother_of")[i % 2], o) for i, (s, _, o) in enumerate(DENSE)]
    graph = load_graph(rows + [(o, "child_of", s) for s, _, o in rows])
    held_out = np.concatenate([graph.valid, graph.test])
    assert len(held_out) > 20
    assert not convert_to_set(held_out[:, ::-2]) & convert_to_set(graph.train[:, ::2])


def test_the_inverse_of_a_test_relation_is_in_neither_test_nor_train():
    rows = DENSE + [(o, "bound_by", s) for s, _, o in DENSE]
    graph = load_graph(rows, split=SplitOptions(test_relations=("binds",)))
    assert [graph.relations[r] for r in graph.test[:, 1]] == ["binds"] * 7
    assert convert_to_set(graph.test[:, ::-2]) <= convert_to_set(graph.valid[:, ::2])


def test_a_validation_split_beside_a_given_test_is_not_grouped():
    given = load_graph(DENSE + [(o, r, s) for s, r, o in DENSE])
    graph = split_graph(
        Graph(given.entities, given.relations, given.train, test=given.test), SplitOptions()
    )
    assert (graph.generated_splits, graph.has_grouped_mirrors) == (("valid",), False)


def test_a_star_is_not_split_unless_a_split_is_requested(caplog):
    rows = [("hub", "r", f"leaf{i}") for i in range(50_000)]
    assert len(load_graph(rows).train) == 50_000
    assert "there are no metrics" in caplog.text
    with pytest.raises(InputError, match="Nothing can be held out"):
        load_graph(rows, split=SplitOptions(test_fraction=0.1))


def test_leaks_are_counted():
    train = [(0, 0, 1), (2, 1, 3), (4, 1, 5), (5, 2, 4)]
    test = [(0, 0, 1), (1, 0, 0), (3, 2, 2), (0, 0, 6)]
    statistics = graph_statistics(build_graph(train, [], test, entities=7))
    assert statistics["num_triples"] == 7
    assert statistics["leaks"]["test"] == {"in_train": 1, "mirrored": 1, "inverse": 1}
    assert statistics["unseen_entities"] == 1
    assert statistics["triples_with_unseen_entity"] == {"valid": 0, "test": 1}
    assert statistics["entity_density"] == pytest.approx(8 / 6)


@pytest.mark.parametrize(
    "options", [{"valid_fraction": 0.2}, {"test_relations": ("binds",)}, {"keep_mirrors": True}]
)
def test_an_option_for_given_splits_is_refused_not_ignored(options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}` does not apply"):
        load_graph(load_graph(DENSE), split=SplitOptions(**options))


def test_sparsify_keeps_nested_subsets_and_every_fact():
    graph = load_graph("demo")
    small, large = sparsify(graph, 0.05, 0), sparsify(graph, 0.5, 0)
    assert len(small.train) == round(0.05 * len(graph.train))
    assert convert_to_set(small.train) < convert_to_set(large.train)
    assert convert_to_set(small.withheld) == convert_to_set(graph.train) - convert_to_set(
        small.train
    )
    with pytest.raises(InputError, match="`train_fraction"):
        sparsify(graph, 0, 0)


def test_merge_splits():
    merged = merge_splits(build_graph([(1, 0, 2)], [(0, 0, 1)], [(1, 0, 2), (3, 0, 1)]))
    assert merged.train.tolist() == merged.facts.tolist() == [[1, 0, 2], [0, 0, 1], [3, 0, 1]]


def test_frequency_bins_put_both_thresholds_in_the_middle():
    train = [(0, relation, o) for relation in range(4) for o in range(relation + 1)]
    labels, bins = assign_frequency_bins(build_graph(train, relations="abcd"), (2, 3))
    assert [labels[index] for index in bins] == ["rare", "medium", "medium", "common"]
