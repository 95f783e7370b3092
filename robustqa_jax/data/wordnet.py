"""Synonyms from NLTK's WordNet, which is downloaded on first use."""

import functools
import io
import logging
import zipfile
from typing import Any

from robustqa_jax.errors import UserError

_PROXY_VARIABLE = "NLTK_ALLOW_PROXIED_URLOPEN"

logger = logging.getLogger(__name__)


@functools.cache
def load_wordnet() -> Any:
    """Returns NLTK's WordNet reader, and downloads the corpus if necessary."""
    import nltk  # Takes a second to import.

    reader = nltk.corpus.wordnet
    try:
        try:
            reader.ensure_loaded()
        except LookupError:
            logger.info("Downloading WordNet (11 MB)")
            nltk.download("wordnet", quiet=True, raise_on_error=True, print_error_to=io.StringIO())
            reader.ensure_loaded()
    except (LookupError, ValueError, OSError, zipfile.BadZipFile) as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).replace('*', '').split())[:120]}"
        if _PROXY_VARIABLE in str(error):
            cause = f"NLTK rejects proxies; set {_PROXY_VARIABLE}=1 if the proxy is trusted"
        raise UserError(
            "The EDA operations synonym and insert need WordNet, which could not be read or "
            f"downloaded ({cause}). Install it with `python -m nltk.downloader wordnet`, or set "
            "NLTK_DATA to a directory that contains corpora/wordnet.zip."
        ) from error
    return reader


@functools.cache
def get_synonyms(word: str) -> tuple[str, ...]:
    """Returns the other lemmas of a lower-case word's synsets, sorted for reproducibility."""
    names = {
        name.lower() for synset in load_wordnet().synsets(word) for name in synset.lemma_names()
    }
    return tuple(sorted(name.replace("_", " ") for name in names - {word}))
