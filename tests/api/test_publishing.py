"""A model's lineage, and `export --to-hub` against a local server in the Hub's place."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

import lmkiln


def test_the_card_names_each_parent_by_its_hash_even_through_a_copy(trained_once, prose, tmp_path):
    first = trained_once("qwen3", "bpe")
    second = lmkiln.pretrain([prose(200, 77)], from_=first, out=tmp_path / "secret", steps=2)
    copy = lmkiln.export(second, out=tmp_path / "secret-copy")
    third = lmkiln.pretrain([prose(200, 78)], from_=copy, out=tmp_path / "third", steps=2)
    card = (third.path / "model/README.md").read_text()
    hashes = [
        hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
        for folder in (copy, first.path / "model")
    ]
    assert 0 < card.index(hashes[0]) < card.index(hashes[1])
    assert lmkiln.status(first)["data_hash"][:16] in card
    assert f"lmkiln {lmkiln.__version__}, torch {torch.__version__}" in card
    assert "secret" not in card + (third.path / "model/lineage.json").read_text()


@pytest.fixture
def hub_server(tmp_path, monkeypatch):
    """Its repositories, by name. It takes every file within the commit."""
    repositories = {}

    class Hub(BaseHTTPRequestHandler):
        def answer(self, status, value):
            content = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def do_GET(self):
            name = "/".join(self.path.partition("?")[0].split("/")[3:5])
            found = repositories[name]
            files = [{"rfilename": file} for file in found.files]
            self.answer(
                200, {"id": name, "sha": "1" * 40, "private": found.private, "siblings": files}
            )

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.headers["Authorization"] != "Bearer hf_made_up":
                return self.answer(401, {"error": "Invalid credentials"})
            if self.path == "/api/repos/create":
                asked = json.loads(body)
                name = f"{asked['organization'] or 'me'}/{asked['name']}"
                status = 409 if name in repositories else 200
                is_private = asked.get("private") or asked.get("visibility") == "private"
                repositories.setdefault(name, SimpleNamespace(private=is_private, files={}))
                return self.answer(status, {"url": f"{address}/{name}"})
            if "/preupload/" in self.path:
                mode = {"uploadMode": "regular", "shouldIgnore": False}
                return self.answer(200, {"files": [x | mode for x in json.loads(body)["files"]]})
            if "/commit/" not in self.path:
                return self.answer(200, {})
            name = "/".join(self.path.split("/")[3:5])
            for line in map(json.loads, body.splitlines()):
                value, files = line["value"], repositories[name].files
                if line["key"] == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                elif line["key"] == "deletedFile":
                    del files[value["path"]]
            return self.answer(
                200, {"commitUrl": f"{address}/{name}/commit/2", "commitOid": "2" * 40}
            )

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{listener.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        yield repositories
        listener.shutdown()


def test_an_upload_is_private_and_has_only_the_model(hub_server, trained_once, command, tmp_path):
    run = trained_once("qwen3", "bpe").path
    assert "me/pots, and is private" in command("export", run, "--to-hub", "pots").stderr
    folder = lmkiln.export(run, out=tmp_path / "copy", to_hub="club/pots", public=True)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert {"model.safetensors", "README.md", "lineage.json"} < files.keys()
    assert hub_server == {
        "me/pots": SimpleNamespace(private=True, files=files),
        "club/pots": SimpleNamespace(private=False, files=files),
    }


def test_a_public_repository_needs_the_flag_and_loses_only_its_old_weights(
    hub_server, trained_once, command, monkeypatch
):
    old = {"model-00001-of-00002.safetensors": b"", "notes.md": b"Mine."}
    found = hub_server["me/pots"] = SimpleNamespace(private=False, files=dict(old))
    words = "export", trained_once("qwen3", "bpe").path, "--to-hub", "me/pots"
    assert "Pass --public" in command(*words, status=2).stderr
    assert found.files == old
    command(*words, "--public")
    assert found.files.keys() & {*old, "model.safetensors"} == {"notes.md", "model.safetensors"}
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    assert "hf auth login" in command(*words, "--public", status=2).stderr
