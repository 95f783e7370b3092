import errno
import hashlib
import shutil
from unittest import mock

import huggingface_hub
import pytest

from robustqa_jax.errors import UserError
from robustqa_jax.model import pretrained
from tests.conftest import assert_same_weights


@pytest.fixture(scope="module")
def sharded_model(tiny_model, tmp_path_factory):
    import transformers

    directory = tmp_path_factory.mktemp("sharded")
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(tiny_model)
    model.save_pretrained(directory, max_shard_size="100KB")
    shutil.copy(tiny_model / "vocab.txt", directory)
    assert len(list(directory.glob("*.safetensors"))) > 1
    return directory


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Mocks the hub. `revisions` maps a revision to a directory, and `downloads` logs requests."""
    hub = mock.Mock(revisions={}, downloads=[], error=None)

    def snapshot_download(name, revision, allow_patterns, local_files_only=False, local_dir=None):
        assert name == "owner/model"
        directory = local_dir or tmp_path / "hub" / str(revision)
        if local_files_only:
            if not directory.exists():
                raise huggingface_hub.errors.LocalEntryNotFoundError(name)
            return directory
        if hub.error and not local_dir:
            raise hub.error
        hub.downloads.append(revision)
        directory.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for path in hub.revisions[revision].glob(pattern):
                shutil.copy(path, directory)
        return directory

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return hub


def test_sharded_model_has_the_same_weights(tiny_model, sharded_model):
    expected, actual = (pretrained.load_model(str(path)) for path in (tiny_model, sharded_model))
    assert_same_weights(actual.weights, expected.weights)


def test_missing_shard_is_named(sharded_model, tmp_path):
    directory = shutil.copytree(sharded_model, tmp_path / "model")
    shard = max(directory.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(UserError, match=shard.name):
        pretrained.load_model(str(directory))


def test_hash_of_a_single_file_is_its_sha256_and_is_computed_once(tmp_path):
    for value in 0, 1:
        content = bytes([value]) * (2**20 + value)
        (tmp_path / "model.safetensors").write_bytes(content)
        with mock.patch("hashlib.file_digest", wraps=hashlib.file_digest) as file_digest:
            assert pretrained.hash_weights(tmp_path) == hashlib.sha256(content).hexdigest()
            pretrained.hash_model(tmp_path)
        assert file_digest.call_count == 1


def test_model_hash_covers_every_shard_the_config_and_the_tokenizer(sharded_model, tmp_path):
    directory = shutil.copytree(sharded_model, tmp_path / "model")
    (directory / "README.md").write_text("A model card.")
    hashes = {pretrained.hash_model(directory), pretrained.hash_model(sharded_model)}
    assert len(hashes) == 1
    paths = [*directory.glob("*.safetensors"), directory / "config.json", directory / "vocab.txt"]
    for path in paths:
        path.write_bytes(path.read_bytes() + b" ")
        hashes.add(pretrained.hash_model(directory))
    assert len(hashes) == len(paths) + 1


def test_each_revision_is_downloaded_once(hub, tiny_model, sharded_model):
    hub.revisions = {None: tiny_model, "refs/pr/1": sharded_model}
    for _ in range(2):
        for name, source in ("owner/model", tiny_model), ("owner/model@refs/pr/1", sharded_model):
            directory = pretrained.load_model(name).directory
            assert pretrained.hash_model(directory) == pretrained.hash_model(source)
    assert hub.downloads == [None, "refs/pr/1"]


def test_training_record_is_downloaded(hub, tiny_model, tmp_path):
    hub.revisions[None] = shutil.copytree(tiny_model, tmp_path / "adapted")
    (hub.revisions[None] / "training_record.json").write_text("{}")
    assert (pretrained.find_model_directory("owner/model") / "training_record.json").exists()


@pytest.mark.parametrize("pattern", ["model-00001-*", "vocab.txt", "config.json"])
def test_interrupted_download_is_completed(hub, sharded_model, pattern):
    hub.revisions = {None: sharded_model}
    (path,) = pretrained.find_model_directory("owner/model").glob(pattern)
    path.unlink()
    pretrained.find_model_directory("owner/model")
    assert path.exists()


def test_unwritable_hub_cache_does_not_stop_the_download(hub, tiny_model):
    hub.revisions, hub.error = {None: tiny_model}, OSError(errno.EROFS, "Read-only file system")
    assert pretrained.load_model("owner/model").has_head


def test_timeout_overflow_names_the_variable(hub):
    hub.error = OverflowError("timeout is too large")
    with pytest.raises(UserError, match="HF_HUB_ETAG_TIMEOUT"):
        pretrained.load_model("owner/model")


def test_model_with_only_pickled_weights_gets_conversion_instructions(hub, tiny_model, tmp_path):
    directory = hub.revisions[None] = shutil.copytree(tiny_model, tmp_path / "pickled")
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    for name in str(directory), "owner/model":
        with pytest.raises(UserError, match=r"\.bin weights are not supported.*save_pretrained"):
            pretrained.load_model(name)
