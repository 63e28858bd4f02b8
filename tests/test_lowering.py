"""Checks the programs that are lowered for a GPU or TPU, which results on a CPU cannot show."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import conformae_jax as cj
from conformae_jax.backend import Optimization
from conformae_jax.clustering.kmeans import fit_kmeans
from conformae_jax.concepts.prior import PriorScores
from conformae_jax.concepts.prior.sources import build_graph_statistics
from conformae_jax.config.settings import PRIOR_PARTS
from conformae_jax.data.edges import build_edges
from conformae_jax.evaluation import ranking
from conformae_jax.inference import explanation, prediction
from conformae_jax.ops import batching
from conformae_jax.reranking import fitting, paths
from conformae_jax.reranking.associations import AssociationStatistics
from conformae_jax.reranking.attributes.matcher import Matcher
from conformae_jax.reranking.attributes.statistics import AttributeStatistics
from conformae_jax.reranking.base import compute_terms
from conformae_jax.reranking.lifting import LiftedScores, Mirrors
from conformae_jax.reranking.listwise import fitting as listwise_fitting
from conformae_jax.reranking.listwise.layers import ListwiseNetwork
from conformae_jax.reranking.listwise.scores import ListwiseScores, select_shortlists
from conformae_jax.reranking.network.layers import GraphNetwork, NetworkInputs
from conformae_jax.reranking.network.scoring import NetworkFeatures
from conformae_jax.training.optimizers import Adam

RELATIONS, CONCEPTS = 2, 3
KEY = jax.random.key(0)
LISTWISE = ListwiseNetwork(RELATIONS)
TRAINERS = {
    "ComplEx, sampled": cj.Trainer(
        cj.Reciprocal(cj.ComplEx(4)),
        batch_size=4,
        num_negatives=5,
        relation_loss=1.0,
        dtype="bfloat16",
    ),
    "TuckER": cj.Trainer(cj.TuckER(4), Adam(), batch_size=4),
}
# For each function of `map_batches`: its arguments, the columns of a row, and its options.
BATCH_FUNCTIONS = {
    ranking._rank_batch: ("embedding index", 3, {}),
    ranking._summarize_batch: ("prior index flag", 3, {"k": 4}),
    ranking._rank_batch_among: ("embedding index allowed index", 3, {}),
    prediction._select_normalized_answers: ("lifted index index allowed", 2, {"k": 4}),
    prediction._gather_normalized_scores: ("embedding index", 4, {}),
    explanation._select_best_paths: ("index rules", 3, {}),
    compute_terms: ("listwise", 3, {}),
    listwise_fitting._build_examples: ("attributed network index index allowed", 3, {}),
    listwise_fitting._compute_logits: ("member shortlists moments", 2, {"network": LISTWISE}),
    LiftedScores.compute_lifts: ("lifted", 3, {}),
    fitting._draw_examples: ("prior index noise scales", 3, {}),
    paths._evaluate_rules: ("index", 2, {}),
}


def build_prior_scores(trainer, graph, roles, communities):
    """Returns scores whose embeddings are only shapes."""
    sizes = (graph.num_entities, graph.num_relations, CONCEPTS)
    params = jax.eval_shape(lambda: trainer.init(KEY, *sizes)).params
    index = cj.index_triples(graph.train, graph.num_entities)
    tables = build_graph_statistics(index, graph.train, roles, communities, PRIOR_PARTS)
    scores = PriorScores(trainer.scorer, params, tables, {})
    return scores.replace(weights=fitting.init_weights(scores))


def build_second_stage(prior):
    """Returns the arguments of the second stage's programs, with parameters that are shapes."""
    index, queries = prior.tables.graph, np.zeros((1, 2), np.int32)
    vectors = np.zeros((prior.num_entities, 3), np.float32)
    matcher = jax.eval_shape(Matcher(RELATIONS).init, KEY, vectors[:1], queries[:, 1])
    attributes = AttributeStatistics(index, prior.tables.rules, {"text": vectors}, matcher)
    associations = AssociationStatistics(queries, np.zeros((1, prior.num_entities), np.float16))
    tables = prior.tables.replace(attributes=attributes, associations=associations)
    first = prior.replace(tables=tables)
    first = first.replace(weights=fitting.init_weights(first))
    module, inputs = GraphNetwork(RELATIONS, 4, 2, 1), NetworkInputs(index, vectors, (vectors,))
    network = NetworkFeatures(
        module, jax.eval_shape(module.init, KEY, inputs, queries, queries), inputs
    )
    shortlists = jax.eval_shape(select_shortlists, first, network, queries).shortlists
    moments = np.zeros((2, shortlists.features.shape[-1]), np.float32)
    member = jax.eval_shape(LISTWISE.init, KEY, shortlists, moments)
    ensemble = jax.tree.map(lambda x: np.zeros((2, *x.shape), x.dtype), member)
    return {
        "attributed": first,
        "network": network,
        "listwise": ListwiseScores(first, network, {"params": ensemble, "scales": moments}),
        "member": member,
        "shortlists": shortlists,
        "moments": moments,
    }


