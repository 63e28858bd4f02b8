import numpy as np
import pytest
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge

import conformae_jax as cj
from conformae_jax.inference.types import completion, kernels


def select_known(graph, step):
    """Gives every `step`th entity two overlapping types: its kind, and its body system."""
    return {label: label.split("_")[:2] for label in graph.entities[::step]}


def test_ridge_regression_and_its_leave_one_out_estimates_match_an_oracle():
    rng = np.random.default_rng(0)
    rows, targets = rng.normal(size=(20, 5)), (rng.random((20, 3)) < 0.4).astype(float)
    gram = np.exp(-np.sum((rows[:, None] - rows) ** 2, axis=2) / 5)
    coefficients, leverages = completion._fit_ridge(gram, sparse.csr_array(targets))
    oracle = KernelRidge(alpha=kernels.RIDGE_PENALTY, kernel="precomputed")
    expected = oracle.fit(gram[1:, 1:], targets[1:]).predict(gram[:1, 1:])[0]
    actual = (gram[0] @ coefficients - leverages[0] * targets[0]) / (1 - leverages[0])
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize("max_landmarks", [2500, 70])
def test_overlapping_types_are_recovered_without_concepts(demo_model, monkeypatch, max_landmarks):
    monkeypatch.setattr(completion, "_MAX_LANDMARKS", max_landmarks)
    baseline = demo_model.replace(roles=None, communities=None, families=None, taxonomy=None)
    known = select_known(demo_model.graph, 4)
    rows = baseline.complete_types(known, top_k=2)
    assert [row.entity for row in rows] == [x for x in demo_model.entities for _ in range(2)]
    assert all((row.probability == 1) == (row.entity in known) for row in rows)
    assert np.mean([row.type in row.entity.split("_") for row in rows]) > 0.9


def test_probabilities_are_calibrated_on_noisy_types(demo_model):
    rng = np.random.default_rng(0)
    is_drug = np.array(["drug" in label for label in demo_model.entities])
    # A drug has each of 30 types with probability 0.6, and any other entity with 0.1.
    truth = rng.random((410, 30)) < np.where(is_drug, 0.6, 0.1)[:, None]
    types = {str(i): 2 * np.flatnonzero(column[::2]) for i, column in enumerate(truth.T)}
    probabilities = np.concatenate(list(completion.estimate_type_probabilities(demo_model, types)))
    assert probabilities[1::2][is_drug[1::2]].mean() == pytest.approx(0.6, abs=0.05)
    assert probabilities[1::2][~is_drug[1::2]].mean() == pytest.approx(0.1, abs=0.02)


def test_one_example_of_each_type_is_enough(demo_model):
    known = {f"heart_{name}_1": name for name in demo_model.graph.types}
    rows = demo_model.complete_types(known, top_k=1)
    assert np.mean([row.type in row.entity for row in rows]) > 0.95


@pytest.mark.parametrize(
    ("known", "top_k", "message"),
    [
        ({"heart_drug_1": "drug", "gut_drug_1": "drug"}, 1, "all 2 have the same"),
        ({"heart_drug_1": "drug", "gut_gene_1": "gene"}, 0, "top_k=0"),
        ({"x": "drug", "y": "gene"}, 1, "gives no type"),
    ],
)
def test_unusable_arguments_raise(demo_model, known, top_k, message):
    with pytest.raises(cj.InputError, match=message):
        demo_model.complete_types(known, top_k=top_k)


def test_the_command_prints_top_k_rows_for_each_entity(conformae, demo_run, write):
    path = write("heart_drug_1\tdrug\ngut_gene_1\t=gene\neye_assay_1\tassay\n")
    output = conformae("types", "--run", demo_run, "--types", path, "--top_k=2")
    header, *rows = (line.split("\t") for line in output.splitlines())
    assert header == ["entity", "type", "probability"]
    assert len(rows) == 2 * 410
    assert ["gut_gene_1", "=gene", "1"] in rows
    assert all(float(x[2]) >= float(y[2]) for x, y in zip(rows[::2], rows[1::2], strict=True))
    assert "'=gene" in conformae("types", "--run", demo_run, "--types", path, "--csv")
