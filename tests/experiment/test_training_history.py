import shutil

import pytest

import robustqa_jax
from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.data.training_record import FILE_NAME
from robustqa_jax.experiment.training_history import load_starting_record
from robustqa_jax.model.pretrained import load_model
from tests.conftest import SAMPLE, build_config


@pytest.fixture
def run_directory(tiny_overrides, tmp_path):
    """A Reptile run on labels.json, from which it held out a val split."""
    write_squad(load_dataset(SAMPLE).train, tmp_path / "labels.json")
    settings = {"data.target": tmp_path / "labels.json", "data.hold_out": 0.25}
    robustqa_jax.train(build_config("reptile", tiny_overrides | settings), tmp_path / "run")
    return tmp_path / "run"


def test_a_missing_record_is_rebuilt_from_the_run_directory(run_directory, tmp_path, caplog):
    dataset = load_dataset(tmp_path / "labels.json", hold_out=0.25)

    def find_unseen(directory):
        record = load_starting_record(load_model(str(directory)))
        return record.exclude_seen(dataset.train + dataset.val)

    assert find_unseen(run_directory) == dataset.val
    (run_directory / "model" / FILE_NAME).unlink()
    assert find_unseen(run_directory) == dataset.val
    assert FILE_NAME not in caplog.text

    moved = shutil.copytree(run_directory / "model", tmp_path / "moved")
    assert find_unseen(moved) == dataset.train + dataset.val
    assert f"has no {FILE_NAME}" in caplog.text
