import shutil

import pytest

pytest.register_assert_rewrite("tests.deploy.sandbox")

from tests.deploy.sandbox import Image, Network  # noqa: E402


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    yield Image(folder)
    shutil.rmtree(folder)


@pytest.fixture
def network(image, tmp_path):
    with Network(image, tmp_path) as network:
        yield network
    logs = "".join(log.read_text() for log in network.logs)
    print(logs)
    assert "Traceback" not in logs
