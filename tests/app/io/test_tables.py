import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from holo_lab.app.io.tables import read_text_matrix, read_vector
from holo_lab.core.errors import InputError
from holo_lab.core.tables import read_table


@given(
    arrays(int, st.tuples(st.integers(3, 6), st.integers(2, 6)), elements=st.integers(-999, 99999)),
    st.sampled_from([("\t", "."), (" ", "."), (",", "."), (", ", "."), (";", "."), (";", ","), ("\t", ",")]),
    st.sampled_from(["", "Ring target\n\n", "# made today\n", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_every_dialect_gives_the_same_matrix(tmp_path_factory, hundredths, dialect, title, newline):
    path, (separator, point) = tmp_path_factory.mktemp("text") / "matrix.txt", dialect
    rows = [separator.join(f"{value / 100:.2f}".replace(".", point) for value in row) for row in hundredths]
    path.write_bytes((title + newline.join(rows) + newline).encode())
    np.testing.assert_allclose(read_text_matrix(path), hundredths / 100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3\n4 5\n7 8 9\n1 2 3\n", "line 2: 2 values"),
        ("1;2;3\n4;;6\n7;8;9\n", "line 2"),
        ("1,250;2\n3;4\n", "decimal comma or thousands"),
        ("#DIV/0!,2\n3,4\n5,6\n", "line 1"),
        ("1\t2\n#N/A\t4\n5\t6\n7\t8\n", "line 2"),
        ("1.250;2\n3;4\n", "Write 1250 or 1.2500"),
        ("1.250;2,5\n3;4\n", "Remove the thousands"),
        ("n/a\n1\n2\n", 'line 1: "n/a"'),
        ("1\n2\n#DIV/0!\n", "line 3"),
        ("only words\n", "no matrix"),
    ],
)
def test_ambiguous_file_is_rejected_with_its_line_number(tmp_path, text, message):
    (tmp_path / "matrix.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_text_matrix(tmp_path / "matrix.csv")


def test_text_around_the_data_is_returned_separately(tmp_path):
    (path := tmp_path / "leds.csv").write_text("LED positions\n# y, x\n1,2\n3,4\n5,6\nend\n")
    table = read_table(path)
    assert table.parse_matrix().tolist() == [[1, 2], [3, 4], [5, 6]]
    assert (table.captions, table.annotations) == (["LED positions", "end"], ["LED positions", "# y, x", "end"])


def test_oversized_cell_is_an_input_error(tmp_path):
    (path := tmp_path / "matrix.csv").write_text("1," + "2" * 200_000)
    with pytest.raises(InputError, match="as a table"):
        read_table(path)


@pytest.mark.parametrize("cell", ["1 020,5", "1\u202f020,5", "1'020.5", "1.020,5", "1,020.5"])
def test_unambiguous_thousands_separators_are_removed(tmp_path, cell):
    (path := tmp_path / "matrix.csv").write_text(f"{cell};2\n3;4\n", "utf-8")
    assert read_text_matrix(path).tolist() == [[1020.5, 2], [3, 4]]


@pytest.mark.parametrize("corner", ["", "Y/X"])
def test_index_labels_are_dropped(tmp_path, corner):
    (path := tmp_path / "matrix.csv").write_text(f"{corner},0,1,2\n0,5,6,7\n1,8,9,10\n")
    assert read_text_matrix(path).tolist() == [[5, 6, 7], [8, 9, 10]]


@pytest.mark.parametrize(
    "text",
    [
        "1,5\n1\n2,25\n",
        "Stiffness\n1,5\n1,0\n2,25",
        "1.5,1,2.25",
        '"1.5"\n"1"\n"2.25"',
        "\uff11\uff0e\uff15\n1\n2.25",
        "1,5;1;2,25",
    ],
)
def test_vector_is_one_row_or_one_column(tmp_path, text):
    (path := tmp_path / "values.csv").write_text(text)
    assert read_vector(path).tolist() == [1.5, 1, 2.25]


@pytest.mark.parametrize(
    ("text", "message"), [("1,52\n2,48\n3,50\n", "an index and a value"), ("1 2\n3 4", "2 columns")]
)
def test_vector_with_two_columns_is_rejected(tmp_path, text, message):
    (path := tmp_path / "values.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_vector(path)
