import base64
import importlib.util
import re
import struct
import xml.etree.ElementTree as xml

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robustqa_jax.errors import UserError
from robustqa_jax.reporting import curves, plots, tensorboard
from robustqa_jax.reporting.changes import MAX_QUESTIONS, split_at_marks
from robustqa_jax.reporting.report import write_report
from robustqa_jax.reporting.run_records import read_sweep
from robustqa_jax.reporting.summary import Summary
from tests.reporting.synthetic_runs import build_examples, write_json, write_run, write_sweep


def extract_plot_texts(page):
    """Returns the text of each plot that the page embeds."""
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [" ".join(xml.fromstring(base64.b64decode(image)).itertext()) for image in images]


def read_summaries(directory):
    return [Summary(group) for group in read_sweep(directory).groups]


def test_grid_plots_are_embedded_and_saved(tmp_path):
    runs = [
        ({"k": k, "lr": 1e-5}, seed, {"correct": range(9 * k + seed)})
        for k in (1, 3)
        for seed in (0, 1)
    ]
    write_sweep(tmp_path, [*runs, ({"k": 1, "lr": 0.1}, 0, "diverged")])
    page = write_report([tmp_path]).read_text(encoding="utf-8")
    names = {"heat-map", "f1-k", "f1-lr", "domains", "time", "inner-loop", "training"}
    saved = {path.name for path in (tmp_path / "plots").iterdir()}
    assert saved == {f"{name}.{kind}" for name in names for kind in ("pdf", "svg")}
    assert len(extract_plot_texts(page)) == len(names)
    assert "68.75 ± 1.77" in page and "diverged" in page
    assert "17 improved" in page and page.count("<article>") == MAX_QUESTIONS
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_user_text_is_escaped_and_long_passages_are_truncated(tmp_path):
    markup, currency = "<script>x</script>", r"$5 \frac $10"
    examples = build_examples(
        domains=(markup, currency), question=markup, tail=markup + " la" * 2000
    )
    run = write_run(tmp_path, range(5, 30), examples=examples, model=markup, selected_on="val")
    (run / "metrics.jsonl").write_text("")
    page = write_report([run]).read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;x" in page
    assert currency in extract_plot_texts(page)[0]
    assert all("selected on val" in text for text in extract_plot_texts(page))
    assert '<mark class="after gold" title="after, gold">Ana Roy</mark>' in page
    assert "5 regressed" in page and " la" * 100 not in page


def test_several_directories_are_paired_only_on_the_same_data(tmp_path):
    directories = [
        write_run(tmp_path / "a" / "run", range(30)),
        write_run(tmp_path / "b" / "run", range(12), seed=4),
        write_run(tmp_path / "c" / "run", range(40), examples=build_examples(tail=" Twice.")),
    ]
    for directory in directories:
        (directory / "metrics.jsonl").write_text("")
    page = write_report(directories, tmp_path / "out" / "all.html").read_text(encoding="utf-8")
    assert "different val data" in page
    _, same, other = page.split("<section>")
    assert "a/run" in same and "b/run" in same and "c/run" not in same
    assert "-45.0 [" in same and "against the best" not in other
    assert (tmp_path / "out" / "plots" / "domains-2.pdf").is_file()


def test_directories_without_scores_are_rejected(tmp_path):
    write_json(tmp_path / "started" / "config.json", {"seed": 0})
    write_sweep(tmp_path / "sweep", [({}, 0, "unfinished")])
    write_sweep(tmp_path / "diverged", [({}, 0, "diverged")])
    for name, message in [
        ("absent", "not a directory"),
        (".", "not a run or a sweep"),
        ("started", "unfinished"),
        ("sweep", "No run of the sweep"),
        ("diverged/run0", "diverged.*NaN at step 2"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report([tmp_path / name])
    assert "diverged" in write_report([tmp_path / "diverged"]).read_text(encoding="utf-8")


def test_the_field_plot_orders_numbers_and_shows_their_scores(tmp_path):
    write_sweep(tmp_path, [({"k": k}, 0, {"correct": range(k)}) for k in (20, 4, 10)])
    (axes,) = plots.plot_field(read_summaries(tmp_path), "k").figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["4", "10", "20"]
    assert axes.lines[-1].get_xydata().tolist() == [[0, 10], [1, 25], [2, 50]]


def test_curves_average_over_seeds_and_the_steps_of_an_epoch(tmp_path):
    (summary,) = read_summaries(
        write_sweep(tmp_path, [({}, seed, {"correct": []}) for seed in (0, 2)])
    )
    inner = {
        epoch: losses.tolist() for epoch, losses in curves.compute_inner_losses(summary).items()
    }
    assert inner == {1: [4, 2], 2: [2, 1]}
    stages = curves.compute_stage_curves(summary)
    assert stages["finetune", "loss"].tolist() == [[1, 2], [2, 0.5]]
    assert stages["finetune", "val F1"].tolist() == [[2, 50]]


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2900), st.integers(0, 100)), min_size=3, max_size=3))
def test_overlapping_marks_cover_their_spans(spans):
    text = "".join(chr(0x4E00 + index) for index in range(3000))
    marks = {name: (start, start + size) for name, (start, size) in zip("abc", spans, strict=True)}
    segments = split_at_marks(text, marks)
    for name, (start, end) in marks.items():
        assert "".join(segment for segment, names in segments if name in names) == text[start:end]
    assert sum(len(segment) for segment, _ in segments) < 1700


