import pytest

from robustqa_jax.data.formats.readers import read_examples
from tests.data.formats.serializers import to_bytes


@pytest.fixture
def read_content(tmp_path):
    """Writes text or bytes to a file, and returns the file's examples."""

    def read_content(content, name="qa", **options):
        (tmp_path / name).write_bytes(to_bytes(content))
        return list(read_examples(tmp_path / name, **options))

    return read_content