@pytest.fixture(params=["cuda", "tpu"])
def platform(request, monkeypatch):
    """JAX caches traces by shape, so each platform has sizes that no other test has."""
    is_gpu = request.param == "cuda"
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu" if is_gpu else "tpu")
    entity_count, batch_size = (1301, 5) if is_gpu else (1319, 6)
    bounds = [entity_count, RELATIONS, entity_count]
    triples = np.random.default_rng(0).integers(bounds, size=(batch_size + 6, 3), dtype=np.int32)
    return SimpleNamespace(
        lower=lambda traced: traced.lower(lowering_platforms=(request.param,)).as_text(),
        graph=cj.Graph(("",) * entity_count, ("",) * RELATIONS, triples, triples),
        concepts=np.arange(entity_count, dtype=np.int32) % CONCEPTS,
        batch_size=batch_size,
    )


@pytest.fixture(params=TRAINERS.values(), ids=TRAINERS.keys())
def trainer(request):
    return request.param


@pytest.fixture
def state(platform, trainer):
    sizes = (platform.graph.num_entities, RELATIONS, CONCEPTS)
    return jax.eval_shape(lambda: trainer.init(KEY, *sizes))


def assert_exact_products(module):
    """A product of float16 terms is exact if it accumulates in float32; see `ops.products`."""
    for product in re.findall(r"stablehlo\.dot_general.*", module):
        assert "precision = [HIGHEST, HIGHEST]" in product
        assert re.search(r"-> tensor<(\d+x)*f32>", product)


def assert_stays_on_the_device(module):
    assert not re.findall(r"callback|stablehlo\.(?:send|recv|infeed|outfeed)", module)


def test_an_epoch_is_one_loop_that_stays_on_the_device_and_reuses_its_state(
    platform, trainer, state
):
    module = platform.lower(cj.Trainer.epoch.trace(trainer, KEY, state, platform.graph.train))
    assert "stablehlo.while" in module
    assert_stays_on_the_device(module)
    donated = re.findall(r"tf\.aliasing_output|jax\.buffer_donor", module)
    assert len(donated) >= len(jax.tree.leaves(state))


@pytest.mark.parametrize(
    "e_step",
    [cj.assign_concepts, cj.refine_concepts, cj.soft_assign_concepts, cj.soft_refine_concepts],
)
def test_an_e_step_multiplies_in_full_precision(platform, trainer, state, e_step):
    arguments = (trainer.scorer, state.params, platform.graph.train, platform.concepts)
    module = platform.lower(e_step.trace(*arguments))
    assert "dot_general" in module
    assert_exact_products(module)


@pytest.mark.parametrize("cluster", [fit_kmeans, cj.spectral_clustering])
def test_clustering_multiplies_in_full_precision(platform, cluster):
    rows = np.zeros((platform.graph.num_entities, 3), np.float32)
    module = platform.lower(cluster.trace(KEY, rows, CONCEPTS))
    assert "dot_general" in module
    assert_exact_products(module)


