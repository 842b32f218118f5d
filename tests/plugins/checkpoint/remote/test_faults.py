"""Kills, errors, time-outs, damage and a second job, against S3."""

import hashlib
import itertools
import json
import logging
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from hookloop import ConfigError
from hookloop_checkpoint import Best, CheckpointError
from hookloop_checkpoint._remote import parts
from hookloop_checkpoint._remote.client import Client
from processes import PATIENCE, in_a_process
from s3_server import KEY, SECRET, refusal
from support import plugin


def at_step(step, action):
    return plugin(on_step_end=lambda run: run.step == step and action())


def is_write(request):
    return request.method in ("PUT", "POST", "DELETE")


def wait_for(event):
    assert event.wait(PATIENCE)


# A launch carries on from step 2 and saves step 4. Each stage has a word of the request after which
# it is killed, whether that comes in the upload of step 4, and the step that the prefix then has.
STAGES = {
    "the probe": ("/probe-", False, 2),
    "the takeover": ("/manifests/", False, 2),
    "the first part": ("checkpoint.json.00000", True, 2),
    "a part in mid-file": ("state.safetensors.00001", True, 2),
    "a log": ("/logs/", True, 2),
    "the list of files": ("/files", True, 2),
    "the manifest": ("/manifests/", True, 4),
    "its copy": (".copy", True, 4),
    "the pruning": ("delete", True, 4),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_kill_at_any_stage_and_a_wiped_disk_lose_nothing(job, bucket, wipe, stage, monkeypatch):
    monkeypatch.setattr(parts, "PART_SIZE", 4000)
    word, in_step_4, carries_on_at = STAGES[stage]
    options, begun, killed = {"remote": bucket.url, "keep": 1}, [], []
    job.train(pause_at=2, **options)

    def kill(request):
        if "step-00000004" in request.path and not begun:
            begun.append(request.path)
            (job.dir / "notes").write_text("The other logs may have gone up already.")
        if is_write(request) and word in request.full_path and (begun or not in_step_4):
            killed.append(request.path)
            os.killpg(int(Path("group").read_text()), signal.SIGKILL)

    def second_launch():
        Path("group").write_text(str(os.getpgid(0)))  # The process has a group of its own.
        job.train(pause_at=4, **options)

    with bucket.interfering(after=kill):
        assert in_a_process(second_launch).code == -signal.SIGKILL
    assert len(killed) == 1
    wipe()
    assert job.ends_as_if_unbroken(**options) == carries_on_at
    assert (bucket.steps(), bucket.strays()) == ([6], [])


@pytest.mark.parametrize("denied", ["GET", "PUT", "POST", "bucket"])
def test_a_wrong_bucket_or_a_missing_permission_fails_before_the_first_step(job, bucket, denied):
    url = "s3://no-such-bucket/run" if denied == "bucket" else bucket.url
    with (
        bucket.interfering(lambda r: r.method == denied and refusal(403, "AccessDenied")),
        pytest.raises(ConfigError, match=r"NoSuchBucket|AccessDenied") as error,
    ):
        job.train(plugin(on_run_start=lambda: pytest.fail("it has started")), remote=url)
    assert url in str(error.value)
    assert KEY not in str(error.value)
    assert not any(key.startswith("manifests") for key in bucket.objects())


@pytest.mark.parametrize("unreadable", ["prefix=", "/manifests/0", "/files", "state.safetensors"])
def test_a_store_that_cannot_be_read_never_means_step_0(job, bucket, wipe, unreadable):
    job.train(pause_at=3, remote=bucket.url)
    wipe()
    with (
        bucket.interfering(lambda r: unreadable in r.full_path and refusal(503, "SlowDown")),
        pytest.raises(OSError, match="has failed for"),
    ):
        job.train(remote=bucket.url, remote_timeout=0.5)
    assert job.ends_as_if_unbroken(remote=bucket.url) == 3


def test_a_server_that_cannot_be_reached_is_named_with_the_cause(job, bucket, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(OSError, match="ConnectionRefused"):
            job.train(remote=bucket.url, remote_timeout=1)


def test_a_worker_that_is_forked_while_a_helper_starts_holds_nothing_up(bucket, monkeypatch):
    worker = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
    loop, spawn = threading.Thread(target=worker.start), subprocess._fork_exec

    def spawn_beside_a_fork(*arguments):
        loop.start()
        loop.join(0.5)  # Unless the fork is made to wait, it takes place here.
        return spawn(*arguments)

    monkeypatch.setattr(subprocess, "_fork_exec", spawn_beside_a_fork)
    with closing(Client(bucket.url, PATIENCE)) as client, ThreadPoolExecutor(1) as uploads:
        try:
            assert uploads.submit(client.keys, "parts").result(PATIENCE) == []
        finally:
            loop.join()
            worker.kill()
            worker.join()


def test_passing_errors_and_lost_answers_are_tried_again(job, bucket, wipe):
    failed, lost = itertools.count(), set()

    def lose_the_first_answer(request):
        if request.method == "PUT" and "/manifests/" in request.path and request.path not in lost:
            lost.add(request.path)
            return refusal(500, "InternalError")
        return None

    def fail_some(_):
        return next(failed) % 7 == 0 and refusal(503, "SlowDown")

    with bucket.interfering(fail_some, lose_the_first_answer):
        job.train(pause_at=3, remote=bucket.url)
        wipe()
        assert job.ends_as_if_unbroken(remote=bucket.url) == 3
    assert (bucket.steps(), bucket.strays()) == ([3, 6], [])


def test_a_request_that_hangs_times_out_and_is_made_again(job, bucket):
    hung, over = [], threading.Event()

    def hang_once(request):
        if "state.safetensors" in request.path and not hung:
            hung.append(request.path)
            over.wait(PATIENCE)

    with bucket.interfering(hang_once):
        try:
            job.train(pause_at=1, remote=bucket.url, remote_timeout=3)
        finally:
            over.set()
    assert bucket.server.requests.count(("PUT", hung[0])) == 2
    assert bucket.steps() == [1]


def test_training_does_not_wait_for_a_slow_store_and_builds_no_backlog(job, bucket, caplog):
    job.steps = 20
    held, trained, on_disk = threading.Event(), threading.Event(), []

    def hold(request):
        if "/step-" in request.path:
            held.set()
            wait_for(trained)

    watch = plugin(on_checkpoint_saved=lambda: on_disk.append(len(job.saved())))
    pacing = at_step(2, lambda: wait_for(held)), at_step(20, trained.set)
    with bucket.interfering(hold):
        job.train(watch, *pacing, remote=bucket.url, every=1, keep=1)
    sent = {path.split("step-")[1][:8] for _, path in bucket.server.requests if "step-" in path}
    assert {int(step) for step in sent} <= {1, 2, 18, 19, 20}
    assert max(on_disk[:18]) == 2
    assert job.saved() == bucket.steps() == [20]
    assert caplog.text.count("saves behind") == 1


def test_a_last_checkpoint_that_is_not_uploaded_fails_the_launch(job, bucket, monkeypatch):
    down, warned = threading.Event(), threading.Event()
    listen = [lambda record: ("an upload has failed" in record.msg and warned.set()) or True]
    monkeypatch.setattr(logging.getLogger("hookloop.checkpoint"), "filters", listen)
    outage = at_step(2, down.set), at_step(4, lambda: wait_for(warned))
    with (
        bucket.interfering(lambda _: down.is_set() and refusal(503, "SlowDown")),
        pytest.raises(OSError, match=r"not at s3://.* Run the same command again"),
    ):
        job.train(*outage, remote=bucket.url, every=3, remote_timeout=1)
    assert (job.saved(), bucket.steps()) == ([3, 6], [])
    assert job.ends_as_if_unbroken(remote=bucket.url, every=3) == 6
    assert bucket.steps() == [3, 6]
    written = b"".join(path.read_bytes() for path in job.dir.rglob("*") if path.is_file())
    assert b"an upload has failed" in written
    assert KEY.encode() not in written
    assert SECRET.encode() not in written


@pytest.mark.parametrize("what", ["state.safetensors", "/files", "missing"])
def test_a_damaged_checkpoint_is_passed_over_for_the_one_before(job, bucket, wipe, what, caplog):
    job.train(pause_at=2, remote=bucket.url)
    job.train(pause_at=4, remote=bucket.url)
    if what == "missing":
        bucket.remove(next(key for key in bucket.objects() if "step-00000004" in key))
    else:
        bucket.damage("step-00000004", what)
    wipe()
    assert job.ends_as_if_unbroken(remote=bucket.url) == 2
    assert f"passing over a damaged checkpoint: {bucket.url}/parts/" in caplog.text
    assert (bucket.steps(), bucket.steps("set_aside")) == ([2, 6], [4])


def test_damage_to_all_that_there_is_stops_every_launch(job, folder, wipe):
    job.train(pause_at=2, remote=folder.url)
    wipe()
    folder.damage("state.json")
    for _ in range(2):
        with pytest.raises(CheckpointError, match="no checkpoint to choose from is whole"):
            job.train(remote=folder.url)
    for key in folder.objects():
        if key.startswith("manifests/"):
            folder.remove(key)
    with pytest.raises(CheckpointError, match="holds a run, but no whole manifest"):
        job.train(remote=folder.url)


def test_a_damaged_manifest_has_a_copy(job, folder, wipe):
    job.train(pause_at=3, remote=folder.url, keep=1)
    wipe()
    folder.damage("manifests/")
    assert job.ends_as_if_unbroken(remote=folder.url) == 3


def test_a_damaged_log_or_best_checkpoint_stops_no_resume(job, folder, wipe, caplog):
    options = {"remote": folder.url, "keep": 1, "best": Best()}
    job.train(pause_at=3, **options)
    wipe()
    folder.damage("step-00000002", "state.safetensors")
    folder.damage(folder.manifest()["logs"]["environment.json"]["parts"][0][0])
    assert job.ends_as_if_unbroken(**options) == 3
    assert "environment.json is lost" in caplog.text
    assert folder.steps("set_aside") == [2]


def test_a_damaged_file_on_the_disk_is_fetched_again(job, folder, flip):
    job.train(pause_at=3, remote=folder.url)
    flip(job.folder(3) / "state.safetensors")
    assert job.ends_as_if_unbroken(remote=folder.url) == 3


@pytest.mark.parametrize("held_at", ["state.safetensors", "/manifests/", "between uploads"])
def test_the_later_of_two_jobs_takes_over_and_the_earlier_stops(job, elsewhere, bucket, held_at):
    """The earlier job stands still just before it writes that, while the later one runs."""
    options, begun, after = {"remote": bucket.url, "keep": 1}, [], {}
    job.train(pause_at=2, **options)
    is_held, may_go_on = threading.Event(), threading.Event()

    def hold(request):
        begun.extend(["step 5"] * ("step-00000005" in request.path))
        if begun and request.method == "PUT" and held_at in request.path and not is_held.is_set():
            is_held.set()
            wait_for(may_go_on)

    def run_the_later_job():
        if held_at != "between uploads":
            wait_for(is_held)
        try:
            assert in_a_process(lambda: elsewhere.train(pause_at=4, **options).step).value == 4
            after.update(bucket.manifest())
        finally:
            may_go_on.set()

    def save_step_5(run):
        if run.step == 5:
            run.request_checkpoint()

    earlier = (
        plugin(on_step_end=save_step_5),
        at_step(4 if "between" in held_at else 6, run_the_later_job),
    )
    with bucket.interfering(hold), pytest.raises(ConfigError, match="was taken over"):
        job.train(*earlier, **options)
    assert bucket.manifest() == after
    assert bucket.steps() == [4]
    assert [key for key in bucket.strays() if "/step-" in key] == []
    assert job.ends_as_if_unbroken(**options) == 4


def test_a_launch_that_is_refused_takes_nothing_over(job, elsewhere, folder):
    job.train(pause_at=3, remote=folder.url)
    before = folder.contents()
    elsewhere.steps = 5
    with pytest.raises(ConfigError, match="maths"):
        elsewhere.train(remote=folder.url)
    assert folder.contents() == before


def test_a_job_that_prunes_what_is_being_fetched_does_not_keep_its_successor_out(
    job, elsewhere, bucket
):
    options, pauses = {"remote": bucket.url, "keep": 1}, [3, 4]
    job.train(pause_at=2, **options)
    others_turn = threading.Lock()

    def save_another(request):
        is_fetch = request.method == "GET" and request.path.endswith("/files")
        if is_fetch and pauses and others_turn.acquire(blocking=False):
            job.train(pause_at=pauses.pop(0), **options)
            others_turn.release()

    with bucket.interfering(save_another):
        outcome = in_a_process(lambda: elsewhere.ends_as_if_unbroken(**options))
    assert outcome.value == 4, outcome.trace
    assert bucket.steps("set_aside") == []


def test_a_store_that_ignores_conditional_writes_is_warned_of(job, bucket, caplog):
    with bucket.interfering(lambda request: request.environ.pop("HTTP_IF_NONE_MATCH", 0) and None):
        job.train(pause_at=1, remote=bucket.url)
    assert caplog.text.count("ignores conditional writes") == 1


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_providers_take_their_own_variables_and_show_no_secret(
    job, bucket, scheme, monkeypatch
):
    endpoint = bucket.server.endpoint
    account = dict.fromkeys(["client_email", "private_key", "private_key_id"], "dummy")
    account |= {"gcs_base_url": endpoint, "disable_oauth": True}
    variables = {
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account),
        "GCE_METADATA_HOST": endpoint.removeprefix("http://"),
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_MSI_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": "account",
        "AZURE_STORAGE_SAS_KEY": "sv=2020&sig=hunter2",
    }
    for name in list(os.environ):
        if name.startswith(("GOOGLE_", "AZURE_")):
            monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with (
        bucket.interfering(lambda _: refusal(403, "Forbidden")),
        pytest.raises(ConfigError, match="Forbidden") as error,
    ):
        job.train(remote=f"{scheme}://shelf/run")
    assert bucket.server.requests == [("GET", "/shelf")]
    assert "hunter2" not in str(error.value)


def test_a_large_file_goes_both_ways_in_little_memory(folder, monkeypatch):
    monkeypatch.setattr(parts, "PART_SIZE", 1 << 18)
    Path("large").write_bytes(random.Random(0).randbytes(32 << 20))
    client = Client(folder.url, timeout=PATIENCE)
    tracemalloc.start()
    try:
        stored = parts.upload_file(client, Path("large"), lambda number, _: f"parts/{number}", {})
        parts.Downloader(client).fetch(stored, Path("back"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert Path("back").read_bytes() == Path("large").read_bytes()
    assert stored.sha256 == hashlib.sha256(Path("large").read_bytes()).hexdigest()
    assert peak < 16 << 20  # It is about 2 MB.
