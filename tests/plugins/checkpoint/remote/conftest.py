import json
import os
import shutil
from pathlib import Path

import attrs
import pytest


@pytest.fixture(scope="package")
def server():
    from s3_server import Server

    server = Server()
    yield server
    server.close()


class Folder:
    """A folder that serves as a prefix, with the methods of a bucket."""

    def __init__(self, path):
        self.path, self.url = path, str(path)

    def objects(self):
        return sorted(str(p.relative_to(self.path)) for p in self.path.rglob("*") if p.is_file())

    def read(self, key):
        return (self.path / key).read_bytes()

    def write(self, key, data):
        (self.path / key).write_bytes(data)

    def remove(self, key):
        (self.path / key).unlink()


@attrs.define
class Prefix:
    """Reads what is stored as docs/remote.md describes it."""

    place: object

    def __getattr__(self, name):
        return getattr(self.place, name)

    def manifest(self):
        keys = [key for key in self.objects() if key.removeprefix("manifests/").isdecimal()]
        return json.loads(self.read(max(keys)).splitlines()[0])["record"]

    def steps(self, kind="checkpoints"):
        return sorted(each["manifest"]["step"] for each in self.manifest()[kind])

    def contents(self):
        return {key: self.read(key) for key in self.objects()}

    def strays(self):
        """The objects that the manifest does not name."""
        manifest = self.manifest()
        stored = [*manifest["checkpoints"], *manifest["set_aside"]]
        named = [each["folder"] for each in stored] + [f"manifests/{manifest['number']:010d}"]
        named += [key for file in manifest["logs"].values() for key, _ in file["parts"]]
        return [key for key in self.objects() if not key.startswith(tuple(named))]

    def damage(self, *words):
        """Flips a bit in the first object whose key has all the words."""
        key = next(key for key in self.objects() if all(word in key for word in words))
        data = bytearray(self.read(key))
        data[len(data) // 2] ^= 2
        self.write(key, bytes(data))


@pytest.fixture
def bucket(server, monkeypatch):
    from s3_server import Bucket

    for name in list(os.environ):
        if name.startswith("AWS_"):
            monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.requests.clear()
    return Prefix(Bucket(server))


@pytest.fixture
def folder(tmp_path):
    return Prefix(Folder(tmp_path / "prefix"))


@pytest.fixture
def wipe(job):
    return lambda: shutil.rmtree(job.dir)


@pytest.fixture
def elsewhere(job):
    """The same job on another machine."""
    return attrs.evolve(job, dir=Path(job.dir).with_name("elsewhere"))
