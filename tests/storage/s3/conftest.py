"""A real S3 server, SeaweedFS, on loopback."""

import json
import socket
import time

import fsspec
import pytest

from tests.harness.processes import Process, eventually, free_port


class Server:
    def __init__(self, home):
        self._home = home
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = {}
        while len(set(self._ports.values())) < len(names):
            self._ports = {name: free_port() for name in names}
        keys = [{"accessKey": "test", "secretKey": "test"}]
        (home / "s3.json").write_text(
            json.dumps({"identities": [{"name": "test", "credentials": keys, "actions": ["Admin"]}]})
        )
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        options = {
            "ip": "127.0.0.1",
            "dir": self._home,
            "s3.config": self._home / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": self._home / "s3.socket",
            "filer.localSocket": self._home / "filer.socket",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            **self._ports,
        }
        self.process = Process(["weed", "server", "-s3", *(f"-{n}={v}" for n, v in options.items())], cwd=self._home)
        eventually(self._listening, lambda: self.process.output)

    def _listening(self):
        assert self.process.popen.poll() is None, self.process.output
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._ports["s3.port"])) == 0

    def stop(self):
        time.sleep(1)  # it acknowledges writes a little before they reach its own files
        self.process.kill()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        server.start()
        try:
            server.files = fsspec.filesystem("s3", use_listings_cache=False)
            server.files.mkdir("runs")
            yield server
        finally:
            server.process.kill()


@pytest.fixture
def url(server, tmp_path):
    return f"s3://runs/{tmp_path.name}"
