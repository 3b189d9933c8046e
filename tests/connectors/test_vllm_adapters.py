"""Which salt a LoRA request gets as its adapter's files and loads change. tests/engines has real vLLM."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from kvrouterd_client.connectors.vllm._adapters import Adapters


@dataclass
class Image:
    identifier: str
    mm_hash: str


class Engine:
    def __init__(self, folder, settings=""):
        self.folder, self.adapters = folder, Adapters(lambda: None, settings)
        self._core = type(
            "EngineCore", (), {"add_lora": lambda *_: self.during_load(), "remove_lora": lambda *_: True}
        )
        self.during_load = lambda: True
        self.adapters.watch_loads(self._core)

    def write(self, weights, config="{}"):
        (self.folder / "adapter_config.json").write_text(config)
        (self.folder / "adapter_model.safetensors").write_text(weights)

    def lora(self, number=1, in_place=False):
        return SimpleNamespace(
            lora_name="a", lora_path=str(self.folder), lora_int_id=number, load_inplace=in_place
        )

    def load(self, **options):
        self._core().add_lora(self.lora(**options))

    def request(self, salt=None, images=(), **options):
        request = SimpleNamespace(lora_request=self.lora(**options), cache_salt=salt, block_hashes=["old"])
        request.mm_features = images
        request.update_block_hashes = lambda: request.block_hashes.append(request.cache_salt)
        request.adapter = self.adapters.salt(request)
        assert request.block_hashes == [request.cache_salt]
        return request

    def salt(self, *arguments, **options):
        return self.request(*arguments, **options).cache_salt


@pytest.mark.parametrize("is_removed", [False, True])
def test_an_id_that_is_given_to_another_adapter_never_keeps_its_salt(engine, tmp_path, is_removed):
    salts = [engine.salt()]
    engine.folder = tmp_path / "other"
    engine.folder.mkdir()
    for weights in ("second", "retrained"):
        engine.write(weights)
        if is_removed:
            engine._core().remove_lora(1)
        engine.load()
        salts.append(engine.salt())
    assert len(set(salts)) == 3 and (engine.salt() == salts[-1]) == is_removed


@pytest.fixture
def engine(tmp_path):
    engine = Engine(tmp_path)
    engine.write("first")
    engine.load()
    return engine


def test_engines_agree_on_equal_files_and_only_those(engine):
    first = engine.salt()
    assert first == Engine(engine.folder).salt() == f"{engine.adapters.versions['a']}:"
    assert engine.salt("pepper") == f"{first}pepper"
    os.utime(engine.folder / "adapter_model.safetensors", (0, 0))
    assert engine.salt() == first
    engine.write("first", config='{"lora_alpha": 2}')
    assert Engine(engine.folder).salt() != first


def test_files_that_changed_before_any_request_do_not_name_the_loaded_weights(engine):
    engine.write("second")
    assert len({engine.salt(), engine.salt(), Engine(engine.folder).salt()}) == 3
    assert not engine.request().adapter.is_current()
    engine.load(in_place=True)
    assert engine.salt() == Engine(engine.folder).salt()


def test_a_request_that_outlives_its_weights_is_stale_and_their_hashes_are_not_used_again(engine):
    running = engine.request()
    for weights in ("second", "first"):
        engine.write(weights)
        engine.load(in_place=True)
        assert not running.adapter.is_current()
        assert engine.salt() == engine.salt() != running.cache_salt


def test_files_that_change_during_a_load_name_nothing(engine):
    first = engine.salt()
    engine.during_load = lambda: engine.write("second")
    engine.load(number=2)
    assert engine.salt(number=2) not in (first, Engine(engine.folder).salt())


def test_an_image_that_the_adapter_encodes_is_encoded_again_after_retraining(engine):
    images = [Image("hash", "hash"), Image("adapter:hash", "hash")]
    plain, old = engine.request(images=images).mm_features
    engine.write("retrained")
    engine.load(in_place=True)
    assert engine.request(images=images).mm_features[0] == plain == images[0]
    assert engine.request(images=images).mm_features[1].identifier != old.identifier


def test_the_engines_lora_settings_are_in_the_salt(engine):
    assert Engine(engine.folder, "a").salt() == Engine(engine.folder, "a").salt() != engine.salt()
