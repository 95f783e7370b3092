import json
import re
from importlib import metadata

import pytest

from tests.conftest import ROOT, start_python, wait_for_process


@pytest.mark.slow
@pytest.mark.skipif(
    not any(metadata.distributions(name="jax-cuda13-pjrt")), reason="needs jax[cuda13]"
)
@pytest.mark.parametrize("device_count", [1, 8])
def test_training_and_prediction_compile_for_h100s(tiny_overrides, tmp_path, device_count):
    settings = tiny_overrides | {"meta.tasks": 8}
    flags = [f"--set={field}={value}" for field, value in settings.items()]
    script = ROOT / "scripts" / "compile_for_gpu.py"
    wait_for_process(start_python(script, f"--out={tmp_path}", f"--devices={device_count}", *flags))

    schedule = json.loads((tmp_path / "schedule.json").read_text())
    texts = {entry["hlo"]: (tmp_path / entry["hlo"]).read_text() for entry in schedule}
    chunks = [entry for entry in schedule if entry["hlo"].startswith("chunk")]
    assert sum(entry["calls"] for entry in chunks) == pytest.approx(8 / device_count)
    for entry in chunks:
        assert "__cublas" in texts[entry["hlo"]] and "attention_backward" in texts[entry["hlo"]]
    has_collective = any(re.search(r" all-reduce(-start)?\(", text) for text in texts.values())
    assert has_collective == (device_count > 1)
    prediction = (tmp_path / "prediction.hlo").read_text()
    assert "attention_forward" in prediction and "attention_backward" not in prediction
