"""Builds every sdist and wheel, installs them outside the checkout, and trains: `tox -e packaging`.

Each trial has a new virtual environment. So that torch is not installed a dozen times, the packages
that the trial's wheels declare, and no others, are linked into it from this interpreter's.
"""

import csv
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mlflow_server import Server

ROOT = Path(__file__).resolve().parent.parent

# An entry point that is not named here is a plugin, and is switched on with its defaults.
TASKS = {
    "lm": "task={use: lm, layers: 1, width: 16, sample_tokens: 5, val_fraction: 0.01}",
    "lightning": "task={use: lightning, module: boring.py:Module}",
    "hf": "task={use: own.py:Task}",
    "hf-causal-lm": "task={use: hf-causal-lm, model: tiny, lora: {r: 2}, "
    "sources: {text: {files: text.jsonl, val_files: text.jsonl}}}",
}
PREPARATIONS = {
    "lightning": """
open("boring.py", "w").write('''
from pytorch_lightning.demos import BoringModel
class Module(BoringModel):
    def validation_step(self, batch):
        self.log("val_loss", self.step(batch))
''')
""",
    "hf-causal-lm": """
from transformers import ByT5Tokenizer, GPT2Config, GPT2LMHeadModel
ByT5Tokenizer().save_pretrained("tiny")
config = GPT2Config(vocab_size=384, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=1)
GPT2LMHeadModel(config).save_pretrained("tiny")
open("text.jsonl", "w").write('{"text": "Some text."}\\n' * 8)
""",
}
PREPARATIONS["hf"] = f"""{PREPARATIONS["hf-causal-lm"]}
open("own.py", "w").write('''
import hookloop, torch, transformers
class Task:
    @hookloop.hookimpl
    def build_dataset(self):
        return list(torch.arange(32).view(8, 4))
    @hookloop.hookimpl
    def build_model(self):
        return transformers.AutoModelForCausalLM.from_pretrained("tiny")
    @hookloop.hookimpl
    def compute_loss(self, model, batch):
        return model(batch, labels=batch).loss
''')
"""
TRACKERS = ("mlflow", "wandb")
# W&B writes offline, and MLflow to a server on loopback. Neither library reports its use.
TRACKER_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "WANDB_X_DISABLE_STATS": "true",
}
IMPORT = """
import importlib, sys
for name in sys.argv[1:]:
    assert importlib.import_module(name).__file__.startswith(sys.prefix), name
"""


def call(*command, cwd):
    command = [str(word) for word in command]
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{shlex.join(command)}\n{done.stdout}{done.stderr}"
    return done.stdout


def snapshot(scratch):
    """A repository of the working tree as it is now, less what git ignores."""
    call("git", "init", "--bare", "hookloop.git", cwd=scratch)
    git = ["git", f"--git-dir={scratch}/hookloop.git", f"--work-tree={ROOT}"]
    author = ["-c", "user.name=tox", "-c", "user.email=tox@localhost"]
    call(*git, "add", "--all", cwd=ROOT)
    call(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "-m", "Snapshot", cwd=ROOT)
    call("git", "clone", "hookloop.git", "clone", cwd=scratch)


class Package:
    """The wheel of one folder of the clone, built from its sdist, so that both are tried."""

    def __init__(self, scratch, folder):
        source, out = scratch / "clone" / folder, scratch / "dist" / folder
        call(sys.executable, "-m", "build", "--no-isolation", "-o", out, source, cwd=scratch)
        (self.wheel,) = out.glob("*.whl")
        (about,) = metadata.distributions(path=[str(self.wheel)])
        self.name, self.requires = canonicalize_name(about.name), about.requires or []
        self.extras = about.metadata.get_all("Provides-Extra", [])
        self.plugins = [entry.name for entry in about.entry_points.select(group="hookloop")]
        self.entry_modules = {entry.module for entry in about.entry_points}
        self.url = f"git+{scratch.as_uri()}/hookloop.git" + f"#subdirectory={folder}" * bool(folder)

        with zipfile.ZipFile(self.wheel) as archive:
            names = archive.namelist()
        self.files = {name for name in names if ".dist-info/" not in name}
        home, top = source if folder else source / "core", self.name.replace("-", "_")
        sources = {str(p.relative_to(home)) for p in (home / top).rglob("*") if p.is_file()}
        assert self.files == sources, f"{self.name}: the wheel differs in {self.files ^ sources}"
        assert f"{top}/py.typed" in self.files, f"{self.name} has no py.typed"
        assert any(name.endswith("/LICENSE") for name in names), f"{self.name} has no LICENSE"

    def modules(self):
        paths = (name.removesuffix(".py") for name in self.files if name.endswith(".py"))
        names = (path.removesuffix("/__init__").replace("/", ".") for path in paths)
        return sorted(name for name in names if not name.endswith("__main__"))


def needs(wanted, ours):
    """What the requirements `wanted` bring in, by name. pip will fetch those that are not here."""
    found, seen, waiting = {}, set(), [Requirement(text) for text in wanted]
    while waiting:
        requirement = waiting.pop()
        name, extras = canonicalize_name(requirement.name), ("", *requirement.extras)
        package = ours.get(name) or next(iter(metadata.distributions(name=name)), None)
        if package is None or (name, extras) in seen:
            continue
        seen.add((name, extras))
        found[name] = package
        for each in map(Requirement, package.requires or []):
            if not each.marker or any(each.marker.evaluate({"extra": extra}) for extra in extras):
                waiting.append(each)
    return found


