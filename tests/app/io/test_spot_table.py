"""Lists of spots, as people and spreadsheets save them."""

import pytest

from holo_lab.app.io.spot_table import read_spot_table
from holo_lab.core.errors import InputError


def read_from_text(tmp_path, text):
    (tmp_path / "spots.csv").write_bytes(text.encode())
    return read_spot_table(tmp_path / "spots.csv")


@pytest.mark.parametrize(
    "text",
    [
        "x,y,weight\n10.5,20,1\n30,40.25,2\n",
        "\ufeffX;Y;Weight\r\n10,5;20;1\r\n30;40,25;2\r\n;;\r\n",
        "Traps of 3 May\n\nweight\ty (px)\tx (px)\n1\t20\t10.5\n2\t40.25\t30\n\nsaved by Ana\n",
        '"x","y","weight","name"\n"10.5","20","","a, b"\n"30","40.25","2","c"\n',
        "# x y weight\n1.05e+01 2.0e+01 1\n3.0e+01 4.025e+01 2\n",
        ",x,y,weight\n0,10.5,20,1\n1,30,40.25,2\n",
        "name,x,y,weight\na,10.5,20,1\n# b,1,1,1\n#2,30,40.25,2\nTotal,,,3\n",
        "id,x,y,weight\n1,10.5,20,1\n#2,1,1,1\n3,30,40.25,2\n",
        "x,y,w\n10.5,20,1\n#1,1,1\n30,40.25,2\n",
        "x,y,width,height,weight\n10.5,20,5,5,1\n30,40.25,9,9,2\n",
        "sep=;\nx;y;weight\n10.5;20;1\n1;1;0\n30;40.25;2",
    ],
)
def test_every_dialect_gives_the_same_spots(tmp_path, text):
    spots = read_from_text(tmp_path, text).spots
    assert (spots.xy.tolist(), spots.weight.tolist()) == ([[10.5, 20], [30, 40.25]], [1, 2])


def test_units_depth_and_charge_are_read(tmp_path):
    table = read_from_text(tmp_path, "x [µm],y_um,z (waves),charge,note\n1,2,−0.5,3,first\n")
    assert (table.lateral_unit, table.depth_unit, table.spots.z[0], table.spots.charge[0]) == ("um", "waves", -0.5, 3)
    assert '"note"' in table.notes[0]


def test_units_may_have_a_row_of_their_own(tmp_path):
    table = read_from_text(tmp_path, "name,x,y,weight\n-,[µm],[µm],a.u.\na,1,2,3\n")
    assert (table.lateral_unit, table.spots.xy.tolist(), table.spots.weight[0]) == ("um", [[1, 2]], 3)


def test_two_columns_need_no_header(tmp_path):
    assert read_from_text(tmp_path, "1,2\n3,4\n").spots.xy.tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("1,2,3\n4,5,6\n", "no header"),
        ("x,y\n", "no spots"),
        ("x,y\n1,2\n3,four\n5,6\n", 'line 3: y is "four"'),
        ("x,y\n1,2\n3,\n", "line 3: y"),
        ("x,y\n1,5,2,5\n", "4 values under 2 titles"),
        ("x;y\n1,024;5\n", "decimal comma or thousands"),
        ("x;y\n1.024;5,5\n", "Remove the thousands separators"),
        ("x\ty\n1.020\t400\n980\t400\n", "Write 1020 or 1.0200"),
        ("name,x,y\na,1,2\n#b,3,4\n", 'line 3: "#b" may be a label or start a comment'),
        ("name,x,y\na,10,20\nb,30,40\nMax,90,90\n", 'line 4: the row "Max" may be data or a summary'),
        ("name,x,y\na,1,2\nb,#N/A,#N/A\n", "line 3: x"),
        ("x,y\nmm,mm\n1,2\n", "unit"),
        ("x,y,wieght\n1,2,3\n", "Name it weight"),
        ("x (mm),y (mm)\n1,2\n", "unit"),
        ("x_um,y\n1,2\n", "one unit"),
        ("x,y,x\n1,2,3\n", "both give x"),
        ("x,y,weight\n1,2,-1\n", "weight above 0"),
        pytest.param("x,y\n" + "1,2\n" * 30_000, "1 to 20,000", id="too many"),
    ],
)
def test_invalid_or_ambiguous_table_is_rejected_with_the_reason(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_from_text(tmp_path, text)
