import dataclasses
import html.parser

import numpy as np
import pytest

from conformae_jax.concepts.taxonomy.formation import find_taxonomy
from conformae_jax.datasets.demo import generate_demo_graph
from conformae_jax.evaluation.metrics import summarize_ranks

MARKUP_LABELS = (
    "<script>document.title='hacked'</script>",
    "</script><img src=x onerror=alert(1)>",
    "\"'><b id=injected>",
    "{{7*7}}{% raw %}",
    "<!--<script>",
    "</svg></style>&amp;",
)


@dataclasses.dataclass
class Node:
    tag: str
    attributes: dict
    children: list

    @property
    def text(self):
        return "".join(x if isinstance(x, str) else x.text for x in self.children)

    def walk(self):
        for child in self.children:
            if isinstance(child, Node):
                yield child
                yield from child.walk()

    def find(self, tag=None, **expected):
        """`data_view=...` stands for the attribute `data-view`; a value of ... matches any."""
        expected = {name.strip("_").replace("_", "-"): value for name, value in expected.items()}
        return [
            node
            for node in self.walk()
            if tag in (None, node.tag)
            and all(
                k in node.attributes and v in (..., node.attributes[k]) for k, v in expected.items()
            )
        ]


class _Parser(html.parser.HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Node("", {}, [])]

    def handle_starttag(self, tag, attributes):
        node = Node(tag, dict(attributes), [])
        self.open[-1].children.append(node)
        if tag not in ("meta", "input", "img"):
            self.open.append(node)

    def handle_endtag(self, tag):
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)


@pytest.fixture(scope="session")
def parse():
    """Turns well-nested HTML into a tree of `Node`."""

    def parse(page):
        parser = _Parser()
        parser.feed(page)
        (root,) = parser.open
        return root

    return parse


@pytest.fixture(scope="session")
def make_run_arguments():
    """Makes the arguments of `render_report` for a graph, without training."""

    def make_run_arguments(graph, views):
        rng = np.random.default_rng(0)
        by = ("relation", "frequency", "side")
        metrics = {
            name: summarize_ranks(graph, x, rng.integers(1, 20, (len(x), 2)), by)
            for name, x in (("valid", graph.valid), ("test", graph.test))
            if len(x)
        }
        history = [{"epoch": epoch, "loss": 5 / epoch} for epoch in range(1, 7)]
        for record in history[1::2]:
            record.update(valid_mrr=rng.random(), moved=rng.random(), concepts_in_use=8)
        return {
            "graph": graph,
            "settings": ["--method=conformae", "--rank=4", "--noprogress"],
            "metrics": {**metrics, "best_epoch": 4},
            "history": history,
            "embeddings": rng.normal(size=(graph.num_entities, 4)).astype(np.float32),
            "views": views,
        }

    return make_run_arguments


@pytest.fixture(scope="session")
def run(make_run_arguments):
    """The demo graph, with its types as roles and its body systems as communities."""
    graph = generate_demo_graph()
    words = np.array([label.split("_") for label in graph.entities])
    systems, entity_types = (np.unique(words[:, i], return_inverse=True)[1] for i in (0, 1))
    arguments = make_run_arguments(
        graph, {"role": entity_types, "community_1": systems, "community_2": systems}
    )
    return arguments | {"taxonomy": find_taxonomy(0, graph)}


@pytest.fixture(scope="session")
def markup_run(run, make_run_arguments):
    """The same run, with markup in every text that a user can supply."""

    def add_markup(labels):
        return tuple(
            f"{MARKUP_LABELS[i % len(MARKUP_LABELS)]}{label}" for i, label in enumerate(labels)
        )

    graph = run["graph"]
    graph = dataclasses.replace(
        graph,
        entities=add_markup(map(str, range(graph.num_entities))),
        names=add_markup(graph.entities),
        relations=add_markup(graph.relations),
        types=dict(zip(add_markup(graph.types), graph.types.values(), strict=True)),
    )
    escaped = make_run_arguments(graph, run["views"]) | {"taxonomy": run["taxonomy"]}
    escaped["settings"] = [f"--method={MARKUP_LABELS[0]}", *MARKUP_LABELS]
    escaped["metrics"]["measured"] = MARKUP_LABELS[1]
    return escaped
