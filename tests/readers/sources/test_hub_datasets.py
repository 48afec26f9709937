"""hf:// addresses, against a stand-in for the Hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec
import pandas as pd
import pytest

from lmkiln import UserError

DATASET = "hf://datasets/owner/name"


def facts(root, path):
    content = path.read_bytes() if path.is_file() else b""
    return {
        "type": "file" if path.is_file() else "directory",
        "path": path.relative_to(root).as_posix(),
        "size": len(content),
        "oid": hashlib.sha1(content).hexdigest(),
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder that `lay_out` fills as `DATASET`."""
    root, state = tmp_path / "data", SimpleNamespace(fetched=set())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            route = url.path.removeprefix("/api").split("/", maxsplit=6)
            _, _, _, repository, action, _, name = route + [""] * (7 - len(route))
            path = root / unquote(name)
            if repository != "name":
                self.reply({}, 404, {"X-Error-Code": "RepoNotFound"})
            elif action in ("", "revision"):
                self.reply({"id": "owner/name", "sha": "a" * 40})
            elif action == "paths-info":
                form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
                self.reply([facts(root, root / x) for x in form["paths"] if (root / x).exists()])
            elif action == "tree" and path.is_dir():
                pattern = "**/*" if "recursive=true" in url.query.lower() else "*"
                self.reply([facts(root, inner) for inner in sorted(path.glob(pattern))])
            elif action == "resolve" and path.is_file():
                state.fetched.add(unquote(name))
                version = {"ETag": facts(root, path)["oid"], "X-Repo-Commit": "a" * 40}
                self.reply(path.read_bytes(), 200, version)
            else:
                self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})

        def do_HEAD(self):
            self.do_GET()

        def do_POST(self):
            self.do_GET()

        def reply(self, body, status=200, headers=None):
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for key, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{running.server_port}", "token": False}
        monkeypatch.setitem(fsspec.config.conf, "hf", options)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("lmkiln.readers.sources.urls._WAITS", ())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield state
        running.shutdown()


def test_a_dataset_reads_as_its_folder_does(hub, lay_out, texts):
    files = {
        "data/train-00000-of-00001.parquet": pd.DataFrame({"text": ["One.", "Two."]}).to_parquet(),
        "README.md": "# The set",
        ".gitattributes": "*.parquet filter=lfs",
        "secrets.yaml": "key: hunter2",
        "model/config.json": "{}",
        "model/pytorch_model.bin": "weights",
    }
    folder = lay_out(files)
    for data in (folder, DATASET, f"{DATASET}/data/*.parquet", f"{DATASET}/{next(iter(files))}"):
        assert texts(data) == ["One.", "Two."]
    assert "model/pytorch_model.bin" not in hub.fetched
    with pytest.raises(UserError, match=r"no such file.*hf auth login"):
        texts("hf://datasets/owner/other")


@pytest.mark.parametrize("about", ["README.md", "dataset_infos.json"])
def test_a_loading_script_is_not_the_data(hub, lay_out, texts, about):
    lay_out({"name.py": "import datasets\n", about: "{}"})
    with pytest.raises(UserError, match="no data files"):
        texts(DATASET)