class Environment:
    def __init__(self, folder, wanted, ours, *, from_git=False):
        self.bin, self.work = folder / "bin", folder / "work"
        venv.create(folder, symlinks=True)
        self.work.mkdir()
        (site,) = folder.glob("lib/*/site-packages")
        extras = {each.name: ",".join(each.extras) for each in map(Requirement, wanted)}
        self.packages, arguments = [], []
        for name, package in needs(wanted, ours).items():
            if name not in ours:
                link(package, site)
                continue
            # Each of ours by its place, or pip would ask the index for the name.
            self.packages.append(package)
            source = package.url if from_git else str(package.wheel)
            arguments.append(f"{source}[{extras[name]}]" if extras.get(name) else source)
        pip = [sys.executable, "-m", "pip", "--python", self.bin / "python"]
        call(*pip, "install", *arguments, cwd=self.work)

    def python(self, code, *arguments):
        return call(self.bin / "python", "-c", code, *arguments, cwd=self.work)

    def hookloop(self, *arguments):
        return call(self.bin / "hookloop", *arguments, cwd=self.work)

    def train(self, name, *overrides):
        """The last row of a run of the config from `hookloop init`."""
        self.hookloop("train", "job.yaml", f"run.dir={name}", "train.device=cpu", *overrides)
        return json.loads((self.work / name / "metrics.jsonl").read_text().splitlines()[-1])

    def try_everything(self):
        self.hookloop("init")
        names = sorted(name for package in self.packages for name in package.plugins)
        if not names:
            assert self.train("starter")["val/accuracy"] > 0.95
            assert "train" in json.loads(self.hookloop("schema"))["properties"]
            return
        assert [line.split()[0] for line in self.hookloop("plugins").splitlines()] == names
        runs = {name: [TASKS[name]] for name in names if name in TASKS}
        if "hf" in runs:
            runs["hf"].append("plugins.hf.lora.r=2")
        if plugins := [f"plugins.{name}=true" for name in names if name not in TASKS]:
            runs["starter"] = plugins
        for name, overrides in runs.items():
            if name in PREPARATIONS:
                self.python(PREPARATIONS[name])
            row = self.train(name, "train.steps=30", "train.batch_size=4", *overrides)
            assert (row["step"], math.isfinite(row["val/loss"])) == (30, True), row
        for name in set(names) & set(TRACKERS):  # One that cannot send only warns.
            assert any(self.work.glob(f"starter/{name}/sent/*")), f"{name} has not sent its run"
        if "sweep-trial" in names:
            self.hookloop("sweep", "job.yaml", "run.seed=0,1", "train.steps=5", "train.device=cpu")
            assert (self.work / "runs/job/best.yaml").is_file()


def link(distribution, site):
    """File by file: packages may share a folder, and pip must not write through a folder's link."""
    home = distribution.locate_file("")
    records = csv.reader(distribution.read_text("RECORD").splitlines())
    # Not its commands, nor its C headers, which are most of torch's files.
    files = [file for file, *_ in records if not (file.startswith("..") or file.endswith(".h"))]
    for folder in set(map(os.path.dirname, files)):
        os.makedirs(f"{site}/{folder}", exist_ok=True)
    for file in files:
        with suppress(FileExistsError):
            os.symlink(f"{home}/{file}", f"{site}/{file}")


def alone(folder, package, extras, ours):
    wanted = f"{package.name}[{','.join(extras)}]"
    environment = Environment(folder, ["hookloop", wanted], ours)
    environment.try_everything()
    is_whole = extras == package.extras  # a module may need an extra
    environment.python(IMPORT, *(package.modules() if is_whole else package.entry_modules))


def all_from_git(folder, ours):
    Environment(folder, list(ours), ours, from_git=True).try_everything()


def main():
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(os.cpu_count()) as pool:
        scratch = Path(name).resolve()
        os.environ.update(TRACKER_SETTINGS)
        os.environ["MLFLOW_TRACKING_URI"] = Server(scratch).uri  # It ends with this process.
        snapshot(scratch)
        projects = sorted(scratch.glob("clone/plugins/*/pyproject.toml"))
        folders = ["", *(f"plugins/{file.parent.name}" for file in projects)]
        ours = {p.name: p for p in pool.map(lambda folder: Package(scratch, folder), folders)}
        print(f"built {len(ours)} sdists, and a wheel from each", flush=True)

        trials = {"all from a git URL": pool.submit(all_from_git, scratch / "git", ours)}
        for package in ours.values():
            for extras in [[], package.extras] if package.extras else [[]]:
                title = " with ".join([package.name, *extras])
                folder = scratch / title.replace(" ", "-")
                trials[title] = pool.submit(alone, folder, package, extras, ours)
        for title, trial in trials.items():
            error = trial.exception()
            verdict = f"FAILED: {type(error).__name__}: {error}" if error else "trained"
            print(f"{title}: {verdict}", flush=True)
    return any(trial.exception() for trial in trials.values())


if __name__ == "__main__":
    sys.exit(main())
