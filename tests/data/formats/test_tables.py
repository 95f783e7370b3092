import datetime
import io
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics
from robustqa_jax.data.formats.values import parse_collection
from robustqa_jax.errors import UserError
from tests.data.formats.serializers import to_csv, to_jsonl, to_xlsx

HEADER = ["Passage", "Question", "Answer"]
ROW = ["Ana signed on Monday.", "Who?", "Ana"]
table_formats = pytest.mark.parametrize("serialize", [to_csv, to_xlsx])


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (datetime.datetime(2021, 3, 4), "mmmm d, yyyy", "March 4, 2021"),
        (datetime.datetime(2021, 3, 4), "mm-dd-yy", "04.03.2021"),
        (datetime.datetime(2021, 3, 4), "DD.MM.YY", "04.03.21"),
        (datetime.timedelta(hours=30), "[h]:mm", "30:00"),
        (datetime.time(10, 30), "h:mm", "10:30"),
        (5, r'"$"#,##0_);[Red]\("$"#,##0\)', "$5"),
        (1250.5, r'"$"#,##0.00_);[Red]\("$"#,##0.00\)', "$1,250.50"),
        (40, "[$€-x-euro2]#,##0", "€40"),
        (0.5, "# ?/?", "1/2"),
        (2000, "#,##0", "2,000"),
        (12345678901234, "General", "12345678901234"),
        (True, "General", "TRUE"),
    ],
)
def test_xlsx_cell_is_its_displayed_text(read_content, value, number_format, expected):
    def set_format(sheet):
        sheet["C2"].number_format = number_format

    passage = f"We bought 5 pumps and 40 seals: {expected} it was."
    (example,) = read_content(to_xlsx(HEADER, [passage, "?", value], edit_sheet=set_format))
    assert (example.answers, example.spans) == ((expected,), ((32, 32 + len(expected)),))


@pytest.mark.parametrize(
    ("cell", "message"), [("=LEFT(A3,3)", "no computed value"), ("#REF!", "error #REF!")]
)
def test_xlsx_cell_without_a_value_is_rejected_if_read(read_content, cell, message):
    with pytest.raises(UserError, match=f"sheet Sheet, row 3: column 'Answer' .*{message}"):
        read_content(to_xlsx(HEADER, ROW, [*ROW[:2], cell]))
    content = to_xlsx([*HEADER, "answer_start", "Notes"], [*ROW, cell, cell])
    assert read_content(content)[0].spans == ((0, 3),)


@pytest.mark.parametrize(("result", "expected"), [("Monday", ("Monday",)), ("", ())])
def test_xlsx_formula_is_its_computed_value(read_content, result, expected):
    original = zipfile.ZipFile(io.BytesIO(to_xlsx(HEADER, ROW, [*ROW[:2], "=D3"])))
    computed = io.BytesIO()
    with zipfile.ZipFile(computed, "w") as archive:
        for name in original.namelist():
            xml = original.read(name).decode().replace("<v />", "<v></v>")
            cell = f'<c r="C3" t="str"><f>D3</f><v>{result}</v>'
            archive.writestr(name, xml.replace('<c r="C3"><f>D3</f><v></v>', cell))
    assert read_content(computed.getvalue())[1].answers == expected


def test_xlsx_empty_formatted_cells_are_ignored(read_content):
    def format_last_row(sheet):
        sheet["F1"].number_format = sheet["A1048576"].number_format = "@"

    assert len(read_content(to_xlsx(HEADER, ROW, edit_sheet=format_last_row))) == 1


def test_unaligned_label_is_reported_by_sheet_and_row(read_content, tmp_path):
    diagnostics = Diagnostics()
    read_content(to_xlsx(["Title"], HEADER, ROW, [], [*ROW[:2], "Bo"]), diagnostics=diagnostics)
    assert diagnostics[DiagnosticKind.UNALIGNED] == [f"{tmp_path / 'qa'}, sheet Sheet, row 5"]


def test_short_row_is_rejected_unless_only_optional_cells_are_missing(read_content):
    with pytest.raises(UserError, match="line 3: the row has 2 of 3 cells"):
        read_content(to_csv(HEADER, ROW, ["Bob left. Who left?", "Bob"]))
    assert read_content(to_csv([*HEADER, "Start", "Notes"], ROW))[0].answers == ("Ana",)


@table_formats
@pytest.mark.parametrize("marker", ["-", "—", "none", "None", "N/A", "n/a", "(none)", "No answer"])
def test_no_answer_marker_is_a_blank_answer(read_content, serialize, marker):
    passage = "Pump 4 - north side — tripped. None of the seals was worn."
    content = serialize(HEADER, [passage, "What?", "Pump 4"], [passage, "Who?", marker])
    assert read_content(content)[1].unanswerable
    assert not read_content(content, blank_answers="unlabelled")[1].labelled


