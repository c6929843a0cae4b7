import gzip

import numpy as np
import openpyxl
import pandas as pd
import pytest

import chirho_mediation as cm
from chirho_mediation.study.options.config import parse_yaml
from chirho_mediation.tables import limits
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import read_table
from tests.studies import mediate, mixed


def read(tmp_path, content, **reading):
    (tmp_path / "t.csv").write_text(content)
    return read_table(tmp_path / "t.csv", ["a", "b"], Reading(**reading))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n\n", "header and no rows"),
        ("a,b\n1,2.5\n0,n.d.\n1,3\n", "'b' holds numbers, but is 'n.d.' on line 3.*missing_values"),
        ("Title\n\na,b\n1,0\n\n0,unknown\n1,1\n", "'unknown' on line 6"),
        ('a,b,c\n1,2.5,"x\ny"\n0,<0.1,z\n1,3,z\n', "'<0.1' on line 4"),
        ("a,b\n1,2\n0,-Inf\n", "infinite on line 3"),
        ("a,b\n1,2\n0,1e999\n", "infinite on line 3"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "line 3 has 2 fields"),
        ("a,b,c\n1,2,3\n4,5,6,7\n", "line 3 has 4 fields"),
        ("a,b,c\n1,2,5,3\n2,5,5,7\n", "line 2 has 4 fields"),
        ("a,b,c,d\nCase 1,2,3,4\nCase 2,5,6\n", "line 3 has 3 fields.*skip_lines=3"),
        ("a\tb\n1\t0\t5\n2\t1\t7\n", "line 2 has 3 fields.*no title"),
        ('"a","b"\n"1","0","5"\n"2","1","7"\n', "line 2 has 3 fields.*no title"),
        ("a,b\n1,north\n0,#REF!\n1,south\n", "spreadsheet error #REF! on line 3"),
        ("a,b\n1,EU\n0,NA\n1,APAC\n", "'NA' on line 3, which is ambiguous.*types.*missing_values"),
        ('a,b,c\n1,2,"oops\n3,4,x\n5,6,y\n', "line 2 .*quote"),
        ('a,b,c\n1,2,"tall\n3,4,x\n5,6,6 ft 2"\n7,8,y\n', "line 2 .*quote"),
        ('a,b\n1.5,"1,2"\n2.5,3\n', "may be a list"),
        ("a,b,b\n1,2,3\n", "duplicate name.*columns 2 .*, 3"),
        ("a,b\n1,\n0,NA\n", "'b' has no values"),
        ('a,b\n1,"1,250"\n0,900\n', "'1,250' on line 2.*decimal="),
        ("a;b\n1;1.250\n0;900\n", "'1.250' on line 2.*decimal="),
        ("a;b\n1;1.5\n0;2.5\n1;2,5\n", "'2,5' on line 4"),
        ("a,b\n1,5%\n0,0.07\n", "'0.07' on line 3.*another unit"),
        ("a,b\n1,$5\n0,€7\n", "another unit"),
        ("a,b\n1,AA\n0,Aa\n1,aa\n", "'AA', 'Aa', 'aa'.*letter_case"),
        ("a,b\n1,2021-03-04\n0,2021-03-05\n", "dates"),
        ("a,b\n1,04jan2021\n0,05jan2021\n", "dates"),
        ("a,b\n" + "".join(f"1,{kg} kg\n" for kg in range(60, 90)), "numbers with text attached"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_place(tmp_path, content, message):
    with pytest.raises(cm.DataError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "reading", "values"),
    [
        ("a;b\n1;1.250\n0;900\n", {"decimal": ","}, [1250, 900]),
        ("a;b\n1;1.250\n0;900\n", {"decimal": "."}, [1.25, 900]),
        ("a;b\n1,5;1.250\n0;900\n", {}, [1250, 900]),
        ("a,b\n1,1.250\n0,900\n", {}, [1.25, 900]),
        ("a,b\n1,AA\n0,Aa\n1,aa\n", {"letter_case": "keep"}, [0, 1, 2]),
        ("a,b\n1,AA\n0,Aa\n1,b\n", {"letter_case": "merge"}, [0, 0, 1]),
        ("a,b\n1,2\n0,3+\n1,1\n", {}, [1, 2, 0]),
        ("a,b\n1,7\n0,x\n1,10\n", {"types": {"b": "text"}}, [0, 2, 1]),
        ("a,b\n1,EU\n0,NA\n1,\n", {"types": {"b": "text"}}, [0, 1, np.nan]),
        ("a,b\n1,EU\n0,NA\n1,US\n", {"missing_values": {"b": ("NA",)}}, [0, np.nan, 1]),
        ("a,b\n1,YES\n0,NA\n1,NO\n", {}, [1, np.nan, 0]),
        ("a,b\n1,7\n0,#REF!\n", {"missing_values": {None: ("#REF!",)}}, [7, np.nan]),
        ("a,b\n1,7\n0,n.d.\n", {"missing_values": {None: ("n.d.",)}}, [7, np.nan]),
    ],
)
def test_the_named_option_settles_it(tmp_path, content, reading, values):
    np.testing.assert_array_equal(read(tmp_path, content, **reading)["b"].values, values)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda d: [f"P{i}" for i in d.index], "identifier"),
        (lambda d: d.index + 1000, "identifier"),
        (lambda d: pd.date_range("2020-01-01", periods=len(d)), "dates"),
        (lambda d: d.x.map({0: "ward A", 1: "ward B"}) + d.g, "'w' fixes the treatment"),
        (lambda d: 60 + 10 * d.x + d.z.clip(-2, 2), "'w' fixes the treatment"),
        (lambda d: d.z.where(d.x == 1), "x = 0 has no complete rows, because w is always missing"),
    ],
)
def test_a_covariate_that_cannot_be_adjusted_for(column, message):
    with pytest.raises(cm.DataError, match=message):
        mediate(mixed(100).assign(w=column), covariates=["w"])


