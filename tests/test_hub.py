"""What is sent to the Hub, as a local server in its place records it."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import gguf
import pytest
from huggingface_hub import constants, metadata_load

import lmkiln
from lmkiln.models.io.folder import save_model
from lmkiln.tokenizer.build import build_characters

TOKEN = "hf_made_up"
CARD = "---\nlicense: other\nlicense_name: kiln-1.0\nlicense_link: LICENSE-MODEL\n---\n# Tiny\n"
LOCAL_NAMES = [
    *("runs/first", "run/model", "out/poems", "checkpoints/step-4", "./x", "../x", "~/nowhere-x"),
    *("data/books", "models/mine", "my-private-name", "chars", "poems/model", "run2/poems"),
    *("old_runs/a", "Outputs/a", "experiments/a", "poems/step-4", "a/b/c", "poems/tokenizer.json"),
]


@pytest.fixture
def server(random_model, tmp_path, monkeypatch):
    """It has one model under any name but */missing. Only the token opens */private."""
    folder, requests = tmp_path / "served", []
    save_model(folder, random_model(), build_characters(["abc"], None))
    for name, text in {"README.md": CARD, "LICENSE-MODEL": "Terms.", "NOTICE": "By us."}.items():
        (folder / name).write_text(text)

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name, _, file = self.path[1:].partition("/resolve/")
            path, token = folder / file.partition("/")[2], self.headers["Authorization"]
            requests.append(SimpleNamespace(name=name, token=token, file=file))
            content = path.read_bytes() if path.is_file() else b""
            status, error = (200, "") if path.is_file() else (404, "EntryNotFound")
            if name.endswith("/missing") or (name.endswith("/private") and not token):
                status, error, content = 401, "RepoNotFound", b""
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{listener.server_port}"
        cache = str(tmp_path / "hf/hub")
        settings = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": cache}
        for name, value in (settings | {"HF_TOKEN": TOKEN, "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        # This process has read its environment already.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", cache)
        monkeypatch.chdir(tmp_path)
        yield requests
        listener.shutdown()


def test_no_local_name_is_sent(server, corpus):
    uses = [
        lmkiln.load,
        lambda name: lmkiln.export(name, out="exported"),
        lambda name: lmkiln.load("served", vocab=name),
        lambda name: lmkiln.pretrain(corpus, out="new", steps=1, from_=name),
        lambda name: lmkiln.pretrain(corpus, out="new", steps=1, vocab=name),
    ]
    for name in [*LOCAL_NAMES, "served/mistyped"]:
        for use in uses:
            with pytest.raises(lmkiln.UserError, match="no such file or folder"):
                use(name)
    assert server == []


def test_the_error_names_the_prefix_that_asks_the_hub(server, command):
    assert "write hf://runs/first" in command("generate", "runs/first", status=2).stderr
    with pytest.raises(lmkiln.UserError, match=r'Did you mean "char"\? .* hf://chars'):
        lmkiln.load("served", vocab="chars")
    assert server == []
    result = command("generate", "hf://runs/first", "--max-tokens", 1)
    assert "Downloading runs/first from the Hugging Face Hub" in result.stderr
    assert "runs/first" in {request.name for request in server}


@pytest.mark.parametrize("name", ["gpt2", "t5-small", "acme/tiny-1.5B", "hf://my-name"])
def test_a_public_model_is_announced_and_fetched_without_the_token(server, capsys, name):
    lmkiln.load(name)
    lmkiln.load("served", vocab=name)
    name = name.removeprefix("hf://")
    assert capsys.readouterr().err.count(f"Downloading {name} from the Hugging Face Hub") == 2
    assert name in {request.name for request in server}
    assert {request.token for request in server} == {None}


def test_all_files_come_from_one_commit_and_a_cached_model_asks_only_for_the_commit(server):
    lmkiln.load("acme/tiny")
    assert {x.file for x in server if x.file.startswith("main/")} == {"main/config.json"}
    server.clear()
    lmkiln.load("acme/tiny")
    assert {request.file for request in server} == {"main/config.json"}


def test_a_private_model_gets_the_token_once_it_is_refused_without(server):
    lmkiln.load("acme/private")
    tokens = [request.token for request in server if request.name == "acme/private"]
    assert (tokens[0], tokens[-1]) == (None, f"Bearer {TOKEN}")
    with pytest.raises(lmkiln.UserError, match="Hub does not serve it"):
        lmkiln.load("acme/missing")


def test_the_licence_of_a_hub_model_goes_into_its_exports(server):
    folder = lmkiln.export("acme/tiny", out="folder")
    assert metadata_load(folder / "README.md")["license_name"] == "kiln-1.0"
    assert [(folder / x).read_text() for x in ("LICENSE-MODEL", "NOTICE")] == ["Terms.", "By us."]
    fields = gguf.GGUFReader(lmkiln.export("acme/tiny", out="a.gguf", format="gguf")).fields
    assert fields["general.base_model.0.name"].contents() == "acme/tiny"
    assert fields["general.license.name"].contents() == "kiln-1.0"
