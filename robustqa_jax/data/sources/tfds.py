"""The SQuAD and MRQA builders of TensorFlow Datasets as a data source."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from robustqa_jax.data.diagnostics import Diagnostics
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.readers import convert_records_to_examples
from robustqa_jax.errors import UserError

_SPLITS = {"train": "train", "validation": "val", "test": "test"}


def load_tfds(name: str, diagnostics: Diagnostics | None = None) -> dict[str, list[Example]]:
    """Returns the splits of "squad", "squad/v2.0" or "mrqa/race", or of several joined by "+".

    TFDS downloads and prepares datasets that are missing from `TFDS_DATA_DIR`.
    """
    splits: dict[str, list[Example]] = {}
    for builder in _create_builders(name.split("+")):
        _prepare_dataset(builder)
        is_mrqa = builder.name == "mrqa"
        domain = builder.builder_config.name if is_mrqa else builder.name
        for split in filter(builder.info.splits.__contains__, _SPLITS):
            convert_row = _convert_mrqa_row if is_mrqa else _convert_squad_row
            records = map(convert_row, _read_rows(builder, split))
            examples = convert_records_to_examples(records, domain, diagnostics)
            splits.setdefault(_SPLITS[split], []).extend(examples)
    # MRQA's out-of-domain sets have only a labelled "test" split, treated as unsplit data.
    return {"train": splits["test"]} if list(splits) == ["test"] else splits


def _create_builders(names: list[str]) -> list[Any]:
    try:
        import tensorflow as tf

        # `tfds.builder` does not register mrqa, and makes network requests for unknown names.
        from tensorflow_datasets.datasets.squad.squad_dataset_builder import Builder as Squad
        from tensorflow_datasets.text.mrqa import MRQA
    except (ImportError, AttributeError) as error:  # The latter with an unsupported NumPy.
        raise UserError(
            f'tfds: data needs the tfds extra ({error}). Install it with `pip install ".[tfds]"` '
            "under Python 3.14 or earlier; TensorFlow has no build for 3.15."
        ) from error
    with contextlib.suppress(RuntimeError):  # The caller has already set TensorFlow's devices.
        tf.config.set_visible_devices([], "GPU")  # Reserves the GPU's memory for JAX.

    known_builders = {
        f"{builder.name}/{config.name}": (builder, config)
        for builder in (Squad, MRQA)
        for config in builder.BUILDER_CONFIGS
    }
    # The default configs, as in TFDS.
    known_builders |= {"squad": known_builders["squad/v1.1"], "mrqa": known_builders["mrqa/squad"]}
    for name in names:
        if name not in known_builders:
            raise UserError(
                f"Unknown TFDS dataset {name!r}. Known: {', '.join(sorted(known_builders))}."
            )
    return [builder(config=config) for builder, config in map(known_builders.__getitem__, names)]


def _prepare_dataset(builder: Any) -> None:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.download.download_manager import NonMatchingChecksumError

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is reserved for results.
            builder.download_and_prepare(download_config=config)
    except (OSError, tfds.download.DownloadError, NonMatchingChecksumError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"TFDS cannot prepare {builder.info.full_name}: {cause}") from error


def _read_rows(builder: Any, split: str) -> Iterator[dict[str, Any]]:
    return builder.as_dataset(split=split).as_numpy_iterator()


def _decode_passage(row: dict[str, Any]) -> str:
    return sys.intern(row["context"].decode())  # TFDS repeats a passage for each of its questions.


def _convert_squad_row(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "id": row["id"].decode(),
        "context": _decode_passage(row),
        "question": row["question"].decode(),
        "answers": {
            "text": [text.decode() for text in row["answers"]["text"]],
            "answer_start": row["answers"]["answer_start"].tolist(),
        },
        "is_impossible": len(row["answers"]["text"]) == 0,
    }


def _convert_mrqa_row(row: dict[str, Any]) -> dict[str, Any]:
    # TFDS strips the passage but keeps the offsets. The first token's offset is the shift.
    tokens = zip(row["context_tokens"]["tokens"], row["context_tokens"]["offsets"], strict=True)
    shift = next((int(offset) for token, offset in tokens if token.decode().strip()), 0)
    detected_answers = row["detected_answers"]
    starts, ends = (
        detected_answers["char_spans"][boundary] - shift for boundary in ("start", "end")
    )
    question = {
        "qid": row["qid"].decode(),
        "question": row["question"].decode(),
        "answers": [text.decode() for text in row["answers"]],
        "detected_answers": [
            {
                "text": text.decode(),
                "char_spans": [
                    [int(start), int(end)] for start, end in zip(*boundaries, strict=True)
                ],
            }
            for text, *boundaries in zip(detected_answers["text"], starts, ends, strict=True)
        ],
    }
    return {"context": _decode_passage(row), "qas": [question]}
