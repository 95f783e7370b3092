import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats import json_files, readers, workbooks
from robustqa_jax.data.formats.columns import parse_columns
from robustqa_jax.data.formats.readers import read_examples
from robustqa_jax.errors import UserError
from tests.data.formats.serializers import to_arrow, to_bytes, to_csv, to_jsonl, to_parquet, to_xlsx

ICE = Example("1", "qa", "What melts?", "Ice melts.", ("Ice",), ((0, 3),))
ROW = {"id": 1, "context": "Ice melts.", "question": "What melts?"}
FLAT = ROW | {"answers": {"text": ["Ice"], "answer_start": [0]}}
QA = {"id": "1", "question": "What melts?", "answers": [{"text": "Ice", "answer_start": 0}]}
MRQA = {
    "context": "Ice melts.",
    "context_tokens": [["Ice", 0]],
    "qas": [
        {
            "id": "other",
            "qid": "1",
            "question": "What melts?",
            "answers": ["Ice"],
            "detected_answers": [{"text": "ICE", "char_spans": [[0, 2]]}],
        }
    ],
}
HUB_MRQA = ROW | {
    "answers": ["Ice"],
    "detected_answers": {"text": ["Ice"], "char_spans": [{"start": [0], "end": [2]}]},
}
REGION = {"start": 0, "end": 3, "text": "Ice", "labels": ["Answer"]}
HEADER = ["id", "context", "question", "answer", "answer_start"]
CELLS = [1, "Ice melts.", "What melts?", "Ice", 0]


def build_squad(*qas, **top_level):
    return {"data": [{"paragraphs": [{"context": "Ice melts.", "qas": list(qas)}]}], **top_level}


def build_task(*annotations):
    data = {"text": "Ice melts.", "question": "What melts?"}
    return {"id": 1, "data": data, "annotations": list(annotations)}


FORMATS = {
    "squad": json.dumps(build_squad(QA, version="1.1")),
    "haystack": json.dumps(build_squad(QA | {"id": 1, "is_impossible": False}), indent=2),
    "flat jsonl": to_jsonl(FLAT),
    "flat list": json.dumps([FLAT], indent=1),
    "flat under data": json.dumps({"data": [FLAT]}),
    "by column": json.dumps({key: [value] for key, value in FLAT.items()}),
    "pandas": json.dumps({key: {"0": value} for key, value in FLAT.items()}),
    "pandas split": json.dumps({"columns": HEADER, "index": [0], "data": [CELLS]}),
    "float id": to_jsonl(ROW | {"id": 1.0, "answers.text": ["Ice"], "answers.answer_start": [0.0]}),
    "mrqa": to_jsonl({"header": {"dataset": "x"}}, MRQA),
    "mrqa, no header": "\n" + to_jsonl(MRQA) + "\r\n",
    "mrqa parquet": to_parquet(HUB_MRQA),
    "label studio": json.dumps([build_task({"result": [{"value": REGION}]})]),
    "label studio, no text": json.dumps(
        [build_task({"result": [{"value": {"start": 0, "end": 3}}]})]
    ),
    "label studio min": json.dumps([ROW | {"answer": [REGION]}]),
    "label studio csv": to_csv(HEADER[:4], [*CELLS[:3], json.dumps([REGION])]),
    "hub csv": to_csv(
        HEADER[:4],
        [
            *CELLS[:3],
            "{'text': array(['Ice'], dtype=object), 'answer_start': array([0], dtype=int32)}",
        ],
    ),
    "csv": to_csv(HEADER, CELLS),
    "tsv": to_csv(HEADER, CELLS, delimiter="\t"),
    "semicolons": "sep=;\n" + to_csv(HEADER, CELLS, delimiter=";"),
    "cr line endings": to_csv(HEADER, CELLS, lineterminator="\r"),
    "utf-16": to_csv(HEADER, CELLS, delimiter="\t").encode("utf-16"),
    "title and empty rows": to_csv(["Labels, final"], [], HEADER, [""] * 5, CELLS, [], HEADER),
    "padded cells": 'ID, Passage, Question, Answer\n1, "Ice melts.", What melts?, ice\n',
    "text is the answer": to_csv(["id", "context", "question", "text"], CELLS[:4]),
    "xlsx": to_xlsx(["Labels"], [], HEADER, CELLS, [], [None]),
    "parquet": to_parquet(FLAT),
    "arrow stream": to_arrow(pyarrow.ipc.new_stream, FLAT),
    "feather": to_arrow(pyarrow.ipc.new_file, FLAT),
}


