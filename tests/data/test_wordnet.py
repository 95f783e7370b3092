from unittest import mock

import nltk
import pytest

from robustqa_jax.data import wordnet
from robustqa_jax.errors import UserError


def test_rejected_proxy_names_the_opt_in_variable(tmp_path, monkeypatch):
    """Runs NLTK's downloader, which rejects the proxy before it opens a connection."""
    url = "https://127.0.0.1:1/index.xml"
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:1")
    for name in "no_proxy", "NO_PROXY", "NLTK_ALLOW_PROXIED_URLOPEN":
        monkeypatch.delenv(name, raising=False)
    # NLTK rejects loopback URLs before it checks the proxy.
    monkeypatch.setattr(nltk.pathsec, "validate_network_url", lambda *_, **__: None)
    monkeypatch.setattr(nltk, "download", nltk.downloader.Downloader(url, str(tmp_path)).download)
    reader = mock.Mock(**{"ensure_loaded.side_effect": LookupError})
    monkeypatch.setitem(vars(nltk.corpus), "wordnet", reader)
    with pytest.raises(UserError, match="set NLTK_ALLOW_PROXIED_URLOPEN=1"):
        wordnet.load_wordnet.__wrapped__()
