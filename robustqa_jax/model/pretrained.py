"""Locates, loads, hashes and exports Hugging Face model directories."""

import contextlib
import dataclasses
import errno
import functools
import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Lets NumPy read bfloat16 checkpoints.
import numpy as np
import safetensors
import safetensors.numpy

from robustqa_jax.errors import UserError
from robustqa_jax.model.architecture import HEAD_CLASSES, Architecture
from robustqa_jax.model.encoder import Weights, get_weight_shapes
from robustqa_jax.storage import cache, remote

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
SETTINGS_KEY = "robustqa"  # The key of the window and decoding settings in config.json.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
)
_HUB_FILES = [
    "config.json",
    WEIGHTS_FILE,
    SHARD_INDEX_FILE,
    "model-*.safetensors",
    "training_record.json",
    *TOKENIZER_FILES,
]
_CONVERSION_HINT = (
    "Pickled .bin weights are not supported. Convert them with transformers: "
    "AutoModelForQuestionAnswering.from_pretrained(NAME).save_pretrained(DIR), and the same "
    "with AutoTokenizer."
)
_UNWRITABLE_ERRNOS = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)
# A small file can be rewritten within the resolution of its timestamp, and is fast to hash.
_MIN_MEMOIZED_BYTES = 1 << 20

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class PretrainedModel:
    name: str
    directory: Path
    config: dict[str, Any]
    architecture: Architecture
    weights: Weights  # float32, on the host; without `head.*` if the checkpoint has no span head.

    @property
    def has_head(self) -> bool:
        return "head.kernel" in self.weights

    @property
    def settings(self) -> dict[str, Any]:
        return self.config.get(SETTINGS_KEY, {})

    def get_initial_weights(self, seed: int) -> Weights:
        """Returns the weights, with a randomly initialized span head if there is none."""
        kernel = np.random.default_rng(seed).normal(0, 0.02, (self.architecture.hidden_size, 2))
        head = {"head.kernel": kernel.astype(np.float32), "head.bias": np.zeros(2, np.float32)}
        return head | self.weights


def hash_weights(directory: Path) -> str:
    """Returns the SHA-256 of the weights file, or of the shards' hashes."""
    hashes = [_hash_file(path) for path in _list_weight_files(directory)]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()