@pytest.mark.parametrize("content", FORMATS.values(), ids=FORMATS)
def test_every_format_gives_the_same_example(read_content, content):
    assert read_content(content) == [ICE]
    assert read_content(content, "qa.JSON") == [ICE]
    assert read_content(gzip.compress(to_bytes(content)), "qa.csv.gz") == [ICE]
    if isinstance(content, str):
        assert read_content("\ufeff" + content) == [ICE]


def test_jsonl_splits_on_newline_only(read_content):
    context = "Ice\u2028melts\x85."
    assert [
        example.context for example in read_content(to_jsonl(FLAT | {"context": context}, FLAT))
    ][0] == context


def test_csv_cells_are_text(read_content):
    text = 'id,context,question,answer,answer_start\n007,"Stock: ""None"",\nsorry.",What is in stock?,None,8\n'  # noqa: E501
    context = 'Stock: "None",\nsorry.'
    assert read_content(text) == [
        Example("007", "qa", "What is in stock?", context, ("None",), ((8, 12),))
    ]
    assert read_content(to_csv(HEADER, [1, "See [1, 2].", "Where?", "[1, 2]", ""]))[0].answers == (
        "[1, 2]",
    )


def test_tsv_without_quoting_keeps_its_quotation_marks(read_content):
    examples = read_content('context\tquestion\n"Hi" said Bo.\tWho?\n"Open end\tWhat?\n')
    assert [example.context for example in examples] == ['"Hi" said Bo.', '"Open end']


@pytest.mark.parametrize("start", ["1203", "1203.0", "1,203", "1.203", "1.203E+03", "(1203, 1206)"])
def test_spreadsheet_number_formats_of_an_offset(read_content, start):
    assert read_content(to_csv(HEADER, [1, "ab " * 500, "?", "ab", start]))[0].spans == (
        (1203, 1205),
    )


def test_xlsx_merged_passages_number_formats_and_sheets(read_content):
    def edit_sheet(sheet):
        sheet.merge_cells("B2:B3")
        sheet["A2"].number_format, sheet["D2"].number_format = "000", "0%"
        sheet.parent.create_sheet("Notes").append(["Ask Bo"])
        for row in HEADER, CELLS:
            (sheet.parent["More"] if row is CELLS else sheet.parent.create_sheet("More")).append(
                row
            )

    diagnostics = Diagnostics()
    rows = [7, "Up 15% in_x000D_\n1911.", "How much?", 0.15], [8, None, "When?", 1911]
    examples = read_content(to_xlsx(HEADER, *rows, edit_sheet=edit_sheet), diagnostics=diagnostics)
    assert [(example.id, example.answers, example.spans) for example in examples] == [
        ("007", ("15%",), ((3, 6),)),
        ("8", ("1911",), ((11, 15),)),
        ("1", ("Ice",), ((0, 3),)),
    ]
    assert [location.split(", ")[-1] for location in diagnostics[DiagnosticKind.SKIPPED]] == [
        "sheet Notes"
    ]


def test_mrqa_trains_on_the_span_and_scores_the_answers(read_content):
    qa = MRQA["qas"][0] | {"answers": ["frozen water", "H2O"]}
    (example,) = read_content(to_jsonl(MRQA | {"qas": [qa]}))
    assert (example.answers, example.spans) == (("frozen water", "H2O"), ((0, 3),))


