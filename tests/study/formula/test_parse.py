import pytest
from hypothesis import given
from hypothesis import strategies as st

from chirho_mediation.errors import FormulaError
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import spell


def terms(text):
    return {":".join(map(spell, term)) or "1" for term in parse_formula(text, "y").terms}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a * b", "1 a b a:b"),
        ("y ~ a + b:c", "1 a b:c"),
        ("0 + a", "a"),
        ("a - 1", "a"),
        ("a * b - a:b + b:a - b:a", "1 a b"),
        ("(a + b + c)^2", "1 a b c a:b a:c b:c"),
        ("a * (b + c)", "1 a b c a:b a:c"),
        ("m**2 + I(m^2)", "1 m^2"),
        ("np.log(a + 1)", "1 log(a+1)"),
        ("I(a - b * 2)", "1 a-(b*2)"),
        ("C(C) + log + class + a.b", "1 C(C) log class a.b"),
        ("`a+b` + `tick``s`", "1 `a+b` `tick``s`"),
    ],
)
def test_terms_expand_as_in_r(text, expected):
    assert terms(text) == set(expected.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "runs no other code"),
        ("a + open(b)", r"open\(\) is not a transform"),
        ("I(a[0])", "no other code"),
        ("I(lambda: 1)", "no other code"),
        ("{a + b}", "no other code"),
        ("log(a).real", "no other code"),
        ("blood pressure", "backticks"),
        ("a + b-c", "takes away c"),
        ("a + 2", "names no column"),
        ("z ~ a", "equation for 'y'"),
        ("a +", "ends where"),
        ("", "ends where"),
        ("(" * 500 + "a" + ")" * 500, "nests deeper"),
        ("I(" + "a + " * 3000 + "a)", "limit"),
        ("*".join(f"(a{i} + b{i})" for i in range(40)), "limit"),
    ],
    ids=lambda value: value[:20],
)
def test_anything_else_is_refused(text, message):
    with pytest.raises(FormulaError, match=message):
        parse_formula(text, "y")


EXPRESSIONS = st.recursive(
    st.tuples(st.just("column"), st.text(min_size=1, max_size=6)),
    lambda inner: (
        st.tuples(st.sampled_from(["log", "exp"]), inner) | st.tuples(st.sampled_from("+-*/^>"), inner, inner)
    ),
    max_leaves=8,
)


@given(EXPRESSIONS)
def test_an_expression_over_any_names_reads_back(expression):
    assert parse_formula(f"0 + I({spell(expression)})", "y").terms == ((expression,),)


@given(
    st.lists(st.sampled_from([*"ab01+-*:^()`~|, .", "log(", "I(", "C(", "poly("]), max_size=12).map("".join)
)
def test_any_text_parses_or_is_refused(text):
    try:
        formula = parse_formula(text, "y")
    except FormulaError:
        return
    assert all(name.replace("`", "``") in text for name in formula.columns)