def test_tensorboard_has_each_point_once_after_a_rewrite(tmp_path):
    event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
    directory = tensorboard.write_curves(write_run(tmp_path, []))
    next(directory.iterdir()).rename(directory / "events.out.tfevents.1.earlier")
    tensorboard.write_curves(tmp_path)
    data, points = b"".join(path.read_bytes() for path in directory.iterdir()), []
    while data:  # A record is a length, a checksum, an event and a checksum.
        (size,) = struct.unpack_from("<Q", data)
        event, data = event_pb2.Event.FromString(data[12 : 12 + size]), data[16 + size :]
        points += [(value.tag, event.step, value.simple_value) for value in event.summary.value]
    assert [point[1:] for point in points if point[0] == "meta/loss"] == [(1, 3), (2, 2), (3, 1.5)]
    assert ("finetune/f1", 5, 50) in points


def test_missing_tensorboard_names_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install"):
        tensorboard.require_tensorboard()


def test_an_adapt_report_starts_with_the_verdict_and_the_candidates(tmp_path):
    """The entry has only the keys that release 0.4.0 wrote."""
    candidates = [
        {"name": "no adaptation", "f1": 25.0, "gain": 0.0, "interval": [0.0, 0.0]},
        {"name": "Reptile, 1.0 epochs", "f1": 30.0, "gain": 5.0, "interval": [None, None]},
        {"name": "Reptile, 2.0 epochs", "f1": 75.0, "gain": 50.0, "interval": [30.0, 70.0]},
    ]
    adapt = {"winner": "Reptile, 2.0 epochs", "verdict": "It <helps>.", "candidates": candidates}
    page = write_report([write_run(tmp_path, range(30), adapt=adapt)]).read_text(encoding="utf-8")
    opening = page.partition('<div class="cards">')[0]
    assert opening.index("It &lt;helps&gt;.") < opening.index("+50.0 [+30.0, +70.0]")
    assert opening.count(">winner<") == 1


def test_plots_of_another_program_are_not_replaced(tmp_path):
    run, existing_plot = write_run(tmp_path / "run", range(30)), tmp_path / "plots" / "time.pdf"
    (run / "metrics.jsonl").write_text("")
    existing_plot.parent.mkdir()
    existing_plot.write_bytes(b"%PDF")
    for _ in range(2):
        write_report([run], tmp_path / "report.html")
    assert existing_plot.read_bytes() == b"%PDF"
    names = {path.name for path in existing_plot.parent.glob("*.pdf")}
    assert names == {"time.pdf", "time-2.pdf", "domains.pdf"}


def test_the_field_plot_shows_actual_label_counts(tmp_path):
    field = "data.labels_per_domain"
    runs = [
        ({field: count}, 0, {"correct": [], "labels_per_domain": {"a": min(count, 127)}})
        for count in (16, 256, 512)
    ]
    (axes,) = plots.plot_field(read_summaries(write_sweep(tmp_path, runs)), field).figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["16", "127"]


@pytest.mark.parametrize("name", ["labels.csv", "run/results.json", "index.html", "report.html"])
def test_a_file_that_is_not_a_report_is_not_replaced(tmp_path, name):
    run, path = write_run(tmp_path / "run", range(30)), tmp_path / name
    if not path.exists():
        path.write_text("context,question,answer\n")
    content = path.read_bytes()
    with pytest.raises(UserError, match="is not a report"):
        write_report([run], tmp_path if name == "report.html" else path)
    assert path.read_bytes() == content and not (tmp_path / "plots").exists()