def test_numbered_answer_columns_are_all_accepted(read_content):
    text = to_csv([*HEADER[:3], "Answer 1", "Answer 2"], [*CELLS[:4], "Ice melts"])
    assert read_content(text)[0].answers == ("Ice", "Ice melts")


BLANK = QA | {"answers": []}


@pytest.mark.parametrize(
    ("content", "unanswerable"),
    [
        (json.dumps(build_squad(BLANK, BLANK, version="1.1")), False),
        (json.dumps(build_squad(BLANK, QA)), True),
        (json.dumps(build_squad(BLANK, version="v2.0")), True),
        (json.dumps(build_squad(BLANK | {"is_impossible": True})), True),
        (json.dumps(build_squad(QA | {"is_impossible": True})), True),
        (json.dumps(build_squad(BLANK | {"is_impossible": False}, QA)), False),
        (to_jsonl(ROW | {"answers": {"text": [], "answer_start": []}}, FLAT), True),
        (to_jsonl(ROW, FLAT), False),
        (to_csv(HEADER, [*CELLS[:3], ""], CELLS), True),
        (to_csv(HEADER, [*CELLS[:3], ""]), False),
        (to_csv(HEADER, [*CELLS[:3], "ANSWERNOTFOUND"]), True),
        (json.dumps([build_task({"result": []})]), True),
        (json.dumps([build_task({"result": [], "was_cancelled": True})]), False),
    ],
)
def test_unanswerable_is_not_unlabelled(read_content, content, unanswerable):
    first = read_content(content)[0]
    assert (first.answers, first.labelled) == ((), unanswerable)


def test_repeated_ids_are_renamed(read_content):
    diagnostics = Diagnostics()
    examples = read_content(
        to_jsonl(*(FLAT | {"id": name} for name in (1, "1#2", "1", 1))), diagnostics=diagnostics
    )
    assert [example.id for example in examples] == ["1", "1#2", "1#3", "1#4"]
    assert diagnostics[DiagnosticKind.REPEATED] == ["1", "1"]


def test_generated_ids_ignore_order_format_and_file_name(read_content):
    rows = ["Ice melts.", "What?"], ["Ice melts.", "Why?"], ["Wax melts.", "What?"]
    ids = [example.id for example in read_content(to_csv(HEADER[1:3], *rows))]
    reversed_rows = to_jsonl(*({"context": row[0], "question": row[1]} for row in reversed(rows)))
    assert len(set(ids)) == 3
    assert [example.id for example in read_content(reversed_rows, "other")] == ids[::-1]


def test_domain_is_a_field_or_the_file_name(read_content):
    examples = read_content(to_jsonl(FLAT | {"Domain": "law"}, FLAT), "DuoRC.ParaphraseRC.jsonl")
    assert [example.domain for example in examples] == ["law", "DuoRC.ParaphraseRC"]
    assert examples[0].context is examples[1].context


def test_columns_map_other_names(read_content):
    columns = parse_columns("question=Frage, context=Text, lang,Answer=Antwort")
    text = to_csv(["id", "TEXT, lang", "frage", "Antwort", "context"], [*CELLS[:4], "unused"])
    assert read_content(text, columns=columns) == [ICE]
    for content in to_jsonl(FLAT), to_csv(HEADER, CELLS):
        with pytest.raises(UserError, match="'Antwort' \\(from --columns"):
            read_content(content, columns={"answer": "Antwort"})
    for invalid_text in "question", "questoin=Q":
        with pytest.raises(UserError, match="--columns"):
            parse_columns(invalid_text)