def hash_model(directory: Path) -> str:
    """Returns a hash of the weights, `config.json` and the tokenizer files, for cache keys."""
    paths = [directory / name for name in ("config.json", *TOKENIZER_FILES)]
    hashes = {path.name: _hash_file(path) for path in paths if path.is_file()}
    return hashlib.sha256(json.dumps([hash_weights(directory), hashes]).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    status = path.stat()
    if status.st_size < _MIN_MEMOIZED_BYTES:
        return _compute_sha256.__wrapped__(path, ())
    return _compute_sha256(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.cache
def _compute_sha256(path: Path, file_version: tuple[int, ...]) -> str:
    """`file_version` invalidates the memoized hash when the file changes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_weights(directory: Path) -> bool:
    return (directory / WEIGHTS_FILE).is_file() or (directory / SHARD_INDEX_FILE).is_file()


def _list_weight_files(directory: Path) -> list[Path]:
    if (directory / WEIGHTS_FILE).is_file():
        return [directory / WEIGHTS_FILE]
    try:
        names = set(json.loads((directory / SHARD_INDEX_FILE).read_bytes())["weight_map"].values())
    except (ValueError, KeyError) as error:
        raise UserError(f"{directory / SHARD_INDEX_FILE} has no valid weight_map") from error
    return [directory / Path(name).name for name in sorted(names)]


def find_model_directory(name: str) -> Path:
    """Resolves a run directory, a model directory, a URL of either, or `HUB_NAME[@REVISION]`."""
    path = remote.fetch_model(name) if "://" in name else Path(name).expanduser()
    if (path / "domain_models").is_dir():
        choices = ", ".join(str(model) for model in sorted((path / "domain_models").iterdir()))
        raise UserError(f"{name} has a model for each domain. Specify one of: {choices}.")
    for directory in (path / "model", path):
        if _has_weights(directory):
            return directory
    if any(path.glob("pytorch_model*.bin")):
        raise UserError(f"The model {name} has no {WEIGHTS_FILE}. {_CONVERSION_HINT}")
    if path.exists():
        raise UserError(
            f"{name} is not a directory with {WEIGHTS_FILE} or model/{WEIGHTS_FILE}. An unfinished "
            "run has no model yet, and a sweep keeps models only with --keep_models."
        )
    try:
        directory = _download_snapshot(name)
    except Exception as error:  # huggingface_hub propagates the errors of its HTTP client.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if isinstance(error, OverflowError):
            cause += "; lower HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT, for example to 600"
        raise UserError(
            f"The model {name!r} is not a directory, and can't be downloaded from the Hugging Face "
            f"hub: {cause}"
        ) from error
    if not _has_weights(directory):
        raise UserError(f"The hub model {name!r} has no {WEIGHTS_FILE}. {_CONVERSION_HINT}")
    return directory


def _download_snapshot(name: str) -> Path:
    import huggingface_hub

    repository, _, revision = name.partition("@")

    def get_snapshot(**options: Any) -> Path:
        options |= {"revision": revision or None, "allow_patterns": _HUB_FILES}
        return Path(huggingface_hub.snapshot_download(repository, **options))

    # A cached snapshot needs no request, and does not change while a run is being resumed.
    with contextlib.suppress(OSError):
        directory = get_snapshot(local_files_only=True)
        vocabularies = (directory / file for file in ("tokenizer.json", "vocab.txt", "merges.txt"))
        required = [directory / "config.json", *_list_weight_files(directory)]
        if any(map(Path.exists, vocabularies)) and all(map(Path.exists, required)):
            return directory
    logger.info("Downloading %s", name)
    try:
        return get_snapshot()
    except OSError as error:
        if error.errno not in _UNWRITABLE_ERRNOS:
            raise
        logger.warning("The Hugging Face cache is not writable (%s).", error.strerror)
        key = cache.make_key(name)
        return get_snapshot(local_dir=cache.reserve_directory("models", key, 2 << 30))


def load_model(name: str) -> PretrainedModel:
    """Loads a model. Raises if an encoder weight is missing, unexpected or has a wrong shape."""
    directory = find_model_directory(name)
    try:
        config = json.loads((directory / "config.json").read_bytes())
        architecture = Architecture.from_config(config)
        tensors: dict[str, np.ndarray] = {}
        for path in _list_weight_files(directory):
            tensors |= safetensors.numpy.load_file(path)
        weights = _convert_tensors(tensors, architecture)
    except KeyError as error:
        raise UserError(f"Cannot load the model {name}: config.json lacks {error}.") from error
    except (UserError, OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot load the model {name}: {error}.") from error
    return PretrainedModel(name, directory, config, architecture, weights)


def _normalize_tensor_name(name: str, family: str) -> str:
    name = name.replace(".gamma", ".weight").replace(".beta", ".bias")
    lacks_prefix = name.startswith(("embeddings.", "transformer.", "encoder."))
    return f"{family}.{name}" if lacks_prefix else name


def _convert_tensors(tensors: dict[str, np.ndarray], architecture: Architecture) -> Weights:
    family = architecture.family
    tensors = {_normalize_tensor_name(name, family): tensor for name, tensor in tensors.items()}
    has_head = any(name.startswith("qa_outputs.") for name in tensors)
    weights = {}
    for name, expected_shape in get_weight_shapes(architecture).items():
        if name.startswith("head.") and not has_head:
            continue
        tensor_names = architecture.get_checkpoint_names(name)
        missing_names = [tensor_name for tensor_name in tensor_names if tensor_name not in tensors]
        if missing_names:
            raise UserError(f"it lacks the weight {missing_names[0]}")
        fused_tensor = np.concatenate(
            [tensors.pop(tensor_name) for tensor_name in tensor_names], dtype=np.float32
        )
        weights[name] = fused_tensor.T if name.endswith(".kernel") else fused_tensor
        if weights[name].shape != expected_shape:
            raise UserError(f"the shape of {tensor_names[0]} does not match config.json")
    for name in tensors:  # Poolers, other heads and index buffers do not affect span logits.
        if name.startswith(f"{family}.") and ".pooler." not in name and not name.endswith("_ids"):
            raise UserError(f"config.json does not define the weight {name}")
    return weights


def export_model(
    origin: PretrainedModel, weights: Weights, settings: dict[str, Any], directory: Path
) -> None:
    """Writes a directory that PyTorch's `AutoModelForQuestionAnswering` loads."""
    tensors: dict[str, np.ndarray] = {}
    for name, value in weights.items():
        tensor_names = origin.architecture.get_checkpoint_names(name)
        fused_tensor = np.asarray(value).T if name.endswith(".kernel") else np.asarray(value)
        split_tensors = map(np.ascontiguousarray, np.split(fused_tensor, len(tensor_names)))
        tensors.update(zip(tensor_names, split_tensors, strict=True))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
    # The labels of another head would give PyTorch's span head the wrong size.
    stale_keys = ("id2label", "label2id", "num_labels", "torch_dtype", "_name_or_path")
    config = {key: value for key, value in origin.config.items() if key not in stale_keys}
    config |= {"architectures": [HEAD_CLASSES[origin.architecture.family]], "dtype": "float32"}
    (directory / "config.json").write_text(json.dumps(config | {SETTINGS_KEY: settings}, indent=2))
    for file in TOKENIZER_FILES:
        if (origin.directory / file).exists():
            shutil.copyfile(origin.directory / file, directory / file)
