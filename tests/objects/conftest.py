import uuid
from types import SimpleNamespace

import pytest
from obstore.store import LocalStore

from tests.objects.s3 import BUCKET, S3Server


@pytest.fixture(scope="module")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    prefix = uuid.uuid4().hex
    return _bucket(f"s3://{BUCKET}/{prefix}", s3_server.store(prefix), server=s3_server)


@pytest.fixture
def folder(tmp_path):
    return _bucket(
        f"file://{tmp_path}/objects", LocalStore(tmp_path / "objects", mkdir=True), path=tmp_path / "objects"
    )


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.s3)])
def bucket(request):
    return request.getfixturevalue(request.param)


def _bucket(url, store, **more):
    def sizes():
        return {each["path"]: each["size"] for each in store.list().collect()}

    return SimpleNamespace(flag=f"--object-store={url}", store=store, sizes=sizes, **more)
