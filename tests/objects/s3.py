"""A real S3 server, SeaweedFS, on loopback with made-up credentials."""

import json
import subprocess
import urllib.request
from contextlib import suppress

import obstore
from obstore.store import S3Store

from kvrouterd.cli.cluster import free_address, wait_until

BUCKET = "pages"
_SERVICES = ("master", "volume", "filer", "s3")


class S3Server:
    def __init__(self, folder):
        self._folder = folder
        ports = {
            f"{name}.port{end}": free_address().rpartition(":")[2]
            for name in _SERVICES
            for end in ("", ".grpc")
        }
        self._master, self.endpoint = (
            f"127.0.0.1:{ports['master.port']}",
            f"http://127.0.0.1:{ports['s3.port']}",
        )
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy-secret",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        keys = {"accessKey": "dummy", "secretKey": "dummy-secret"}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._command = [
            *("weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"),
            *(
                "-master.volumeSizeLimitMB=1024",
                "-volume.max=64",
                "-volume.preStopSeconds=0",
                "-s3.port.iceberg=0",
            ),
            *(f"-filer.localSocket={folder}/filer.sock", f"-s3.localSocket={folder}/s3.sock"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self._filer = f"http://127.0.0.1:{ports['filer.port']}"
        self.start()

    def start(self):
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log)
        wait_until(self._takes_objects, "SeaweedFS to start", 120)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def store(self, prefix=""):
        """The library alone."""
        return S3Store(
            BUCKET,
            prefix=prefix or None,
            endpoint=self.endpoint,
            access_key_id="dummy",
            secret_access_key="dummy-secret",
            region="us-east-1",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def _takes_objects(self):
        assert self.process.poll() is None, (self._folder / "log").read_text()[-3000:]
        with suppress(OSError, obstore.exceptions.BaseError):
            # A bucket is a folder of the filer.
            request = urllib.request.Request(f"{self._filer}/buckets/{BUCKET}/", method="POST")
            with suppress(urllib.error.HTTPError):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5).close()
            return self.store().put("ready", bytes(1 << 16))
        return False
