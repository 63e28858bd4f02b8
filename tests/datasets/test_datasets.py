import functools
import gzip
import hashlib
import http.server
import io
import json
import tarfile
import threading

import pytest

from conformae_jax.data.statistics import compute_frequency_thresholds, graph_statistics
from conformae_jax.datasets.catalog import DATASETS
from conformae_jax.datasets.downloads import Remote
from conformae_jax.datasets.loading import DATASET_NAMES, load_graph
from conformae_jax.datasets.remotes import REMOTES
from conformae_jax.errors import InputError

SPLITS = {"train": b"a\tr\tb\r\nb\tr\tc\r\n", "valid": b"a\tr\tc\r\n", "test": b"c\tr\ta\r\n"}


def build_archive():
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        for split, text in SPLITS.items():
            member = tarfile.TarInfo(f"{split}.txt")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text))
    return file.getvalue()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A server on loopback that replaces every pinned URL, and an empty data directory."""
    served, requests = tmp_path / "served", []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    httpd = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=served))
    threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()

    def pin(name, contents):
        url = f"http://127.0.0.1:{httpd.server_port}/{name}"
        monkeypatch.setitem(REMOTES, name, Remote(name, url, hashlib.sha256(contents).hexdigest()))

    def serve(name, contents):
        (served / name).parent.mkdir(parents=True, exist_ok=True)
        (served / name).write_bytes(contents)
        pin(name, contents)

    for name in REMOTES:
        pin(name, b"")
    monkeypatch.setenv("CONFORMAE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    httpd.serve, httpd.pin, httpd.requests = serve, pin, requests
    yield httpd
    httpd.shutdown()
    httpd.server_close()


def test_every_data_set_has_a_name():
    assert set(DATASET_NAMES) == {"demo", *DATASETS}


def test_a_graph_and_its_types_are_downloaded_once(server):
    for split, text in SPLITS.items():
        server.serve(f"codex-s/{split}.txt", text)
    labels = {"Q1": {"label": "band"}, "Q2": {"label": "band"}, "Q3": {"label": "city"}}
    server.serve("codex-s/types.json", json.dumps(labels).encode())
    server.serve("codex-s/entity2types.json", b'{"a": ["Q1", "Q3"], "c": ["Q3"], "x": ["Q2"]}')
    for _ in range(2):
        graph = load_graph("CoDEx-S")
        assert graph.facts.tolist() == [[0, 0, 1], [1, 0, 2], [0, 0, 2], [2, 0, 0]]
        types = {name: ids.tolist() for name, ids in graph.types.items()}
        assert types == {"band (Q1)": [0], "city": [0, 2]}
        assert len(server.requests) == 5


def test_missing_annotations_are_requested_only_once(server, caplog):
    server.serve("umls.tar.gz", build_archive())
    assert load_graph("umls").types is None
    assert "SemGroups.txt" in caplog.text
    assert load_graph("umls").num_entities == 3
    assert server.requests == ["/umls.tar.gz", "/SemGroups.txt"]


def test_a_gzipped_copy_is_used_as_it_is(server, write):
    for split, text in SPLITS.items():
        server.pin(f"codex-s/{split}.txt", text)
        write(gzip.compress(text), f"data/codex-s/{split}.txt.gz")
    assert load_graph("codex-s").entities == ("a", "b", "c")
    assert not server.requests


@pytest.mark.parametrize("tampered", [False, True])
def test_a_failed_download_names_the_url_and_the_path(server, tmp_path, tampered):
    if tampered:
        server.serve("nations.tar.gz", build_archive())
        server.pin("nations.tar.gz", b"something else")
    with pytest.raises(InputError) as error:
        load_graph("nations")
    target = tmp_path / "data" / "nations.tar.gz"
    assert f"Save {REMOTES['nations.tar.gz'].url} as {target}" in str(error.value)
    assert not list(target.parent.iterdir())


def test_a_file_with_another_checksum_is_not_replaced(server, write):
    server.serve("nations.tar.gz", build_archive())
    path = write("mine", "data/nations.tar.gz")
    with pytest.raises(InputError, match="checksum"):
        load_graph("nations")
    assert path.read_text() == "mine"


def load_or_skip(directory, name):
    if not all((directory / file).exists() for file in DATASETS[name].files):
        pytest.skip(f"{name} is not in the data directory")
    return load_graph(name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("umls", (135, 46, 5216, 652, 661)),
        ("kinship", (104, 25, 8544, 1068, 1074)),
        ("nations", (14, 55, 1592, 199, 201)),
        ("codex-s", (2034, 42, 32888, 1827, 1828)),
    ],
)
def test_published_sizes(real_data, name, expected):
    graph = load_or_skip(real_data, name)
    sizes = (len(part) for part in (graph.train, graph.valid, graph.test))
    assert (graph.num_entities, graph.num_relations, *sizes) == expected


def test_umls_groups_cover_every_entity(real_data):
    types = load_or_skip(real_data, "umls").types
    assert len(types) == 15
    assert sorted(entity for ids in types.values() for entity in ids) == list(range(135))


def test_wn18rr(real_data):
    graph = load_or_skip(real_data, "wn18rr")
    statistics = json.loads(json.dumps(graph_statistics(graph)))
    assert graph.names[graph.entities.index("08441203")] == "law.n.01"
    assert statistics["num_triples"] == 86835 + 3034 + 3134
    assert statistics["triples_with_unseen_entity"] == {"valid": 210, "test": 210}
    assert "_derivationally_related_form" in statistics["symmetric_relations"]
    assert compute_frequency_thresholds(graph) == (1_000, 10_000)


def test_fb15k_237(real_data):
    graph = load_or_skip(real_data, "fb15k-237")
    assert graph.num_entities == 14541
    assert graph.names[graph.entities.index("/m/01399x")] == "pipe organ"
    assert len(graph.types) == 531
    assert compute_frequency_thresholds(graph) == (100, 1_000)
