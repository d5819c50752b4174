import csv
import io

import pytest
from batch_support import tokens

PROMPTS = ['Say "hi", then; stop', "Zoë\n\nand\tMax | 森", "12"]
ROWS = [["id", "Prompt"], ["007", PROMPTS[0]], ["", ""], ["2", PROMPTS[1]], [], ["3", PROMPTS[2]]]


def saved(rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode(encoding)


def prompts(asked):
    return [task.body.messages[-1]["content"] for task in asked]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("in.csv", {}),
        ("IN.CSV", {"delimiter": ";", "encoding": "utf-8-sig"}),
        ("in.csv", {"delimiter": "|", "quoting": csv.QUOTE_ALL}),
        ("in.tsv", {"delimiter": "\t", "lineterminator": "\n"}),
        ("in.txt", {"delimiter": "\t", "encoding": "utf-16"}),  # Excel's "Unicode Text"
        ("in", {}),
    ],
)
def test_a_table_as_spreadsheets_save_it(batch, asked, name, form):
    code, results, _ = batch(saved(ROWS, **form), name=name)
    assert (code, prompts(asked)) == (0, PROMPTS)
    assert {row: result["extra"]["id"] for row, result in results.items()} == {2: "007", 4: "2", 6: "3"}


@pytest.mark.parametrize(
    "content",
    [
        b"prompt\nHi, you\nHo\n",
        b'PROMPT ,,\n"Hi, you",,\nHo\n,,\n',
        b"My prompts;\n;\nid;prompt\n1;Hi, you\n2;Ho",
        b"sep=;\r\nid;prompt\r\n1;Hi, you\r\nid;prompt\r\n2;Ho\r\n",
        b'id, prompt\n1, "Hi, you"\n2, Ho\n',
    ],
)
def test_untidy_tables(batch, asked, content):
    assert (batch(content, name="in.csv").code, prompts(asked)) == (0, ["Hi, you", "Ho"])


def test_columns_are_settings(batch, asked):
    header = ["Custom ID", "prompt", "Max Tokens", "temperature", "ignore_eos", "stop", "seed"]
    rows = [header, ["01", "Hi", "2", "0,5", "TRUE", "7", "4"], ["", "Hi", "", "", "", '["a", "b"]', ""]]
    results = batch(saved(rows, delimiter=";"), name="in.csv").results
    used = [task.jobs[0].request.params for task in asked]
    assert [(each.max_tokens, each.temperature, each.ignore_eos, list(each.stop)) for each in used] == [
        (2, 0.5, True, ["7"]),
        (3, 0, False, ["a", "b"]),
    ]
    assert (results[2]["custom_id"], len(tokens(results[2])[0])) == ("01", 2)


def test_a_bad_row_is_named_and_loses_no_other(batch):
    bad = {
        b"Hi, you,1": "has 3 cells",
        b",1": "prompt is empty",
        b"Hi,1.000": "digits alone",
        b"Hi,1.23457E+15": "digits alone",
        b"Hi,many": "seed",
        b"Hi\0,1": "zero byte",
        b"caf\xe9,1": "Save the file as UTF-8",
    }
    results = batch(b"\n".join([b"prompt,seed", *bad, b"Hi,1"]), name="in.csv").results
    for row, cause in enumerate(bad.values(), 2):
        assert cause in results[row]["error"]["message"]
    assert results[len(bad) + 2]["completions"][0]["seed"] == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"id,question\n1,Hi\n", "no column named prompt"),
        (b"prompt,Prompt\nHi,Ho\n", "2 columns named prompt"),
        (b"id,prompt\n,\n", "no rows"),
        (b'id,prompt\n1,Hi\n2,"Ho\n3,Ha\n', "Row 3"),
        (b"PK\3\4", "compressed or binary"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(batch, output, content, cause):
    code, _, err = batch(content, name="in.csv")
    assert (code, output.exists()) == (1, False)
    assert cause in err


def test_a_table_resumes_however_it_is_saved_again(batch, asked):
    batch(saved(ROWS[:4]), name="in.csv")
    code, results, _ = batch(saved([row[::-1] for row in ROWS], "utf-16", delimiter=";"), "--resume", name="in.csv")
    assert (code, sorted(results), prompts(asked)) == (0, [2, 4, 6], PROMPTS)
