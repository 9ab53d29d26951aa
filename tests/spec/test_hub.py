"""Hub names, against a small hub of our own on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.command import TINY_MODEL

from phalanx.data import load_tokenizer

FIRST, SECOND = "1" * 40, "2" * 40
SCRIPT = """
import sys
from phalanx.data import load_tokenizer
from phalanx.data.tokenizer import EXTRA_FILES, MAIN_FILES
from phalanx.errors import InputError
from phalanx.spec.model_source import read_model

steps = {
    "config": lambda name: read_model(name).shape.layers,
    "files": lambda name: sorted(file.name for file in read_model(name).folder(MAIN_FILES, EXTRA_FILES).iterdir()),
    "tokenizer": lambda name: load_tokenizer(name).vocab_size,
}
for line in sys.stdin:
    step, name = line.split()
    try:
        print(steps[step](name), flush=True)
    except InputError as error:
        print(error, flush=True)
assert "torch" not in sys.modules
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = self.path.partition("?")[0]
        name, _, rest = path.removeprefix("/api/models")[1:].replace("/revision/", "/resolve/").partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = self.server.newest if revision in ("", "main") else revision
        content = self.server.files.get((name, commit, file))
        if not file and (listed := [{"rfilename": key[2]} for key in self.server.files if key[:2] == (name, commit)]):
            content = json.dumps({"id": name, "sha": commit, "siblings": listed}).encode()
        self.send_response(404 if content is None else 200)  # A bare 404, as mirrors give.
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content or b"")

    do_HEAD = do_GET

    def log_message(self, *words):
        pass


def test_the_hub_is_asked_once_and_the_cache_serves_from_then_on(tmp_path):
    load_tokenizer("bytes").save(tmp_path / "saved")
    config, tokenizer = json.dumps(TINY_MODEL).encode(), (tmp_path / "saved/tokenizer.json").read_bytes()
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    hub.requests, hub.newest = [], FIRST
    hub.files = {
        ("lab/model", FIRST, "config.json"): config,
        ("lab/model", FIRST, "tokenizer.json"): tokenizer,
        ("lab/model", FIRST, "chat_template.jinja"): b"x",
        ("lab/planned", FIRST, "config.json"): config,
        ("lab/words", SECOND, "tokenizer.json"): tokenizer,
        ("ownerless", SECOND, "tokenizer.json"): tokenizer,
    }
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
    environment |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with hub, subprocess.Popen([sys.executable, "-c", SCRIPT], env=environment, cwd=tmp_path, **pipes) as user:

        def ask(line):
            print(line, file=user.stdin, flush=True)
            return user.stdout.readline().strip()

        assert ask("config lab/model") == ask("config lab/planned") == "2"
        hub.newest = SECOND  # The files must still be those of the config's revision.
        files = ask("files lab/model")
        assert files == str(["chat_template.jinja", "config.json", "tokenizer.json"])
        assert ask("tokenizer ownerless") == "256"
        assert "status 404" in ask("config lab/absent")
        assert "does not have that file" in ask("config lab/words")

        hub.requests.clear()
        assert [ask("files lab/model"), ask("tokenizer lab/model"), ask("tokenizer ownerless")] == [files, "256", "256"]
        assert hub.requests == []

        hub.shutdown()
        hub.server_close()
        assert "out of reach" in ask("config lab/other")
        # A tokenizer that could not be fetched must not pass for a model that has none.
        assert "tokenizer.json is not in the hub's cache" in ask("files lab/planned")
    assert user.returncode == 0
