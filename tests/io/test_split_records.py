"""A record that a line break or quote has corrupted is repaired and counted, or raises."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from visitant.data.read_visits import read_visits
from visitant.errors import InputError

CLEAN = """time,customer,note,store,shoes
2024-03-01 09:15,007,"rang, twice",Old Town,1
2024-03-02 17:30,008,came back later,Old Town,0
2024-03-14 12:00,009,,Harbour,1
2024-03-15 12:00,007,none,Pier,0
"""


def read_log(directory, text):
    (directory / "visits.csv").write_bytes(text.encode())
    return read_visits(directory / "visits.csv", traits=["store"])


def serialize_log(log):
    return log.visits.join(log.traits).join(log.activities).to_csv()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("original", "split"),
    [
        ("came back later", "came\nback later"),
        ("came back later", "came\n\nback\nlater"),
        ("008,came", "008\n,came"),
        ("Old Town,0", "Old\nTown,0"),
        ("Old Town,0", "Old To\nwn,0"),
        ("came back later", '\n"came, later"'),
    ],
)
def test_a_split_record_is_repaired_and_counted(tmp_path, original, split, newline):
    log = read_log(tmp_path, CLEAN.replace(original, split).replace("\n", newline))
    assert serialize_log(log) == serialize_log(read_log(tmp_path, CLEAN))
    assert "mended (the first is row 3): 1" in str(log)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"008": "0\n08"}, "row 3, column 'customer': a line break splits the value"),
        ({"Harbour": "Har\nbour"}, "row 4, column 'store': a line break"),
        ({"14 12:00": "14\n12:00"}, "line 4: '2024-03-14' has 1 cell, and the header has 5"),
        ({"Harbour,1": "Harbour,\n1"}, "line 5: '1' has 1 cell"),
        ({"Harbour": "Harbour, east"}, "line 4: .* has 6 cells"),
        # Two short records have as many cells as one split record.
        ({",Harbour,1": "", ",Pier,0": ""}, "line 4: .* has 3 cells"),
        ({"later,Old Town,0": "", "2024-03-15 12:00,007,": ""}, "line 3: .* has 3 cells"),
        ({"time,": "Title\n\ntime,", ",Pier,0": ""}, "line 7: "),
        ({"rang, ": "rang,\n\n", ",Pier,0": ""}, r"line 7 \(row 5 in a spreadsheet\): "),
        ({"came": '"came', "none": '12"'}, "line 3: an unmatched quote"),
        ({"came": '"came', ",,Harbour": ',"x,Harbour'}, "line 3: an unmatched quote"),
    ],
)
def test_an_unrepairable_record_raises_with_its_line(tmp_path, changes, message):
    text = CLEAN
    for before, after in changes.items():
        text = text.replace(before, after)
    with pytest.raises(InputError, match=message):
        read_log(tmp_path, text)


def test_rows_keep_their_numbers_below_a_repaired_record(tmp_path):
    with pytest.raises(InputError, match="row 6, column 'time'"):
        read_log(tmp_path, CLEAN.replace("came back", "came\nback").replace("03-15", "03-55"))


def test_a_quoted_cell_may_span_lines_and_hold_separators(tmp_path):
    text = CLEAN.replace("rang, twice", "Flat 2, Mill Lane,\nLeeds, Yorkshire, UK")
    assert serialize_log(read_log(tmp_path, text)) == serialize_log(read_log(tmp_path, CLEAN))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(offsets=st.lists(st.integers(CLEAN.index("\n"), len(CLEAN)), min_size=1, max_size=2))
def test_line_breaks_anywhere_never_change_the_result(tmp_path_factory, offsets):
    directory, text = tmp_path_factory.getbasetemp(), CLEAN
    for offset in sorted(offsets, reverse=True):
        text = f"{text[:offset]}\n{text[offset:]}"
    try:
        log = read_log(directory, text)
    except InputError as error:
        assert error.args[0].split(", ")[1].startswith(("line ", "row "))
    else:
        assert serialize_log(log) == serialize_log(read_log(directory, CLEAN))
