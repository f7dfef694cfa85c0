"""`csv_rows` reads a file as people save it, resumes by offset, and refuses what it would have to guess."""

import csv
import io
import json
import os
import random
import sys
from itertools import islice
from pathlib import Path

import boto3
import pytest

from eachturn.enumerators import csv_rows
from eachturn.errors import SetupError

SAMPLE = Path(__file__).parents[1] / "data" / "prices.csv"
TEXT = SAMPLE.read_text(encoding="utf-8")
HEADER = ["sku", "name", "price_cents", "valid_from", "note"]
CELLS = [
    ["A-100", "Café crème", "350", "2026-12-01", ""],
    ["A-101", "Tea, green", "280", "2026-12-01", "loose leaf"],
    ["B-200", '12" pizza', "1150", "2026-12-15", "serves two\nor three"],
    ["B-201", "Crème brûlée", "620", "2027-01-02", "seasonal; ask first"],
    ["007", "Still water", "0", "2027-01-13", "free"],
]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
TABLE = [HEADER, *CELLS]
URL = "s3://prices/2026/12 #1.csv"
MANY = "n,text\n" + "".join(f"{n},{'x' * 990}\n" for n in range(2_500))


def written(table, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(table)
    return out.getvalue()


@pytest.fixture
def save(tmp_path):
    def save(content):
        path = tmp_path / "rows.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def s3(stack):
    client = boto3.client("s3", region_name="us-east-1")
    client.create_bucket(Bucket="prices")
    return client


def upload(s3, text):
    s3.put_object(Bucket="prices", Key="2026/12 #1.csv", Body=text.encode())


def read(location, **options):
    return [row for row, _ in csv_rows(location, cursor=None, **options)]


def in_turns(location, size, **options):
    pairs, cursor = [], None
    while page := list(islice(csv_rows(location, cursor=cursor, **options), size())):
        pairs += page
        assert page[-1][1] != cursor
        cursor = json.loads(json.dumps(page[-1][1]))
    return pairs


def refusal(location, cursor=None, **options):
    with pytest.raises(SetupError) as caught:
        list(csv_rows(location, cursor=cursor, **options))
    return f"{caught.value.code} {caught.value}"


SAVED = {
    "clean": (TEXT, {}),
    "byte-order mark": ("\ufeff" + written(TABLE, quoting=csv.QUOTE_ALL), {}),
    "CRLF": (TEXT.replace("\n", "\r\n"), {}),
    "lone CR": (TEXT.replace("\n", "\r"), {}),
    "semicolons": (written(TABLE, delimiter=";"), {}),
    "quoted semicolons": (written(TABLE, delimiter=";", quoting=csv.QUOTE_ALL), {}),
    "tabs": (written(TABLE, delimiter="\t"), {}),
    "named delimiter": (written(TABLE, delimiter="~"), {"delimiter": "~"}),
    "sep line": ("\ufeffsep=~\r\n" + written(TABLE, delimiter="~"), {}),
    "blank rows": ("\n,,\n" + written([HEADER, [], [" "], *CELLS[:2], [""] * 5, *CELLS[2:], [""] * 9, []]), {}),
    "no final newline": (TEXT.rstrip(), {}),
    "title and gap": ("Prices\nDecember\n\n" + written(TABLE, delimiter=";"), {}),
    "padded title and gap": ("Prices,,,,\n,,,,\n" + TEXT, {}),
    "CR CR LF": (TEXT.replace("serves two\n", "serves two~").replace("\n", "\r\r\n").replace("~", "\n"), {}),
    "empty last cells left out": (TEXT.replace(",\n", "\n"), {"short_rows": "fill"}),
    "empty last cells left out below a named header": (TEXT.replace(",\n", "\n"), {"header_line": 1}),
    "named header line": ('"Prices" as of, say, today\n' + written(TABLE, delimiter=";"), {"header_line": 2}),
    "padded names": (written([[f" {name} " for name in HEADER], *CELLS]), {}),
    "a space after each comma": (written(TABLE, delimiter="~", quoting=csv.QUOTE_ALL).replace("~", ", "), {}),
    "empty columns": (written([["", *cells, "", ""] for cells in TABLE]), {}),
    "delimiter after the header": (written([[*HEADER, ""], *CELLS]), {}),
    "delimiter after each row": (written([HEADER, *([*cells, ""] for cells in CELLS)]), {}),
    "padding after quotes": (written(TABLE, delimiter="~", quoting=csv.QUOTE_ALL).replace("~", "  ,"), {}),
    "padding after the last quote": (TEXT.replace('three"', 'three"\t'), {}),
    "padding between tabs": (written(TABLE, delimiter="\t", quoting=csv.QUOTE_ALL).replace("\t", " \t"), {}),
    "renamed": (written([["a", "a", "", "b", "c"], *CELLS]), {"columns": HEADER}),
    "no header": (written(CELLS), {"columns": HEADER, "header_line": 0}),
    "cp1252": (TEXT.encode("cp1252"), {"encoding": "cp1252"}),
    "Excel's Unicode text": (written(TABLE, delimiter="\t").encode("utf-16"), {"encoding": "utf-16"}),
    "big-endian": (("\ufeff" + TEXT).encode("utf-16-be"), {"encoding": "utf-16"}),
}


@pytest.mark.parametrize(("content", "options"), SAVED.values(), ids=SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(save, content, options):
    path = save(content)
    assert read(path, **options) == ROWS
    assert in_turns(path, lambda: 1, **options) == list(csv_rows(path, cursor=None, **options))


REFUSED = {
    "empty": ("", "line 1", "empty"),
    "title or header": ("Prices\n" + TEXT, "line 1", "header_line=2"),
    "title over semicolons": ("Prices\na;b\n1;2\n3\n", "line 1", "header_line=2"),
    "title with a comma": ("Prices, December\n\n" + TEXT, "line 3", "header_line"),
    "one column with a gap": ("name\nAna\n\nBo;Cy\nDi\n", "line 1", "header_line=1"),
    "one column of names": ("name\nCher\n\nLee, Ana\nRoe, Bo\n", "line 1", "header_line=1"),
    "one column of amounts": ("Summe\n\n1,50\n2,75\n", "line 1", "header_line=1"),
    "one column of addresses": ("at\n\n1 Elm St, Ely, 62701\n2 Oak St, Ayr, 62702\n", "line 1", "header_line=1"),
    "one column with CR CR LF": ("tags\r\r\na|b|c\r\r\nd|e|f\r\r\n", "line 1", "header_line=1"),
    "ditto and inches": ('a\tb\tc\n1\t"\t2\n3\tsecret\t4\n5\t24"\t6\n', "line 2", "quoting=False"),
    "ditto twice with commas": ('a,b,c\n1,",2\n3,",4\n', "line 2", "quoting=False"),
    "ditto in the last column": ('a;b\n1;"\n2;"\n', "line 2", "quoting=False"),
    "ditto in one column": ('a\nsecret\n"\nb\n"\n', "line 3", "quoting=False"),
    "rows of only dittos": ('a,b\n1,2\n",\n",\n', "line 3", "quoting=False"),
    "a tab-separated title in quotes": ('a\tb\n1\t"Up\n2\tsecret\n3\t7"\n', "line 2", "quoting=False"),
    "a quoted word": ('a\tb\n1\t"secret" shelf\n', "line 2", "quoting=False"),
    "text after padding": ('a,b\n"1" ,2\n"3" secret,4\n', "line 3", "text follows"),
    "two delimiters": ("name;price, EUR\nsecret;1,5\n", "line 1", "delimiter="),
    "repeated name": ("a,b, a\n1,2,3\n", "line 1", "columns 1 and 3"),
    "empty name": ("a,,c\n1,,3\n1,secret,3\n", "line 3", "column 2 has a value but no name"),
    "short row": (TEXT + "secret,2\n", "line 8", "2 cells, not 5"),
    "long row": (TEXT + "secret,2,3,4,5,6\n", "line 8", "6 cells, not 5"),
    "shifted row that ends empty": (TEXT + "secret,Tea, black,1,2026-12-01,\n", "line 8", "6 cells, not 5"),
    "open quote": ('a,b\n1,2\n3,"secret\n5,6\n', "line 3", "never closes"),
    "open quote that meets another": ('a,b\n1,"secret\n3,"x"\n', "line 2", "on line 3"),
    "cp1252": (TEXT.encode("cp1252"), "line 2", "encoding="),
    "UTF-16": (TEXT.encode("utf-16"), "line 1", 'encoding="utf-16"'),
    "unmarked UTF-16": (TEXT.encode("utf-16-le"), "line 1", 'encoding="utf-16-le"'),
    "workbook": (b"PK\x03\x04\x14\x00\x06\x00", "line 1", "workbook"),
}


@pytest.mark.parametrize(("content", "line", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_file_is_refused_by_line_and_cause_without_its_content(save, content, line, cause):
    path = save(content)
    message = refusal(path)
    assert message.startswith(f"FILE_INVALID {path}, {line}:")
    assert cause in message
    assert "secret" not in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delimiter": "\\t"}, "JOB_SETUP delimiter"),
        ({"encoding": "ansi!"}, "JOB_SETUP encoding"),
        ({"encoding": "hex"}, "JOB_SETUP encoding"),
        ({"encoding": "utf-16"}, "no byte-order mark"),
        ({"header_line": 0}, "columns="),
        ({"header_line": 99}, "line 99: there is no header"),
        ({"columns": "sku"}, "JOB_SETUP columns"),
        ({"columns": ["sku"]}, "5 cells and columns= has 1"),
        ({"max_record_bytes": 0}, "JOB_SETUP max_record_bytes"),
        ({"quoting": 3}, "JOB_SETUP quoting"),
        ({"short_rows": True}, "JOB_SETUP short_rows"),
        ({"cursor": 3}, "JOB_INVALID_CURSOR"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    assert cause in refusal(SAMPLE, **options)


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("a,b\n", {}, []),
        ("email\nana@example.com\n\nbo@example.com", {}, [{"email": "ana@example.com"}, {"email": "bo@example.com"}]),
        ("name;;\nAna;;\n", {}, [{"name": "Ana"}]),
        ("name\nAna;Bo\n", {"header_line": 1}, [{"name": "Ana;Bo"}]),
        ("Summe\n\n1,50\n2;7\n", {"header_line": 1}, [{"Summe": "1,50"}, {"Summe": "2;7"}]),
        ("name\nAna,\nBo,\n", {"header_line": 1}, [{"name": "Ana"}, {"name": "Bo"}]),
        ("Staff\n\nname,email\nAna,a@example.com\n", {}, [{"name": "Ana", "email": "a@example.com"}]),
        ("Staff,\n,\nfirst,last\nAna,Lee\n", {}, [{"first": "Ana", "last": "Lee"}]),
        ('a\tb\n"\t"x" y\n2"\t""\n', {"quoting": False}, [{"a": '"', "b": '"x" y'}, {"a": '2"', "b": '""'}]),
        ('a\tb\n1\t"x\ny\tz"\n', {"quoting": True}, [{"a": "1", "b": "x\ny\tz"}]),
        ('a\tb\n1\t"x\ny"\n', {}, [{"a": "1", "b": "x\ny"}]),
        ('a,b\n1,"Elm St\nEly, UK"\n', {}, [{"a": "1", "b": "Elm St\nEly, UK"}]),
        ('a,b\n1,"\nHello"\n', {}, [{"a": "1", "b": "\nHello"}]),
        ("a,b,c\n1\n2,3", {"short_rows": "fill"}, [{"a": "1", "b": "", "c": ""}, {"a": "2", "b": "3", "c": ""}]),
        ("a,b\n1,2,\n3,4,\nSum\n", {"header_line": 1}, [{"a": a, "b": b} for a, b in ("12", "34", ("Sum", ""))]),
        ('a,b\n"1" ,"x"" ,\n"" ,y" \n2" ,z\n', {}, [{"a": "1", "b": 'x" ,\n" ,y'}, {"a": '2" ', "b": "z"}]),
        ("name;price, EUR\ntea;2\n", {}, [{"name": "tea", "price, EUR": "2"}]),
        ('a,"b\r\nc"\n 1 ,\u2028\x0c2\n', {}, [{"a": " 1 ", "b\nc": "\u2028\x0c2"}]),
    ],
)
def test_small_and_narrow_files_are_read_as_written(save, content, options, rows):
    assert read(save(content), **options) == rows


def test_a_cell_of_three_lines_and_no_final_newline_resumed_after_each_record(save):
    pairs = in_turns(save('id,note\n1,a\n2,"x\ny\nz"\n3,c'), lambda: 1)
    assert [row["note"] for row, _ in pairs] == ["a", "x\ny\nz", "c"]


@pytest.mark.parametrize("seed", range(24))
def test_interrupted_anywhere_it_yields_the_same_rows_and_cursors_as_one_pass(save, seed):
    rng = random.Random(seed)
    encoding = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gb18030"][seed % 6]
    pieces = ["a", " ", ",", ";", "\t", '"', "\n", "é", "😀", "\u0a0d\u0d00\u0a00", "\u2028", "x" * 300]
    table = [[str(n), *("".join(rng.choices(pieces, k=rng.randrange(8))) for _ in "ab")] for n in range(500)]
    text = written([["n", "a", "b"], *table], delimiter=rng.choice(",;\t"))
    text = text.replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    path = save(rng.choice([text, text.rstrip("\r\n")]).encode(encoding))
    whole = list(csv_rows(path, cursor=None, encoding=encoding))
    assert [list(row.values()) for row, _ in whole] == table
    assert in_turns(path, lambda: rng.choice([1, 2, 40, 200]), encoding=encoding) == whole


@pytest.mark.parametrize("shift", range(5))
def test_a_crlf_is_one_ending_wherever_a_read_stops(save, shift):
    path = save("a,b\r\n" + " " * shift + "1,2\r\n" * 15_000)
    *_, (_, cursor) = csv_rows(path, cursor=None)
    assert cursor.startswith(f"15001:{path.stat().st_size}:")


def test_an_error_after_a_resume_names_the_line_in_the_whole_file(save):
    path = save(("a,b\n" + '1,"x\ny"\n' * 30).encode() + b"2,\xff\n")
    pairs = list(islice(csv_rows(path, cursor=None), 30))
    assert "line 62:" in refusal(path, pairs[20][1])


def test_the_limit_on_a_record_is_exact_and_may_pass_the_csv_modules_own(save):
    path = save("a,b\n" + '1,"' + "x\n" * 100_000 + '"\n')
    assert len(read(path, max_record_bytes=200_005)[0]["b"]) == 200_000
    assert "line 2: the record is longer than 200,004 bytes" in refusal(path, max_record_bytes=200_004)


def ranges_asked(s3):
    asked = []
    s3.meta.events.register("provide-client-params.s3.GetObject", lambda params, **_: asked.append(params["Range"]))
    return asked


@pytest.mark.parametrize("filler", ["x" * 10, "x,y\n", 'x","\n'], ids=["one line", "one cell", "many cells"])
def test_a_record_that_never_ends_is_refused_without_reading_on(s3, filler):
    upload(s3, "a,b\n" + "1,2\n" * 30 + '3,"' + filler * 800_000)
    asked = ranges_asked(s3)
    assert "line 32: the record is longer than 100,000 bytes" in refusal(URL, client=s3, max_record_bytes=100_000)
    assert len(asked) == 2


def test_a_resume_on_s3_asks_for_the_top_and_then_from_its_offset(s3):
    upload(s3, MANY)
    pairs = list(csv_rows(URL, cursor=None, client=s3))
    assert [row["n"] for row, _ in pairs] == [str(n) for n in range(2_500)]
    asked = ranges_asked(s3)
    assert list(csv_rows(URL, cursor=pairs[-2][1], client=s3)) == pairs[-1:]
    offset = MANY.index("\n2499,") + 1
    assert asked == ["bytes=0-65535", f"bytes={offset}-{offset + 2**20 - 1}"]
    assert list(csv_rows(URL, cursor=pairs[-1][1], client=s3)) == []


@pytest.mark.parametrize("new", [MANY.replace("x", "y"), "n,text\n", ""], ids=["same size", "shorter", "empty"])
@pytest.mark.parametrize("on_s3", [True, False], ids=["S3", "disk"])
def test_a_replaced_file_fails_by_name_in_mid_read_and_on_resume(request, save, on_s3, new):
    s3 = request.getfixturevalue("s3") if on_s3 else None
    if on_s3:
        location = URL
        upload(s3, MANY)
    else:
        location = save(MANY)
        os.utime(location, (0, 0))
    rows = csv_rows(location, cursor=None, client=s3)
    _, cursor = next(rows)
    upload(s3, new) if on_s3 else save(new)
    with pytest.raises(SetupError, match="was changed"):
        assert all("y" not in row["text"] for row, _ in rows)
    assert refusal(location, cursor, client=s3).startswith(f"FILE_CHANGED {location} was changed")


def test_a_packaged_file_of_the_same_size_and_time_is_told_apart_by_its_top(save):
    path = save(TEXT)
    os.utime(path, (0, 0))
    _, cursor = next(csv_rows(path, cursor=None))
    os.utime(save(TEXT.replace("280", "290")), (0, 0))
    assert refusal(path, cursor).startswith("FILE_CHANGED")


def test_the_cursor_is_stored_data_whose_form_stays(s3):
    upload(s3, "a,b\n1,2\n")
    assert list(csv_rows(URL, cursor=None, client=s3)) == [({"a": "1", "b": "2"}, "2:8:134b2ecbf2642440")]


def test_a_location_with_no_file_is_named(s3, tmp_path):
    assert refusal(URL, client=s3).startswith(f"FILE_UNREADABLE {URL} cannot be read: S3 answered NoSuchKey")
    assert refusal(tmp_path).startswith(f"FILE_UNREADABLE There is no file at {tmp_path}")
    assert "s3://bucket/key" in refusal("s3://prices")
    assert "secret" not in refusal("https://example.com/a.csv?signature=secret")


def test_a_job_reads_each_row_once_over_several_turns(stack, s3):
    upload(s3, TEXT)
    seen = []

    @stack.define
    def load(data, ctx):
        ctx.job.each_in(lambda cursor: csv_rows(URL, cursor=cursor), seen.append, page_size=2)

    assert stack.run_to_end("load").status == "completed"
    assert seen == ROWS


def test_a_job_stops_when_its_file_is_replaced(stack, s3):
    upload(s3, TEXT)
    seen = []

    def note(row):
        seen.append(row)
        upload(s3, TEXT.replace("620", "999"))

    @stack.define
    def load(data, ctx):
        ctx.job.each_in(lambda cursor: csv_rows(URL, cursor=cursor), note, page_size=2)

    run = stack.run_to_end("load")
    assert (run.status, run.error.code) == ("stopped", "FILE_CHANGED")
    assert seen == ROWS[:2]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("a,b,c\n1,2,3\n4,5", {}, "cut off"),
        ("a,b,c\n1,2\n", {"short_rows": "refuse"}, "2 cells, not 3"),
        ('a,b,c\n1,","\n', {"short_rows": "fill"}, "quoting=False"),
        ('a,b,c\n1,"Up,2\n3,4,7"\n', {}, "quoting=False"),
    ],
    ids=["cut off", "refused by option", "two dittos in a row", "quotes in two rows"],
)
def test_a_short_row_that_may_have_lost_cells_is_not_filled(save, content, options, cause):
    assert cause in refusal(save(content), header_line=1, **options)


def test_a_run_that_is_past_a_doubtful_title_goes_on(save):
    path = save("Staff\n\nfirst,last\nAna,Lee\nBo,Roe\n")
    assert "header_line=3" in refusal(path)
    _, cursor = next(csv_rows(path, cursor=None, header_line=3))
    assert [row for row, _ in csv_rows(path, cursor=cursor)] == [{"first": "Bo", "last": "Roe"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_half_an_emoji_costs_no_other_row(save, encoding):
    path = save("a,b\n1,x\ud83d\n2,y\n".encode(encoding, "surrogatepass"))
    assert [row["b"] for row in read(path, encoding=encoding)] == ["x\ud83d", "y"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
def test_lines_longer_than_a_read_come_whole(save, encoding):
    cells = ["é" * size for size in (70_000, 1, 200_001, 32_766, 65_535)]
    path = save(("a,b\r\n" + "\r\n".join(f"1,{cell}" for cell in cells)).encode(encoding))
    assert [row["b"] for row, _ in in_turns(path, lambda: 2, encoding=encoding)] == cells


def test_the_bytes_scanned_for_a_long_record_grow_with_its_length(save):
    def scanned(size):
        path, counts = save("a,b\n1," + "x" * size + "\n"), []

        def count(frame, event, called):
            if event == "c_call" and called.__name__ == "splitlines":
                counts.append(len(called.__self__))

        sys.setprofile(count)
        try:
            read(path, max_record_bytes=10_000_000)
        finally:
            sys.setprofile(None)
        return sum(counts)

    assert 3_000_000 < scanned(3_000_000) < 11 * scanned(300_000)


def test_a_folder_given_as_a_file_is_named(s3):
    s3.put_object(Bucket="prices", Key="2026/", Body=b"")
    assert "s3_objects" in refusal("s3://prices/2026/", client=s3)