def test_a_level_seen_once_is_no_error():
    data = mixed(200)
    data.loc[7, "g"] = "east"
    assert mediate(data, covariates=["g"]).effects.loc["tnie", "lower"] > 0


def test_size_limits(tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"0" * 2**24) * 64)
    with pytest.raises(cm.DataError, match="limit of 256 MB once unpacked"):
        read_table(tmp_path / "t.csv.gz", ["a"])
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1000000"] = "a"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(cm.DataError, match="reaches XFD1000000"):
        read_table(tmp_path / "t.xlsx", ["a"])
    data = mixed(6000).assign(w=lambda d: d.index % 1500, v=lambda d: d.index % 600)
    for formula, message in {"C(w)": "1,500 levels", "C(v) * g": "1,801 design columns"}.items():
        with pytest.raises(cm.MediationError, match=message):
            mediate(data, equations={"m": f"x + {formula}", "y": "x + m"})
    monkeypatch.setattr(limits, "MAX_TABLE_ROWS", 2)
    with pytest.raises(cm.DataError, match="limit of 2 rows"):
        read(tmp_path, "a,b\n1,2\n3,4\n5,6\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 5000, "nests deeper"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(40)),
            "aliases",
        ),
        ("a: &a [*a]", "aliases"),
        ("#" * 2**21, "larger than"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=range(5),
)
def test_config_limits(text, message):
    with pytest.raises(cm.OptionError, match=message):
        parse_yaml(text, "the config")


@pytest.mark.parametrize("name", ["t.xlsx", "t.dta", "t.sav", "t.parquet", "t.csv.gz", "absent/t.csv"])
def test_a_damaged_or_absent_file(tmp_path, name):
    if "/" not in name:
        (tmp_path / name).write_bytes(b"a,b\n1,2\n")
    with pytest.raises(cm.DataError, match="cannot read"):
        read_table(tmp_path / name, ["a", "b"])
