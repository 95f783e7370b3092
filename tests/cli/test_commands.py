import csv
import json
import shutil

import numpy as np
import pytest

from robustqa_jax.cli.main import main
from robustqa_jax.config import DEFAULT_FIELDS
from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.formats.readers import read_examples
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.storage import cache
from tests.conftest import (
    REAL_MODEL,
    ROOT,
    SAMPLE,
    format_flags,
    read_jsonl,
    start_python,
    wait_for_process,
)

REAL_DATA = ROOT.parent / "shared" / "data"
RECIPES = SAMPLE / "val" / "recipes.jsonl"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.meta.iner_steps=3"], "Did you mean meta.inner_steps?"),
        (["--config.meta.inner_steps=many"], "must be an integer"),
        (["--config.meta.inner_steps=0"], "meta.inner_steps must be from 1"),
        (["--config.meta.inner_lr=nan"], "meta.inner_lr must be finite"),
        (["--config.meta.learner=maml"], "one of reptile, fomaml, multitask"),
        (["--config.windows.overlap=90"], "windows.overlap (90) must be less"),
        (["--config.windows.length=600"], "at most 512 tokens"),
        (["--config.model.frozen_layers=9"], "has 1 layers"),
        (["--config.meta.sampling=a=1"], "contracts=1:maintenance=1:recipes=1"),
        (["--config.meta.split=separated"], "meta.held_out"),
        (["--config.meta.keep_best"], "requires meta.eval_every"),
        (["--config.model.name=/no/such/model"], "/no/such/model"),
        (["--config=reptil"], "Unknown config 'reptil'"),
        (["--config=reptile:fast"], "Unknown variant 'fast'"),
        (["--config=reptile_indomain"], "--source"),
        (["--data=missing.json"], "missing.json"),
        (["--data=broken.json"], "broken.json"),
        (["--data="], "--data is empty"),
        (["--sweep=meta.inner_steps=1,0"], "meta.inner_steps must be from 1"),
        (["--sweep=everything"], "FIELD=A,B,C"),
        (["--dta=x"], "Did you mean: data"),
        (["--top_k=2"], "does not accept --top_k"),
        (["--blank_answers=maybe"], "one of unanswerable, unlabelled, not 'maybe'"),
        (["--config.decode.min_answer_tokens=40"], "(40) must be <= decode.max_answer_tokens (30)"),
        (["predcit"], "Did you mean predict?"),
    ],
)
def test_user_error_prints_one_message_before_training(
    tiny_overrides, tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.json").write_text('{"data": [')
    assert main(["--config=reptile", *format_flags(tiny_overrides), *flags]) == 1
    out, stderr = capsys.readouterr()
    assert (
        not out
        and stderr.splitlines()[-1].startswith("Error: ")
        and message in stderr.splitlines()[-1]
    )
    assert not (tmp_path / "runs").exists()


def test_a_model_that_cannot_be_downloaded_stops_the_run(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    process = start_python(
        ROOT / "main.py", "--config=reptile", f"--workdir={tmp_path}/run", **offline
    )
    _, stderr = process.communicate(timeout=120)
    assert process.returncode == 1 and "can't be downloaded" in stderr and "Traceback" not in stderr


def test_run_logs_its_inputs_and_prints_a_table(tiny_overrides, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert (
        main(
            [
                f"--config={ROOT}/configs/reptile.py",
                f"--source={SAMPLE}",
                *format_flags(tiny_overrides),
            ]
        )
        == 0
    )
    out, stderr = capsys.readouterr()
    assert all(
        text in stderr for text in ("bundled sample", "Device: 1", "Model: ", "--source is ignored")
    )
    (workdir,) = (tmp_path / "runs").iterdir()
    results = json.loads((workdir / "results.json").read_text())
    assert f"{results['domains']['recipes']['f1']:.2f}" in out
    assert out.splitlines()[-1] == f"Run directory: runs/{workdir.name}"
    assert main(["report", str(workdir)]) == 0 and (workdir / "report.html").exists()


@pytest.mark.parametrize("extension", ["jsonl", "csv", "json"])
def test_predict_then_score_on_the_real_model(tmp_path, capsys, extension):
    data, out = tmp_path / "data.jsonl", tmp_path / f"answers.{extension}"
    fields = {"question": "Where is the mill?", "answer": "Tolby"}
    records = [
        {"id": "a", "context": "The mill is in Tolby.", **fields},
        {"id": "b", "context": "", **fields},
    ]
    data.write_text("\n".join(map(json.dumps, records)))
    assert main(["predict", f"--model={REAL_MODEL}", f"--data={data}", f"--out={out}"]) == 0
    assert main(["score", f"--data={data}", f"--predictions={out}"]) == 0
    assert json.loads(capsys.readouterr().out)["f1"] == 50
    if extension == "jsonl":
        assert read_jsonl(out)[1] == {"id": "b", "answer": "", "start": 0, "end": 0, "score": 0}


@pytest.mark.slow
@pytest.mark.skipif(not REAL_DATA.exists(), reason="requires the files in ../shared/data")
def test_every_real_file_gets_one_answer_for_each_question(tiny_overrides, tmp_path, capsys):
    out = tmp_path / "answers.jsonl"
    for path in [*REAL_DATA.glob("formats/*"), *REAL_DATA.glob("unseen/*")]:
        examples = list(read_examples(path))
        if path.parent.name == "unseen":
            examples, path = examples[:40], tmp_path / path.name
            write_squad(examples, path)
        assert (
            main(
                [
                    "predict",
                    f"--model={tiny_overrides['model.name']}",
                    f"--data={path}",
                    f"--out={out}",
                ]
            )
            == 0
        )
        for example, line in zip(examples, read_jsonl(out), strict=True):
            assert line["id"] == example.id and 0 <= line["score"] <= 1
            assert line["answer"] == example.context[line["start"] : line["end"]] != ""
        assert main(["score", f"--data={path}", f"--predictions={out}"]) == 0
        scores = json.loads(capsys.readouterr().out)
        assert (scores["questions"], scores["missing"]) == (len(examples), 0)


def test_one_question_is_printed(capsys):
    flags = ["--question=Where is the mill?", "--context=The mill is in Tolby."]
    assert main(["predict", f"--model={REAL_MODEL}", *flags]) == 0
    assert capsys.readouterr().out == "Tolby\n"


def test_augment_writes_edited_copies_and_preserves_its_input(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data, out = shutil.copy(RECIPES, tmp_path / "in.jsonl"), tmp_path / "out.json"
    assert main(["augment", "--data=~/in.jsonl", f"--out={data}", "--operations=swap"]) == 1
    assert main(["augment", f"--data={data}", f"--out={out}", "--operations=swap"]) == 0
    for original, copy in zip(read_examples(RECIPES), read_examples(out), strict=True):
        assert (
            copy.context != original.context
            and copy.context[slice(*copy.spans[0])] == original.answers[0]
        )


@pytest.mark.parametrize("command", [["--help"], ["cache"], ["check", f"--data={RECIPES}"]])
def test_commands_without_a_model_import_no_jax(command):
    code = "import sys; from robustqa_jax.cli.main import main;"
    code += "sys.exit(main() or 'jax' in sys.modules)"
    assert wait_for_process(start_python("-c", code, *command))[0]


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [field for field in DEFAULT_FIELDS if f"`{field}`" not in page] == []


@pytest.mark.parametrize("command", ["predict", "augment"])
@pytest.mark.parametrize("name", ["labels.csv", "labels.json"])
def test_output_never_replaces_a_file_in_the_data_directory(
    tiny_overrides, tmp_path, command, name
):
    (tmp_path / "labels.csv").write_text("question,context,answer\nWho?,Ana signed it.,Ana\n")
    write_squad(read_examples(RECIPES), tmp_path / "labels.json")
    expected = (tmp_path / name).read_bytes()
    option = (
        f"--model={tiny_overrides['model.name']}" if command == "predict" else "--operations=swap"
    )
    assert main([command, option, f"--data={tmp_path}", f"--out={tmp_path / name}"]) == 1
    assert (tmp_path / name).read_bytes() == expected


def write_table(path, answered_count):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [
        (example.question, example.context, example.answers[0] if index < answered_count else "")
        for index, example in enumerate(load_dataset(SAMPLE).train)
    ]
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("question", "context", "answer"), *rows])


def test_unfinished_table_requires_blank_answers(tiny_overrides, tmp_path, capsys):
    write_table(tmp_path / "labels.csv", answered_count=60)
    data = f"--data={tmp_path / 'labels.csv'}"
    train = [
        "--config=reptile",
        data,
        f"--workdir={tmp_path / 'run'}",
        *format_flags(tiny_overrides),
    ]
    augment = ["augment", data, f"--out={tmp_path / 'copies.json'}", "--operations=swap"]
    for command in train, augment:
        assert main(command) == 1 and "--blank_answers" in capsys.readouterr().err
    assert main([*train, "--blank_answers=unlabelled", "--config.data.labels_per_domain=16"]) == 0
    results = json.loads((tmp_path / "run" / "results.json").read_text())
    assert results["labels_per_domain"] == {"labels": 16}


def test_cache_command_prints_sizes_and_clears(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ROBUSTQA_CACHE", str(tmp_path))
    cache.save_arrays("logits", "key", {"array": np.zeros(2**21, np.uint8)})
    assert main(["cache"]) == 0
    assert capsys.readouterr().out.split() == ["logits", "2.0", "MiB", "total", "2.0", "MiB"]
    assert main(["cache", "--clear"]) == 0
    assert cache.load_arrays("logits", "key") is None


def test_buffering_and_block_size_do_not_change_predictions(tiny_overrides, tmp_path, monkeypatch):
    flags = ["predict", f"--model={tiny_overrides['model.name']}", f"--data={RECIPES}"]
    flags.append("--config.model.dtype=float32")
    assert main([*flags, f"--out={tmp_path / 'buffered.csv'}"]) == 0
    monkeypatch.setattr("robustqa_jax.cli.commands._MAX_BUFFERED_CHARACTERS", 1000)
    monkeypatch.setattr("robustqa_jax.data.windows._BLOCK_CHARACTERS", 5000)
    assert main([*flags, f"--out={tmp_path / 'streamed.csv'}"]) == 0
    assert (tmp_path / "streamed.csv").read_text() == (tmp_path / "buffered.csv").read_text()


@pytest.mark.parametrize(
    ("data", "workdir"),
    [("data/train/sweep.csv", "data/train"), ("data", "data"), ("data", "data/train")],
)
def test_workdir_never_overwrites_or_pollutes_the_data(
    tiny_overrides, tmp_path, capsys, data, workdir
):
    labels = tmp_path / "data" / "train" / "sweep.csv"
    write_table(labels, answered_count=144)
    expected = labels.read_bytes()
    flags = [f"--data={tmp_path / data}", f"--workdir={tmp_path / workdir}", "--seeds=1"]
    assert main(["--config=reptile", *flags, *format_flags(tiny_overrides)]) == 1
    assert "Choose another --workdir" in capsys.readouterr().err
    assert labels.read_bytes() == expected and not list(tmp_path.rglob("*.json"))
