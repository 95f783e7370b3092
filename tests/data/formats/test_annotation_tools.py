import json

import pytest

from robustqa_jax.data.example import Example
from robustqa_jax.errors import UserError
from tests.data.formats.serializers import to_csv, to_jsonl, to_xlsx

PASSAGE = "The pool opens at seven.\nIt is unclear when it closes."
SEVEN = {"start": 18, "end": 23, "text": "seven", "labels": ["Answer"]}
AT_SEVEN = {"start": 15, "end": 23, "text": "at seven", "labels": ["Answer"]}
COMMENT = {"from_name": "note", "type": "textarea", "value": {"text": ["unclear"]}}
CHOICE = {"from_name": "label", "type": "choices", "value": {"choices": ["pool"]}}

# For each task id, the spans of each annotation.
PROJECT = {1: [[SEVEN], [AT_SEVEN], []], 2: [], 3: [[]], 4: [[SEVEN]]}
EXPECTED = [
    Example("1", "qa", "Q1?", PASSAGE, ("seven", "at seven"), ((18, 23), (15, 23))),
    Example("2", "qa", "Q2?", PASSAGE, labelled=False),
    Example("3", "qa", "Q3?", PASSAGE),
    Example("4", "qa", "Q4?", PASSAGE, ("seven",), ((18, 23),)),
]


def build_task(task_id, *annotation_results, **data):
    return {
        "id": task_id,
        "data": {"text": PASSAGE, "question": f"Q{task_id}?"} | data,
        "annotations": [{"result": results} for results in annotation_results],
    }


def build_span_result(span, control="answer"):
    return {"from_name": control, "type": "labels", "value": span}


def export_json(control):
    tasks = []
    for task_id, annotations in PROJECT.items():
        results = [
            [COMMENT, CHOICE, *(build_span_result(span, control) for span in spans)]
            for spans in annotations
        ]
        tasks.append(build_task(task_id, *results))
    return json.dumps(tasks)


def build_flat_rows(control):
    rows = []
    for task_id, annotations in PROJECT.items():
        task = {"id": task_id, "text": PASSAGE, "question": f"Q{task_id}?"}
        rows += [
            task
            | {"annotation_id": 10 * task_id + index, "lead_time": 4, "note": "unclear"}
            | {"label": "pool"}
            | ({control: spans} if spans else {})
            for index, spans in enumerate(annotations)
        ] or [task]
    return rows


def export_json_min(control):
    return json.dumps(build_flat_rows(control))


def build_table(control):
    rows = build_flat_rows(control)
    rows.append(rows.pop(1))  # Sorting can separate the rows of a task.
    header = list(rows[0])
    cells = ([row.get(name, "") for name in header] for row in rows)
    return [
        header,
        *([json.dumps(cell) if isinstance(cell, list) else cell for cell in row] for row in cells),
    ]


def export_csv(control):
    return to_csv(*build_table(control))


def export_xlsx(control):
    return to_xlsx(*build_table(control))


def export_edited_csv(control):
    header, *rows = build_table(control)
    id_index = header.index("annotation_id")
    for row in rows:
        row[id_index] = row[id_index] or "NA"
    return to_csv([name.replace("_", " ").title() for name in header], *rows)


@pytest.mark.parametrize("control", ["answer", "highlight"])
@pytest.mark.parametrize(
    "export", [export_json, export_json_min, export_csv, export_xlsx, export_edited_csv]
)
@pytest.mark.parametrize("blank_answers", ["", "unanswerable", "unlabelled"])
def test_label_studio_exports_give_the_same_examples(read_content, export, control, blank_answers):
    assert read_content(export(control), blank_answers=blank_answers) == EXPECTED


def test_label_studio_task_data_and_region_comments_are_not_answers(read_content):
    region_comment = COMMENT | {"value": {"start": 0, "end": 8, "text": ["unclear"]}}
    tasks = [build_task(2, answer="pool"), build_task(3, [region_comment], answer="pool")]
    assert read_content(json.dumps(tasks)) == EXPECTED[1:3]


def test_label_studio_escaped_line_break_is_restored(read_content):
    span = {"start": 18, "end": 27, "text": "seven.\\nIt"}
    (example,) = read_content(json.dumps([build_task(1, [build_span_result(span)])]))
    assert (example.answers, example.spans) == (("seven.\nIt",), ((18, 27),))


def test_free_text_answers_require_a_column_override(read_content):
    text_result = {"from_name": "answer", "type": "textarea", "value": {"text": ["seven"]}}
    row = {"id": 4, "text": PASSAGE, "question": "Q4?", "answer": "seven"}
    for export in build_task(4, [text_result]), row | {"annotation_id": 1, "lead_time": 4}:
        with pytest.raises(UserError, match="record 1: .*no span.*--columns=answer=answer"):
            read_content(json.dumps([export]))
        assert read_content(json.dumps([export]), columns={"answer": "answer"}) == EXPECTED[3:]


@pytest.mark.parametrize(
    "reference", ["/data/upload/2/9c-lease terms.txt", "s3://bucket/lease", "https://a.test/b"]
)
def test_label_studio_passage_reference_is_rejected(read_content, reference):
    result = build_span_result({"start": 2, "end": 6})
    tasks = [build_task(1, [result]), build_task(2, [result], text=reference)]
    with pytest.raises(UserError, match="record 2: the passage is the file path or URL"):
        read_content(json.dumps(tasks))
    with pytest.raises(UserError, match="record 1: the passage is the file path or URL"):
        read_content(json.dumps(tasks[1:]))


def test_span_outside_the_passage_is_rejected(read_content):
    task = build_task(1, [build_span_result({"start": 930, "end": 944})])
    with pytest.raises(UserError, match="record 1: the span from 930 to 944"):
        read_content(json.dumps([task]))


def test_prodigy_trains_on_accepted_spans_only(read_content):
    def build_record(task_id, decision, *spans):
        return {
            "text": PASSAGE,
            "meta": {"question": f"Q{task_id}?", "id": task_id},
            "_task_hash": task_id,
            "label": "pool",
            "spans": [
                {"start": span["start"], "end": span["end"], "label": "ANSWER"} for span in spans
            ],
            "answer": decision,
        }

    content = to_jsonl(
        build_record(1, "accept", SEVEN),
        build_record(2, "reject", SEVEN),
        build_record(3, "accept"),
        build_record(4, "ignore", AT_SEVEN),
        build_record(4, "accept", SEVEN),
        build_record(1, "accept", AT_SEVEN),
    )
    assert read_content(content) == EXPECTED


@pytest.mark.parametrize(
    ("key", "span"),
    [
        ("label", [18, 23, "ANSWER"]),
        ("labels", [18, 23, "ANSWER"]),
        ("entities", {"id": 1, "label": "ANSWER", "start_offset": 18, "end_offset": 23}),
    ],
)
def test_doccano_spans(read_content, key, span):
    content = to_jsonl(
        {"id": 3, "text": PASSAGE, "question": "Q3?", key: [], "Comments": []},
        {"id": 4, "text": PASSAGE, "question": "Q4?", key: [span], "Comments": ["pool"]},
    )
    assert read_content(content) == EXPECTED[2:]
    assert not read_content(content, blank_answers="unlabelled")[0].labelled
