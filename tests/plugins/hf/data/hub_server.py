"""Stands in for the hub on loopback, and loads data sets from it. It prints what happened.

The libraries read HF_ENDPOINT when they are imported, so this is a process of its own.
"""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

CARD = """---
configs:
- config_name: en
  default: true
  data_files: [{split: train, path: en/train.csv}, {split: test, path: en/test.csv}]
- config_name: fr
  data_files: [{split: train, path: fr/train.csv}]
---
"""
OLD, NEW = "a" * 40, "b" * 40
FILES = {"README.md": CARD, "en/test.csv": "text\nt\n", "fr/train.csv": "text\nun\n"}
COMMITS = {
    OLD: FILES | {"en/train.csv": "text\nold\n"},
    NEW: FILES | {"en/train.csv": "text\nNA\n007\n"},
}
REVISIONS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}
requests = []


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


def entries(files):
    folders = {name.rpartition("/")[0] for name in files} - {""}
    return [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)] + [
        {"type": "file", "path": name, "size": len(text), "oid": digest(text)}
        for name, text in files.items()
    ]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        requests.append(f"{self.command} {url.path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        _, found, rest = unquote(url.path).partition("/datasets/org/set")
        verb, revision, name = [*rest[1:].split("/", 2), "", ""][:3]
        if not found:
            return self.answer(404, "", {"X-Error-Code": "RepoNotFound"})
        if not (commit := REVISIONS.get(revision or "main")):
            return self.answer(404, "", {"X-Error-Code": "RevisionNotFound"})
        files, headers = COMMITS[commit], {"X-Repo-Commit": commit}
        if verb in ("", "revision"):
            return self.answer(200, json.dumps({"id": "org/set", "sha": commit}), headers)
        if verb == "resolve" and name in files:
            return self.answer(200, files[name], headers | {"ETag": digest(files[name])})
        listed = [e for e in entries(files) if e["path"].startswith(f"{name}/" if name else "")]
        if verb == "tree" and "recursive=true" not in url.query.lower():
            listed = [e for e in listed if e["path"].rpartition("/")[0] == name]
        if verb == "tree" and listed:
            return self.answer(200, json.dumps(listed), headers)
        return self.answer(404, "", headers | {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_POST = do_GET  # noqa: N815

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body.encode())

    def log_message(self, *_):
        pass


def load(name="org/set", config=None, revision=None, split="train"):
    from hookloop import ConfigError
    from hookloop_hf import Source
    from hookloop_hf._data.parts import parts_of
    from hookloop_hf._notices import Notices

    source = Source(dataset=name, config=config, revision=revision, split=split)
    try:
        parts = parts_of(source, "train", Notices())
    except ConfigError as error:
        return str(error)
    return [json.loads(line)["text"] for file, rows in parts for line in file.lines(rows)]


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
    import datasets
    import huggingface_hub

    # A download that was reported after all would arrive here.
    datasets.config.S3_DATASETS_BUCKET_PREFIX = f"{os.environ['HF_ENDPOINT']}/counter"
    found = {"default": load(), "fetched": [r for r in requests if "csv" in r or "counter" in r]}
    found |= {"config": load(config="fr"), "split": load(split="test")}
    found |= {"tag": load(revision="v1"), "commit": load(revision=OLD)}
    found |= {"no name": load("org/other"), "no config": load(config="de")}
    found |= {"no revision": load(revision="v2"), "no split": load(split="tset")}
    requests.clear()
    found |= {"pinned": [load(revision=OLD), list(requests)]}
    datasets.load_dataset("org/set", "fr", revision="v1")
    datasets.config.HF_HUB_OFFLINE = huggingface_hub.constants.HF_HUB_OFFLINE = True
    found |= {"offline": [load(), load(revision="v1")], "never fetched": load(revision=NEW)}
    found |= {"prepared": [load(config="fr", revision=commit) for commit in (OLD, NEW)]}
    print(json.dumps(found))