@pytest.mark.parametrize("function", BATCH_FUNCTIONS, ids=lambda function: function.__name__)
def test_a_query_program_is_exact_and_has_no_sum_that_depends_on_the_order(platform, function):
    graph, (names, column_count, options) = platform.graph, BATCH_FUNCTIONS[function]
    prior = build_prior_scores(
        TRAINERS["TuckER"], graph, platform.concepts, platform.concepts[None]
    )
    index, embedding = prior.tables.graph, cj.EmbeddingScores(prior.scorer, prior.params)
    values = {
        "prior": prior,
        "embedding": embedding,
        "lifted": LiftedScores(embedding, index, Mirrors(index, np.zeros(2 * RELATIONS, "f"))),
        "index": index,
        "rules": prior.tables.rules,
        "allowed": np.ones(graph.num_entities, bool),
        "flag": np.array(True),
        "scales": {name: weights[0] for name, weights in prior.weights.items()},
        "noise": np.zeros(2 * graph.num_entities, np.float32),
    }
    if not values.keys() >= set(names.split()):
        values |= build_second_stage(prior)
    arguments = tuple(values[name] for name in names.split())
    group = np.zeros((1, platform.batch_size, column_count), np.int32)
    traced = batching._PROGRAMS[Optimization.FULL].trace(
        function, tuple(options.items()), arguments, group, 1
    )
    module = platform.lower(traced)
    assert ("dot_general" in module) == (not names.startswith("index"))
    assert_exact_products(module)
    assert_stays_on_the_device(module)
    assert not re.search(r"f32\[[\d,]*\] = scatter-add", str(traced.jaxpr))


def test_every_query_program_of_the_package_is_lowered():
    sources = "".join(x.read_text("utf-8") for x in Path(cj.__file__).parent.rglob("*.py"))
    names = set(re.findall(r"map_batches\(\s*(?:\w+\.)?(\w+),", sources))
    assert names == {function.__name__ for function in BATCH_FUNCTIONS}


def test_the_fit_of_the_prior_multiplies_in_full_precision(platform, monkeypatch):
    graph, modules = platform.graph, []
    prior = build_prior_scores(
        TRAINERS["TuckER"], graph, platform.concepts, platform.concepts[None]
    )

    def record_module(*arguments):
        modules.append(platform.lower(fitting.fit_weight_sets.trace(*arguments)))
        return SimpleNamespace(compile=lambda: None)

    monkeypatch.setattr(fitting.fit_weight_sets, "lower", record_module)
    fitting.plan_prior_compilation(prior, graph, prior.tables.graph)[1]()
    # The products of the gradient, which rank nothing, have the default precision.
    assert modules[0].count("precision = [HIGHEST, HIGHEST]") >= 2
    assert_stays_on_the_device(modules[0])


def count_loop_iterations(scores, graph, monkeypatch):
    """Counts the batches and loop iterations that rank `graph.valid`, and computes no score."""
    counts, fori_loop = [], jax.lax.fori_loop

    def run_counted_loop(lower, upper, *arguments):
        jax.debug.callback(lambda count: counts.append(int(count)), upper - lower)
        return fori_loop(lower, upper, *arguments)

    monkeypatch.setattr(jax.lax, "fori_loop", run_counted_loop)
    edges, known = build_edges(graph.valid), cj.index_triples(graph.facts, graph.num_entities)
    edges = edges[np.argsort(edges[:, 1], kind="stable")]
    size = batching.plan_batches(len(edges), graph.num_entities).size
    scores = scores.replace(params=jax.tree.map(lambda x: np.zeros(x.shape, "f"), scores.params))
    batches = np.resize(edges, (-(-len(edges) // size), size, 3))

    jaxpr = str(jax.make_jaxpr(ranking._rank_batch)(scores, known, batches[0]))
    assert jaxpr.count(" while[") == jaxpr.count(" debug_callback["), "a loop is not counted"
    lengths, unrolls = (re.findall(rf"\b{name}=(\d+)", jaxpr) for name in ("length", "unroll"))
    assert jaxpr.count(" scan[") == len(unrolls) and set(unrolls) <= {"0", *lengths} - {"1"}
    run = jax.jit(lambda *arguments: [ranking._rank_batch(*arguments)][:0])
    for batch in batches:
        run(scores, known, batch)
    jax.effects_barrier()
    return len(batches) + sum(counts)


@pytest.mark.parametrize("has_prior", [False, True], ids=["embeddings", "prior"])
def test_an_accelerator_ranks_fb15k_237_in_few_iterations(real_data, monkeypatch, has_prior):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    graph = cj.load_graph("fb15k-237")
    roles = np.arange(graph.num_entities, dtype=np.int32) % 100
    communities = roles[None]
    if has_prior:  # A default run has as many levels of families as of communities.
        communities = np.tile(cj.find_communities(0, graph.train, graph.num_entities), (2, 1))
    scores = build_prior_scores(cj.Trainer(cj.DistMult(1)), graph, roles, communities)
    scores = scores if has_prior else cj.EmbeddingScores(scores.scorer, scores.params)
    count = count_loop_iterations(scores, graph, monkeypatch)
    print(f"{count} iterations")
    assert 0 < count <= 200
