import pytest

from robustqa_jax.data import eda, output_guard
from robustqa_jax.data.check import check
from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.example import Answer
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.data.output_guard import check_output_path
from robustqa_jax.errors import UserError
from robustqa_jax.evaluation.predictions import write_predictions

LABELS = "id,context,question,answer\n1,Old ice melts fast.,What melts?,ice\n"
KINDS = {
    "predictions": output_guard.PREDICTIONS,
    "copies": output_guard.EDA_COPIES,
    "checked": output_guard.CHECKED_DATA,
    "report": output_guard.REPORT,
}


def create_label_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(LABELS)
    return root


def write_output(kind_name, data, out):
    examples = load_dataset(data).train
    if kind_name == "predictions":
        write_predictions(
            [("1", [Answer('"ice"\n', 4, 7, 0.5)]), ("2", [Answer("", 0, 0, 0)])], out
        )
    elif kind_name == "copies":
        write_squad(eda.augment(examples, operations=["swap"], copies=2), out)
    elif kind_name == "checked":
        check(data, out=out)
    else:
        out.write_text("<!doctype html>\n<title>run · RobustQA report</title>", encoding="utf-8")


@pytest.mark.parametrize(
    ("written_kind", "name"),
    [
        *(("predictions", f"out.{extension}") for extension in ("csv", "json", "jsonl")),
        ("copies", "out.json"),
        ("copies", "out.json.gz"),
        ("checked", "out.json"),
        ("report", "out.html"),
    ],
)
def test_output_replaces_only_its_own_kind(tmp_path, written_kind, name):
    data, out = create_label_files(tmp_path / "data", "a.csv"), tmp_path / name
    write_output(written_kind, data, out)
    for kind_name, kind in KINDS.items():
        if kind_name == written_kind:
            check_output_path(out, kind, data=data)
        else:
            with pytest.raises(UserError, match=f"exists and is not {kind.description}"):
                check_output_path(out, kind, data=data)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(
    "content",
    [
        LABELS,
        "Id,Predicted,My correction\n1,ice,Old ice\n",
        '{"version": "v2.0", "data": [{"title": "Ice", "paragraphs": []}]}',
        '{\n  "context": "Ice melts.",\n  "question": "What?"\n}\n',
    ],
)
def test_user_file_is_never_replaced(tmp_path, kind, content):
    (tmp_path / "file").write_text(content)
    with pytest.raises(UserError, match="exists and is not"):
        check_output_path(tmp_path / "file", kind)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_input_is_detected_through_links(tmp_path, kind):
    data = create_label_files(tmp_path / "data", "train/a.csv", "val/a.csv")
    (tmp_path / "symbolic.csv").symlink_to(data / "val" / "a.csv")
    (tmp_path / "hard.csv").hardlink_to(data / "val" / "a.csv")
    for out in data / "val" / "a.csv", tmp_path / "symbolic.csv", tmp_path / "hard.csv":
        for inputs in {"data": data}, {"data": out}, {"inputs": [data / "val" / "a.csv"]}:
            with pytest.raises(UserError, match="would overwrite"):
                check_output_path(out, kind, **inputs)


@pytest.mark.parametrize(
    ("names", "kind_name", "out_name", "is_allowed"),
    [
        ("a.csv", "predictions", "answers.csv", True),
        ("train.csv val.csv", "predictions", "answers.json", True),
        ("a.csv", "predictions", "test/answers.csv", False),
        ("a.csv", "copies", "copies.json", True),
        ("a.csv", "copies", "train/copies.json", False),
        ("train.csv val.csv", "copies", "copies.json", False),
        ("train/a.csv val/a.csv", "copies", "train/copies.json", True),
        ("train/a.csv val/a.csv", "copies", "val/copies.json", False),
        ("a.csv", "checked", "clean.json", False),
        ("a.csv", "checked", "clean/a.json", True),
    ],
)
def test_output_in_the_data_directory(tmp_path, names, kind_name, out_name, is_allowed):
    data = create_label_files(tmp_path / "data", *names.split())
    (tmp_path / "link").symlink_to(data)
    out, original_splits = tmp_path / "link" / out_name, load_dataset(data).splits
    if not is_allowed:
        with pytest.raises(UserError, match="would change how --data"):
            check_output_path(out, KINDS[kind_name], data=data)
        return
    check_output_path(out, KINDS[kind_name], data=data)
    write_output(kind_name, data, out)
    check_output_path(out, KINDS[kind_name], data=data)
    exclude = out if kind_name == "copies" else None
    assert load_dataset(data, exclude=exclude).splits == original_splits


def test_model_files_are_protected(tmp_path):
    create_label_files(tmp_path, "config.json", "model.safetensors")
    (tmp_path / "special_tokens_map.json").write_text('{\n  "cls_token": "[CLS]"\n}\n')
    for name in "special_tokens_map.json", "added_tokens.json":
        with pytest.raises(UserError, match="model directory"):
            check_output_path(tmp_path / name, output_guard.PREDICTIONS)


@pytest.mark.parametrize(
    ("kind_name", "name"), [("checked", "val_questions.json"), ("predictions", "val.jsonl")]
)
def test_run_files_are_protected(tmp_path, kind_name, name):
    out = tmp_path / "predictions" / name
    write_output(kind_name, create_label_files(tmp_path, "a.csv") / "a.csv", out)
    check_output_path(out, KINDS[kind_name])
    (tmp_path / "run.json").write_text("{}")
    with pytest.raises(UserError, match="a file of a run directory"):
        check_output_path(out, KINDS[kind_name])


def test_unwritable_path_is_rejected(tmp_path):
    create_label_files(tmp_path, "file")
    for out in tmp_path, tmp_path / "file" / "answers.csv":
        with pytest.raises(UserError, match="Can't write"):
            check_output_path(out, output_guard.PREDICTIONS)


def test_check_replaces_output_without_a_generator_field(tmp_path):
    data = create_label_files(tmp_path / "data", "a.csv")
    write_squad(load_dataset(data).train * 2, tmp_path / "clean.json")
    check(data, out=tmp_path / "clean.json")
    assert len(load_dataset(tmp_path / "clean.json").train) == 1


def test_check_removes_its_stale_splits(tmp_path):
    out = tmp_path / "out" / "clean.json"
    for index, (names, expected) in enumerate(
        [
            ("a.csv", {"clean.json"}),
            ("train.csv val.csv test.csv", {"train.json", "val.json", "test.json"}),
            ("train.csv val.csv", {"train.json", "val.json"}),
            ("a.csv", {"clean.json"}),
        ]
    ):
        check(create_label_files(tmp_path / str(index), *names.split()), out=out)
        assert {file.name for file in out.parent.rglob("*.json")} == expected


def test_check_never_removes_its_input_or_its_sibling_splits(tmp_path):
    out = tmp_path / "clean.json"
    check(create_label_files(tmp_path / "data", "train.csv", "val.csv"), out=out)
    check(tmp_path / "clean" / "train.json", out=out)
    assert load_dataset(tmp_path / "clean" / "train.json").train == load_dataset(out).train
    assert list(load_dataset(tmp_path / "clean").splits) == ["train", "val"]


def test_check_rejects_a_directory_with_other_data(tmp_path):
    data = create_label_files(tmp_path / "data", "train.csv", "val.csv")
    create_label_files(tmp_path / "clean", "test.csv")
    with pytest.raises(UserError, match="test.csv would be read with them"):
        check(data, out=tmp_path / "clean.json")
    assert [file.name for file in (tmp_path / "clean").iterdir()] == ["test.csv"]
