"""MLflow's own server on loopback, with faults that a test can switch on, and a reader for it.

It is the WSGI application that `mlflow server` hands to gunicorn. It is served here without that
command, which starts several interpreters and, if it finds Docker, clears containers away.
"""

import json
import logging
import multiprocessing
import os
import socket
import sys
import threading
import urllib.parse
import urllib.request
import warnings


class Server:
    """`fault` is "" or one of FAULTS. The reader's own requests never meet it."""

    FAULTS = ("", "refuse", "hang", "lose answers", "refuse files")

    def __init__(self, folder, port=0):
        context = multiprocessing.get_context("fork")
        self._fault, self._met = context.RawValue("i", 0), context.RawValue("i", 0)
        with socket.create_server(("127.0.0.1", port)) as listener:
            self.uri = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self.process = context.Process(target=self._serve, args=(folder, listener), daemon=True)
            self.process.start()

    def _serve(self, folder, listener):
        warnings.simplefilter("ignore")  # The tests make errors of them.

        os.environ["_MLFLOW_SERVER_FILE_STORE"] = f"sqlite:///{folder}/mlflow.db"
        os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = "mlflow-artifacts:/"
        os.environ["_MLFLOW_SERVER_ARTIFACT_DESTINATION"] = f"{folder}/artifacts"
        os.environ["_MLFLOW_SERVER_SERVE_ARTIFACTS"] = "true"
        os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        sys.modules["mlflow.server.auth"] = None  # It is optional, and takes seconds to import.
        from mlflow.server import app
        from werkzeug.serving import make_server

        def faulty(environ, start_response):
            fault = "" if "HTTP_X_READER" in environ else self.FAULTS[self._fault.value]
            path = environ["PATH_INFO"]
            if fault == "hang":
                self._met.value += 1
                threading.Event().wait()
            is_lost = fault == "lose answers" and path.endswith(("/runs/create", "/log-batch"))
            if is_lost:
                list(app(environ, lambda *_: None))
                self._fault.value = 0
            if is_lost or fault == "refuse" or (fault == "refuse files" and "artifacts" in path):
                self._met.value += 1
                start_response("503 Service Unavailable", [])
                return [b""]
            return app(environ, start_response)

        for name in ("werkzeug", "mlflow.server.jobs"):  # MLflow's jobs would need pandas.
            logging.getLogger(name).setLevel(logging.ERROR)
        make_server("127.0.0.1", 0, faulty, threaded=True, fd=listener.fileno()).serve_forever()

    def set_fault(self, fault):
        self._fault.value, self._met.value = self.FAULTS.index(fault), 0

    def has_met_fault(self):
        return self._met.value > 0

    def stop(self):
        self.process.kill()
        self.process.join()

    def _request(self, path, body=None, /, **query):
        url = f"{self.uri}/{path}?{urllib.parse.urlencode(query)}"
        headers = {"Content-Type": "application/json", "X-Reader": "1"}
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=240) as answer:
            return answer.read()

    def api(self, path, body=None, /, **query):
        return json.loads(self._request(f"api/2.0/mlflow/{path}", body, **query))

    def runs(self, experiment):
        """Oldest first, each with its `params` and `tags` as dicts."""
        search = {"max_results": 1, "filter": f"name = '{experiment}'"}
        ids = [
            e["experiment_id"]
            for e in self.api("experiments/search", search).get("experiments", [])
        ]
        found = self.api("runs/search", {"experiment_ids": ids}).get("runs", []) if ids else []
        return [
            run["info"]
            | {
                part: {each["key"]: each.get("value") for each in run["data"].get(part, [])}
                for part in ("params", "tags", "metrics")
            }
            for run in reversed(found)
        ]

    def curves(self, run):
        """Each metric's points as (step, value), with any step that is there twice."""
        curves = {}
        for name in run["metrics"]:
            query = {"run_id": run["run_id"], "metric_key": name, "max_results": 25000}
            points = self.api("metrics/get-history", **query)["metrics"]
            curves[name] = sorted((int(p["step"]), repr(float(p["value"]))) for p in points)
        return curves

    def files(self, run, path=""):
        found = self.api("artifacts/list", run_id=run["run_id"], path=path).get("files", [])
        nested = (self.files(run, f["path"]) if f["is_dir"] else [f["path"]] for f in found)
        return sorted(name for names in nested for name in names)

    def file(self, run, path):
        return self._request("get-artifact", run_id=run["run_id"], path=path)
