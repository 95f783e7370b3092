"""A model's tokenizer, loaded with `tokenizers`, which imports much faster than `transformers`."""

import json
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import implementations, processors

from robustqa_jax.errors import UserError


def _load_backend(directory: Path) -> tokenizers.Tokenizer:
    if (directory / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    path = directory / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    backend: implementations.BaseTokenizer
    if (directory / "vocab.txt").exists():
        backend = implementations.BertWordPieceTokenizer(
            str(directory / "vocab.txt"),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
    elif (directory / "merges.txt").exists():
        prefix = settings.get("add_prefix_space", False)
        backend = implementations.ByteLevelBPETokenizer(
            str(directory / "vocab.json"), str(directory / "merges.txt"), add_prefix_space=prefix
        )
        vocabulary = backend.get_vocab()
        end, start = ((token, vocabulary[token]) for token in ("</s>", "<s>"))
        backend.post_processor = processors.RobertaProcessing(end, start, add_prefix_space=prefix)
    else:
        raise FileNotFoundError("found no tokenizer.json, vocab.txt or merges.txt.")
    return tokenizers.Tokenizer.from_str(backend.to_str())


class Tokenizer:
    """Encodes texts. A window is `opening + question + middle + passage + closing`."""

    def __init__(self, directory: Path):
        try:
            self._backend = _load_backend(directory)
        except Exception as error:  # `tokenizers` raises no more specific type.
            raise UserError(f"The tokenizer in {directory} can't be read: {error}") from error
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # Encodes a literal "[SEP]" as ordinary text.
        pair = self._backend.encode("a", "b")
        question, passage = (
            [index for index, sequence_id in enumerate(pair.sequence_ids) if sequence_id == text]
            for text in (0, 1)
        )
        self.opening = pair.ids[: question[0]]
        self.middle = pair.ids[question[-1] + 1 : passage[0]]
        self.closing = pair.ids[passage[-1] + 1 :]
        if not self.opening:
            raise UserError(f"The tokenizer in {directory} adds no [CLS] token to a question.")

    def encode(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        # A lone surrogate becomes one "?", which preserves the character offsets.
        texts = [text.encode(errors="replace").decode() for text in texts]
        return self._backend.encode_batch(texts, add_special_tokens=False)
