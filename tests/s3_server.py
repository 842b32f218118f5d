"""moto's S3 on loopback, with a way to interfere with each request."""

import io
import logging
import threading
import uuid
from contextlib import contextmanager

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

KEY, SECRET = "DUMMYACCESSKEY", "dummy-secret-for-tests"


def refusal(status, code):
    """As S3 does, it quotes the request's key."""
    body = f"<Error><Code>{code}</Code><Message>planted for {KEY}</Message></Error>"
    return Response(body, status=status)


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        self.before = self.after = lambda request: None
        """Each may block, or return a response that takes the place of moto's."""
        self.requests = []
        self._moto = create_backend_app("s3")
        self._one_at_a_time = threading.Lock()  # moto's conditional put is not atomic.
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self._server.handle_error = lambda *_: None  # A killed client leaves in mid-request.
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.client = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
        )

    def _serve(self, environ, start_response):
        request = Request(environ)
        data = request.get_data()
        is_tested = "Boto3" not in request.user_agent.string
        if is_tested:
            self.requests.append((request.method, request.path))
        if len(data) != (request.content_length or 0):
            response = refusal(400, "IncompleteBody")
        elif not (response := is_tested and self.before(request)):
            replay = environ | {"wsgi.input": io.BytesIO(data)}
            with self._one_at_a_time:
                response = Response.from_app(self._moto, replay, buffered=True)
            response = (is_tested and self.after(request)) or response
        return response(environ, start_response)

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self.client.close()


class Bucket:
    """A new bucket, whose prefix `run` is read with boto3."""

    def __init__(self, server):
        self.server, self.name = server, f"b{uuid.uuid4().hex}"
        self.url = f"s3://{self.name}/run"
        server.client.create_bucket(Bucket=self.name)

    def objects(self):
        found = self.server.client.list_objects_v2(Bucket=self.name).get("Contents", [])
        return [each["Key"].removeprefix("run/") for each in found]

    def read(self, key):
        return self.server.client.get_object(Bucket=self.name, Key=f"run/{key}")["Body"].read()

    def write(self, key, data):
        self.server.client.put_object(Bucket=self.name, Key=f"run/{key}", Body=data)

    def remove(self, key):
        self.server.client.delete_object(Bucket=self.name, Key=f"run/{key}")

    @contextmanager
    def interfering(self, before=None, after=None):
        server, usual = self.server, (self.server.before, self.server.after)
        server.before, server.after = before or server.before, after or server.after
        try:
            yield
        finally:
            server.before, server.after = usual
