import hashlib
import http.server
import os
import stat
import threading

import pytest

from conformae_jax.datasets import downloads
from conformae_jax.errors import InputError

CONTENTS = b"a\tr\tb\n" * 100


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Returns a `Remote` on loopback whose first requests consume the list of `failures`."""
    monkeypatch.setenv("CONFORMAE_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "_RETRY_DELAYS_SECONDS", (0, 0, 0))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            response = server.failures.pop(0) if server.failures else 200
            if response != "disconnect":
                self.send_response_only(200 if response == "truncate" else response)
                self.send_header("Content-Length", str(len(CONTENTS)))
                self.end_headers()
                self.wfile.write(CONTENTS[:9] if response == "truncate" else CONTENTS)

    def create_remote(failures):
        server.failures = failures
        url = f"http://127.0.0.1:{server.server_port}/graph.txt"
        return downloads.Remote("graph.txt", url, hashlib.sha256(CONTENTS).hexdigest())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield create_remote
        server.shutdown()


def test_transient_failures_are_retried(serve):
    assert downloads.fetch_file(serve([503, "disconnect", "truncate"])) == CONTENTS


@pytest.mark.parametrize(("status", "expected_request_count"), [(503, 4), (404, 1)])
def test_retries_are_bounded_and_leave_no_file(serve, tmp_path, status, expected_request_count):
    failures = [status] * 10
    with pytest.raises(InputError, match="Could not get"):
        downloads.fetch_file(serve(failures))
    assert 10 - len(failures) == expected_request_count
    assert not list(tmp_path.iterdir())


def test_the_file_mode_follows_the_umask(serve, tmp_path):
    original_umask = os.umask(0o027)
    try:
        downloads.fetch_file(serve([]))
    finally:
        os.umask(original_umask)
    assert stat.S_IMODE((tmp_path / "graph.txt").stat().st_mode) == 0o640


def test_a_url_is_refused_as_the_data_directory(monkeypatch):
    monkeypatch.setenv("CONFORMAE_DATA", "gs://bucket/data")
    with pytest.raises(InputError, match="is a URL"):
        downloads.get_data_directory()