def test_unpaired_surrogate_is_replaced_and_reported(read_content, tmp_path):
    diagnostics = Diagnostics()
    (example,) = read_content(json.dumps(FLAT | {"context": "Ice \ud83d"}), diagnostics=diagnostics)
    assert (example.context, diagnostics[DiagnosticKind.REPLACED]) == (
        "Ice \ufffd",
        [f"1 at {tmp_path}/qa, line 1"],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "qa is empty"),
        (to_csv(HEADER), "qa contains no questions"),
        (to_jsonl(FLAT, FLAT) + '{"id": \n' + to_jsonl(FLAT), "qa, line 3.*invalid JSON"),
        ('{\n "data": [\n  oops]}', "qa, line 3.*invalid JSON"),
        ("// labels\n" + to_jsonl(FLAT), "line 1.*comments"),
        (to_jsonl(build_task({"result": [{"from_name": []}]})), "line 1: expected text"),
        ("[" * 200_000, "qa can't be read"),
        (to_jsonl(FLAT, {"question": "Why?"}), "line 2: no context column"),
        (json.dumps(build_squad(QA, {"id": 2})), r"qas\[1\]: no question column"),
        (to_jsonl(FLAT, 7), "line 2: expected an object"),
        (to_jsonl(FLAT | {"context": ["a", "b"]}), "line 1: expected text"),
        (to_jsonl(FLAT | {"is_impossible": "maybe"}), "not true or false"),
        (to_csv(["Frage", "Text"], ["a", "b"]), "among: Frage, Text.*--columns=question=NAME"),
        (to_csv([*HEADER, "Question"], CELLS), "two columns are named"),
        (to_csv(HEADER, [1, "a\nb", "?", "a", 0], [*CELLS, "x"]), "row 3, line 4: 6 cells"),
        (to_csv(HEADER, [*CELLS[:4], "about 8"]), "line 2.*'about 8'"),
        ('context,question\n"Ice,Why?\nWax,Why?\n', "line 2: invalid CSV"),
        (
            "context,question\nIce\nmelts,Why?\n",
            "line 2: the row has 1 of 2 cells.*'question' is missing",
        ),
        (to_csv(HEADER, CELLS, [2, "Café"]).encode("cp1252"), "line 3: the text is not UTF-8"),
        (gzip.compress(to_jsonl(FLAT).encode())[:-12], "qa can't be read"),
        (FORMATS["parquet"][:-20], "invalid Parquet"),
        (FORMATS["xlsx"][:-40], "not a readable xlsx"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "save it as plain .xlsx"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_file_raises_user_error(read_content, content, message):
    with pytest.raises(UserError, match=message):
        read_content(content)


@pytest.mark.parametrize(
    ("module", "limit", "file_format"),
    [
        (json_files, "MAX_JSON_CHARACTERS", "squad"),
        (json_files, "MAX_JSON_CHARACTERS", "haystack"),
        (workbooks, "MAX_WORKBOOK_BYTES", "xlsx"),
        (workbooks, "MAX_SHEET_CELLS", "xlsx"),
        (readers, "MAX_CELL_CHARACTERS", "parquet"),
        (readers, "MAX_ANSWER_CHARACTERS", "csv"),
    ],
)
def test_input_over_a_limit_is_rejected(read_content, monkeypatch, module, limit, file_format):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(UserError, match="over 2 "):
        read_content(FORMATS[file_format])


def test_passage_of_100000_words(read_content):
    (example,) = read_content(
        to_csv(HEADER, [1, "go " * 100_000 + "Red barn", "Where?", "red barn", ""])
    )
    assert example.spans == ((300_000, 300_008),)


@pytest.mark.parametrize("file_format", ["jsonl", "csv"])
def test_unlabelled_file_is_streamed(tmp_path, file_format):
    rows = [[index, f"{index} " + "word " * 2000, "Why?", ""] for index in range(500)]
    records = (dict(zip(HEADER, row, strict=False)) for row in rows)
    path = tmp_path / "qa"
    path.write_text(to_jsonl(*records) if file_format == "jsonl" else to_csv(HEADER, *rows))
    tracemalloc.start()
    try:
        assert sum(not example.labelled for example in read_examples(path)) == 500
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
