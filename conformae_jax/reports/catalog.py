"""The report's concept lists and entity search index, in bounded time and size."""

import collections
import dataclasses
from collections.abc import Sequence

import jinja2
import numpy as np

from conformae_jax.concepts.descriptions import Concept, describe_groups
from conformae_jax.concepts.taxonomy.structure import Taxonomy
from conformae_jax.concepts.views import TAXONOMY, ConceptViews
from conformae_jax.data.graph import Graph
from conformae_jax.evaluation.cluster_metrics import TypeMatch

MAX_CONCEPTS, MAX_TREE_CONCEPTS = 150, 600
MAX_EXACT_TRIPLES = 1_200_000
MAX_INDEX_BYTES = 1_450_000

_NUM_MEMBERS = 5
_NUM_PROXIES = 1024
_MAX_LABEL_LENGTH = 80
_MIN_ENTRY_BYTES = 16
TITLES = {"role": "Roles", TAXONOMY: "Taxonomy", "community_1": "Communities"}


@dataclasses.dataclass(frozen=True)
class View:
    """The concepts of one view.

    Attributes:
      key: Its name in the model, such as "role".
      title: Its name on the page.
      labels: Each entity's concept, or -1; empty for the taxonomy.
      concepts: The largest ones, the largest first.
      num_concepts: The number of non-empty concepts, listed or not.
      is_estimated: Whether the descriptions come from a sample. The sizes are always exact.
      matches: The known types that match concepts, by id.
    """

    key: str
    title: str
    labels: np.ndarray
    concepts: list[Concept]
    num_concepts: int
    is_estimated: bool
    matches: dict[int, TypeMatch]

    def group_children(self) -> dict[int | None, list[Concept]]:
        """Returns the concepts by their parent's id, or None."""
        children = collections.defaultdict(list)
        for concept in self.concepts:
            children[concept.parent].append(concept)
        return dict(children)


def describe_view(views: ConceptViews, key: str) -> View:
    """Describes the largest concepts, as `Model.concepts` does unless the graph is very large."""
    graph, memberships = views.graph, views.build_memberships(key)
    sizes, ids = np.diff(memberships.indptr), np.arange(graph.num_entities)
    if is_estimated := len(graph.train) > MAX_EXACT_TRIPLES:
        graph, ids, is_sampled = _sample_graph(graph)
        memberships = memberships[:, ids[is_sampled]]
        memberships.resize(len(sizes), len(ids))
    options = views.build_description_options(key)
    concepts = [
        dataclasses.replace(x, size=int(sizes[x.id]), members=tuple(ids[list(x.members)].tolist()))
        for x in describe_groups(graph, memberships, num_members=_NUM_MEMBERS, **options)
    ]
    # A parent is at least as large as its child and has a lower id, so it is never cut off alone.
    concepts.sort(key=lambda x: (-x.size, x.id))
    return View(
        key=key,
        title=TITLES[key],
        labels=np.asarray(views.partitions.get(key, ())),
        concepts=concepts[: MAX_TREE_CONCEPTS if key == TAXONOMY else MAX_CONCEPTS],
        num_concepts=int(np.count_nonzero(sizes)),
        is_estimated=is_estimated,
        matches=views.match_types(key, views.graph.types),
    )


def build_index(
    graph: Graph, views: Sequence[View], taxonomy: Taxonomy | None, required_ids: np.ndarray
) -> tuple[str, int]:
    """Returns JSON that is safe within a script element, and the number of entities in it.

    It has parallel lists: `names`, `labels` if those differ, one in `concepts` for each view, and
    `taxonomy` with each entity's concepts. They hold `required_ids` in order, then other entities
    by degree, up to `MAX_INDEX_BYTES`.
    """
    by_degree = np.argsort(-graph.degrees, kind="stable")[: MAX_INDEX_BYTES // _MIN_ENTRY_BYTES]
    ids = np.concatenate([required_ids, by_degree[~np.isin(by_degree, required_ids)]])
    names = [truncate_label(graph.readable_names[i]) for i in ids.tolist()]
    labels = [truncate_label(graph.entities[i]) for i in ids.tolist()] if graph.names else []
    branches = [] if taxonomy is None else taxonomy.memberships[:, ids].T.tolil().rows.tolist()
    count = len(ids)
    while True:
        index = {
            "names": names[:count],
            "labels": labels[:count],
            "concepts": {view.key: view.labels[ids[:count]].tolist() for view in views},
            "taxonomy": branches[:count],
        }
        text = jinja2.utils.htmlsafe_json_dumps(index, separators=(",", ":"), ensure_ascii=False)
        size = len(text.encode())
        if size <= MAX_INDEX_BYTES or count == len(required_ids):
            return text, count
        count = max(int(0.98 * count * MAX_INDEX_BYTES / size), len(required_ids))


def truncate_label(text: str) -> str:
    """Shortens a long label in the middle, since IRIs and paths differ at their ends."""
    half = _MAX_LABEL_LENGTH // 2
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def _sample_graph(graph: Graph) -> tuple[Graph, np.ndarray, np.ndarray]:
    """Returns a smaller graph, its entities' ids in `graph`, and which of those are the sample.

    The sample keeps all its triples, so its relation frequencies are unbiased estimates. The
    other entities of those triples would outnumber it, so they are merged into a few proxies.
    Each is named after its highest-degree entity, which keeps the hubs that name concepts.
    """
    degrees, rng = graph.degrees, np.random.default_rng(0)
    is_sampled = rng.random(len(degrees)) < MAX_EXACT_TRIPLES / (3 * len(graph.train))
    is_sampled &= degrees < MAX_EXACT_TRIPLES / 10
    sample, others = np.flatnonzero(is_sampled), np.flatnonzero(~is_sampled)
    others = others[np.argsort(-degrees[others], kind="stable")]
    new_ids = np.empty(len(degrees), np.int32)
    new_ids[sample] = np.arange(len(sample))
    new_ids[others] = len(sample) + np.arange(len(others)) % _NUM_PROXIES
    train = graph.train[is_sampled[graph.train[:, 0]] | is_sampled[graph.train[:, 2]]]
    train[:, ::2] = new_ids[train[:, ::2]]
    ids = np.concatenate([sample, others[:_NUM_PROXIES]])
    names = tuple(graph.readable_names[i] for i in ids.tolist())
    texts = graph.texts and tuple(graph.texts[i] for i in ids.tolist())
    sampled_graph = Graph(names, graph.relations, train, names=graph.names and names, texts=texts)
    return sampled_graph, ids, is_sampled[ids]