@pytest.mark.parametrize(
    ("passage", "answer", "start", "expected"),
    [("Allergies: None.", "None", "", 11), ("None of them.", "None", 0, 0), ("a - b", "-", 2, 2)],
)
def test_marker_that_quotes_the_passage_is_an_answer(
    read_content, passage, answer, start, expected
):
    (example,) = read_content(to_csv([*HEADER, "answer_start"], [passage, "?", answer, start]))
    assert example.spans == ((expected, expected + len(answer)),)


@pytest.mark.parametrize("document", ["report_17.pdf", "Lease 17", "https://a.test/" + "b" * 40])
def test_text_column_is_the_passage_if_document_is_a_name(read_content, document):
    (example,) = read_content(to_csv(["Document", "Text", "Question"], [document, *ROW[:2]]))
    assert (example.context, example.labelled) == (ROW[0], False)


def test_document_column_is_the_passage_unless_it_is_a_file_name(read_content):
    header = ["Document", "Question", "Text"]
    assert read_content(to_csv(header, ROW))[0].answers == ("Ana",)
    with pytest.raises(UserError, match="line 2: .*--columns=context=NAME"):
        read_content(to_csv(["Document", "Question", "Body"], ["a.pdf", "Who?", ROW[0]]))


@table_formats
def test_omitted_passages_are_filled_from_the_row_above(read_content, serialize):
    rows = [ROW, ["", "Why?", ""], ["", "When?", "Monday"], ["Bo left.", "Who?", "Bo"]]
    complete_rows = [[passage or ROW[0], *cells] for passage, *cells in rows]
    assert read_content(serialize(HEADER, *rows)) == read_content(serialize(HEADER, *complete_rows))
    unlabelled = serialize(HEADER[:2], ROW[:2], *(["", f"Q{index}?"] for index in range(3)))
    assert {example.context for example in read_content(unlabelled)} == {ROW[0]}


def test_isolated_empty_passage_stays_empty_and_is_reported(read_content, tmp_path):
    diagnostics = Diagnostics()
    examples = read_content(to_csv(HEADER, ROW, ["", "Who?", "Bo"]), diagnostics=diagnostics)
    assert examples[1].context == ""
    assert diagnostics[DiagnosticKind.EMPTY] == [f"{tmp_path / 'qa'}, line 3"]


@table_formats
@pytest.mark.parametrize("start", [datetime.date(2021, 3, 4), "04.03.2021", "10:30"])
def test_start_column_of_dates_is_not_an_offset(read_content, serialize, start):
    content = serialize([*HEADER, "Start"], [*ROW, start])
    assert [example.spans for example in read_content(content)] == [((0, 3),)]
    with pytest.raises(UserError, match="not an integer"):
        read_content(content, columns={"answer_start": "Start"})


def test_numpy_lists_have_one_item_per_element(read_content):
    passage = "Bay 2 holds the paint. Solvents are locked in Bay 2 overnight."
    header = [*HEADER[:2], "answers.text", "answers.answer_start"]
    (example,) = read_content(to_csv(header, [passage, "?", "['Bay 2' 'in Bay 2']", "[46 43]"]))
    assert (example.answers, example.spans) == (("Bay 2", "in Bay 2"), ((46, 51), (43, 51)))


@given(
    st.lists(st.text("a1 '\"\\\n[],()é", max_size=30), max_size=8),
    st.lists(st.integers(-1, 99_999), max_size=30),
)
def test_numpy_reprs_are_parsed(texts, offsets):
    arrays = {"text": np.array(texts, object), "answer_start": np.array(offsets, np.int32)}
    assert parse_collection(str(arrays["text"])) == texts
    assert parse_collection(str(arrays["answer_start"])) == offsets
    assert parse_collection(str(list(arrays["answer_start"]))) == offsets
    assert parse_collection(str(arrays)) == {"text": texts, "answer_start": offsets}


def test_span_trains_if_both_offsets_are_given_and_the_text_is_similar(read_content):
    row = [
        "Good value. The oats, seeds, and raisins were crisp.",
        "?",
        "The oats seeds and raisins",
    ]
    for names, cells in (["human_ans_indices"], ["(12, 40)"]), (["Start", "End"], [12, 40]):
        (example,) = read_content(to_csv(HEADER + names, row + cells))
        assert (example.answers, example.spans) == (("The oats, seeds, and raisins",), ((12, 40),))


def test_blank_answers_applies_to_blank_cells_but_not_to_empty_lists(read_content):
    record = {"context": ROW[0], "question": "?"}
    content = to_jsonl(*(record | {"answers": answers} for answers in ("Ana", "", {"text": []})))
    examples = read_content(content, blank_answers="unlabelled")
    assert [example.labelled for example in examples] == [True, False, True]
    all_blank = to_csv(HEADER, [*ROW[:2], ""])
    assert read_content(all_blank, blank_answers="unanswerable")[0].unanswerable
    with pytest.raises(UserError, match="blank_answers must be .* not 'skip'"):
        read_content(all_blank, blank_answers="skip")
