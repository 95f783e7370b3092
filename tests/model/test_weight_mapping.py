"""The mapping between checkpoint tensors and the model's weights."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from robustqa_jax.errors import UserError
from robustqa_jax.model import pretrained
from tests.conftest import assert_same_weights


def copy_with_changes(model, directory, change=lambda tensors: tensors, **config):
    shutil.copytree(model, directory)
    tensors = change(safetensors.numpy.load_file(directory / "model.safetensors"))
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")
    original = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(original | config))
    return str(directory)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
        lambda name: name.removeprefix("distilbert."),
    ],
)
def test_legacy_names_give_the_same_weights(tiny_model, tmp_path, rename):
    directory = copy_with_changes(
        tiny_model, tmp_path / "m", lambda t: {rename(n): w for n, w in t.items()}
    )
    assert_same_weights(
        pretrained.load_model(directory).weights, pretrained.load_model(str(tiny_model)).weights
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"n_layers": 3}, "lacks the weight distilbert.transformer.layer.2"),
        ({"n_layers": 1}, "does not define the weight distilbert.transformer.layer.1"),
        ({"hidden_dim": 8}, "shape of distilbert.transformer.layer.0.ffn"),
        ({"model_type": "gpt2"}, "architecture is 'gpt2'"),
        ({"activation": "relu"}, "activation is 'relu'"),
    ],
)
def test_a_checkpoint_that_does_not_match_its_config_is_rejected(
    tiny_model, tmp_path, config, message
):
    with pytest.raises(UserError, match=message):
        pretrained.load_model(copy_with_changes(tiny_model, tmp_path / "m", **config))


def test_kernels_are_exported_transposed(tiny_model, tmp_path):
    kernel = np.array([[1, 2], [3, 4]], np.float32)
    pretrained.export_model(
        pretrained.load_model(str(tiny_model)), {"head.kernel": kernel}, {}, tmp_path
    )
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}
        assert file.get_tensor("qa_outputs.weight").tolist() == [[1, 3], [2, 4]]
