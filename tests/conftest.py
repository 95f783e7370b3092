import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "robustqa_jax" / "sample"
REAL_MODEL = "distilbert/distilbert-base-uncased-distilled-squad"

os.environ["JAX_PLATFORMS"] = "cpu"
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROBUSTQA_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def save_tiny_model(directory, family="distilbert", layers=2):
    """Saves a randomly initialized PyTorch model with a vocabulary of the sample's words."""
    import torch
    import transformers
    from tokenizers.pre_tokenizers import BertPreTokenizer

    lines = [line for path in SAMPLE.glob("*/*.jsonl") for line in path.read_text().splitlines()]
    text = " ".join(
        f"{record['context']} {record['question']}" for record in map(json.loads, lines)
    ).lower()
    words = sorted({word for word, _ in BertPreTokenizer().pre_tokenize_str(text)})
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    sizes = {"hidden_dim": 64} if family == "distilbert" else {"intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(vocabulary) + 1024,  # Includes words that occur in no window.
        hidden_size=32,
        num_hidden_layers=layers,
        num_attention_heads=2,
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForQuestionAnswering.from_config(config)
    with torch.no_grad():  # Biases and norms start at 0 and 1, which would hide swapped weights.
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(directory)
    (directory / "vocab.txt").write_text("\n".join(vocabulary) + "\n")
    return directory


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_overrides(tmp_path_factory):
    """Settings for a short run of a one-layer model. Equal shapes let tests share compiled code."""
    return {
        "model.name": str(save_tiny_model(tmp_path_factory.mktemp("one_layer"), layers=1)),
        "model.dtype": "float32",
        "windows.length": 96,
        "windows.overlap": 16,
        "windows.question_tokens": 24,
        "meta.steps": 3,
        "meta.tasks": 3,
        "meta.inner_steps": 2,
        "meta.inner_lr": 1e-3,
        **{f"{stage}.batch_size": 4 for stage in ("base", "meta", "finetune")},
    }


@pytest.fixture(scope="session")
def real_tokenizer():
    from robustqa_jax.data.tokenizer import Tokenizer
    from robustqa_jax.model.pretrained import find_model_directory

    return Tokenizer(find_model_directory(REAL_MODEL))


def build_config(name, settings):
    from robustqa_jax.config import load_config, parse_fields

    config = load_config(name)
    config.update_from_flattened_dict(parse_fields(settings))
    return config


def build_experiment(name, settings):
    from robustqa_jax.experiment.run_cache import RunCache
    from robustqa_jax.experiment.setup import create_experiment

    return create_experiment(build_config(name, settings), RunCache())


def format_flags(settings):
    return [f"--config.{field}={value}" for field, value in settings.items()]


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def load_saved_weights(workdir, name="model"):
    import safetensors.numpy

    return safetensors.numpy.load_file(Path(workdir, name, "model.safetensors"))


def assert_same_weights(first, second, tolerance=0.0):
    import numpy as np

    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)


def start_python(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_process(process):
    try:
        stdout, stderr = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return stdout, stderr
