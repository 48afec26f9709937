"""Downloads, from a server on this machine."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec
import pytest

import lmkiln
from lmkiln import UserError

TABLE = b"id,text\n1,The lid came loose.\n2,It hums at night.\n"
TEXTS = ["The lid came loose.", "It hums at night."]


@pytest.fixture
def server(monkeypatch):
    """`failures` are what the next downloads get in place of the file."""
    state = SimpleNamespace(content=TABLE, failures=[], downloads=0, has_etag=True)

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self, status=200):
            if self.path.startswith("/download"):
                self.send_response(302)
                self.send_header("Location", "/a.csv?signature=hunter2")
            else:
                self.send_response(status if self.path.startswith("/a.") else 404)
            self.send_header("Content-Length", str(len(state.content)))
            if state.has_etag:
                self.send_header("ETag", hashlib.md5(state.content).hexdigest())
            self.end_headers()

        def do_GET(self):
            state.downloads += 1
            failure = state.failures.pop(0) if state.failures else 200
            self.do_HEAD(200 if failure == "cut" else failure)
            self.wfile.write(state.content[: -9 if failure == "cut" else None])

        def log_message(self, *_):
            pass

    monkeypatch.setattr("lmkiln.readers.sources.urls._WAITS", (0, 0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{running.server_port}/a.csv"
        yield state
        running.shutdown()


@pytest.mark.parametrize("has_etag", [True, False])
def test_a_download_is_kept_only_while_the_file_is_known_to_be_the_same(server, texts, has_etag):
    server.has_etag = has_etag
    assert texts(server.url) == texts(server.url) == TEXTS
    assert server.downloads == (1 if has_etag else 2)
    server.content = TABLE.replace(b"lid", b"cap")
    assert texts(server.url)[0] == "The cap came loose."


def test_a_busy_server_and_a_cut_connection_are_tried_again(server, texts):
    server.failures = [503, "cut", 429]
    assert texts(server.url) == TEXTS


@pytest.mark.parametrize(
    ("failures", "message"),
    [([404], "no such file"), ([403], "403.*your access"), ([500] * 4, "500.*after 4 attempts")],
)
def test_a_failure_names_the_address_and_the_cause(server, texts, failures, message):
    server.failures = list(failures)
    with pytest.raises(UserError, match=f"{server.url}: .*{message}") as error:
        texts(f"{server.url}?signature=hunter2")
    assert server.downloads == len(failures)
    assert "hunter2" not in str(error.value)


def test_a_password_or_a_signature_is_neither_shown_nor_recorded(server, tmp_path, capsys, prose):
    server.content = f'text\n"{prose(200)}"\n'.encode()
    url = server.url.replace("//", "//me:hunter2@") + "?signature="
    run = lmkiln.pretrain(url + "hunter2", out=tmp_path / "run", steps=1, vocab="char", context=8)
    assert lmkiln.pretrain(url + "new", out=run.path, steps=1, vocab="char", context=8) == run
    assert "hunter2" not in capsys.readouterr().err
    assert not [x for x in run.path.rglob("*") if x.is_file() and b"hunter2" in x.read_bytes()]


def test_a_folder_or_a_glob_on_any_file_system_reads_as_a_local_one(texts, tmp_path):
    files = {"data/a.csv": TABLE, "README.md": b"# About", "data/_SUCCESS": b"1", "a.png": b"."}
    for name, content in files.items():
        fsspec.filesystem("memory").pipe(f"/bucket/{name}", content)
    for url in ("bucket", "bucket/", "bucket/**/*.csv", "bucket/data/a.csv", "bucket/d*"):
        assert texts(f"memory://{url}") == TEXTS
    with pytest.raises(UserError, match="memory://bucket/none: no such file"):
        texts("memory://bucket/none")
    (tmp_path / "a b.csv").write_bytes(TABLE)
    assert texts((tmp_path / "a b.csv").as_uri()) == TEXTS


def test_an_unknown_protocol_and_a_missing_package_are_named(texts):
    with pytest.raises(UserError, match="no such protocol"):
        texts("htps://example.org/a.csv")
    with pytest.raises(UserError, match="ocifs"):
        texts("oci://bucket/a.csv")


@pytest.mark.parametrize("suffix", ["csv", "txt", "zip", "tar.gz", "gz", "xlsx"])
def test_a_sign_in_page_in_place_of_a_file_is_refused(server, texts, suffix):
    server.content = b"<!DOCTYPE html><html><body><p>Please sign in.</p></body></html>"
    with pytest.raises(UserError, match="a web page, not"):
        texts(server.url.removesuffix("csv") + suffix)


def test_a_redirect_gives_the_file_its_name(server, texts):
    server.content = TABLE.replace(b"text", b"complaint")
    assert texts(server.url.replace("a.csv", "download?id=7")) == TEXTS
