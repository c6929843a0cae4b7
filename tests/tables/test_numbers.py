import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from chirho_mediation.tables.numbers import read_numbers

STYLES = [(".", ","), (".", ""), (".", "'"), (".", " "), (",", "."), (",", ""), (",", "\u00a0")]


@given(
    st.integers(-(10**12), 10**12),
    st.integers(0, 4),
    st.sampled_from(STYLES),
    st.sampled_from(["{}", " {} ", "{}%", "{} €", "${}", "CHF {}"]),
)
def test_a_written_number_reads_back(whole, places, style, frame):
    written = f"{whole / 10**places:,.{places}f}"
    text = frame.format(written.translate({ord("."): style[0], ord(","): style[1]}))
    assert read_numbers(pa.array([text])).by_mark[style[0]][0] == float(written.replace(",", ""))


@given(st.text("0123456789.,-+eE $%()'", max_size=10))
def test_any_text_is_no_number_or_keeps_its_digits(text):
    for values in read_numbers(pa.array([text])).by_mark.values():
        if not np.isnan(values[0]) and "e" not in text.lower():
            digits = "".join(filter(str.isdigit, text)).strip("0")
            assert "".join(filter(str.isdigit, f"{values[0]:.9e}".partition("e")[0])).strip("0") == digits


def test_malformed_grouping_is_no_number():
    texts = ["1,23,4", "1.2.3", "12 34", "--5", "(5", "$5%", "1,234,56.7", "3-4", "e5", "-", ""]
    assert np.isnan(list(read_numbers(pa.array(texts)).by_mark.values())).all()
