import json
import subprocess
import sys

import networkx as nx
import pytest

import chirho_mediation as cm

EVERYTHING = "te ett cde natural interventional"
KRUSKAL = "X -> M -> Y; X -> Y; S -> M; S -> Y"
WITNESS = "X -> L -> M -> Y; L -> Y; X -> M; X -> Y"


def identify(graph, mediators=None, treatment="X"):
    return cm.identify(graph, treatment=treatment, outcome="Y", mediators=mediators).to_dict()


@pytest.mark.parametrize(
    ("graph", "mediators", "identified"),
    [
        ("X -> Y; X <-> Z; Z <-> Y", None, "te ett"),
        ("X -> M -> Y; X <-> Y", None, "te ett"),
        ("X -> M -> Y; U -> X; U -> M; U -> Y; U [latent]", None, ""),
        ("X -> Y; X <-> Y", None, ""),
        ("Z -> X -> Y; X <-> Y", None, ""),
        ("W -> Z -> X -> Y; W <-> X; W <-> Y", None, "te"),
        (KRUSKAL, ["M"], EVERYTHING),
        (KRUSKAL + "; S [latent]", ["M"], "te ett"),
        ("X -> M -> Y; X -> Y; Z2 -> Z1 -> M; Z2 -> Y; Z2 [latent]", ["M"], EVERYTHING),
        ("X -> W -> M -> Y; X -> Y; X <-> M", ["M"], EVERYTHING),
        (WITNESS, ["M"], "te ett cde interventional"),
        (WITNESS, ["L", "M"], EVERYTHING + " path"),
        ("X -> A -> Y; X -> B -> Y; A <-> B", ["A", "B"], EVERYTHING),
        ("X -> M -> Y; X -> Y; S -> X; S -> M; S -> Y; M [selected]", ["M"], ""),
        ("X -> Y -> C; X -> C; C [selected]", None, ""),
        ("Z -> X -> Y; Z -> Y; Z [selected]", None, "te ett"),
        ("X -> Y; X <-> Z; Z <-> Y; Z [selected]", None, ""),
    ],
)
def test_verdicts(graph, mediators, identified):
    found = identify(graph, mediators)
    assert {key for key, verdict in found.items() if verdict.get("identified")} == set(identified.split())


def test_reasons_formulas_and_remedies():
    assert identify("X -> M -> Y; X <-> Y")["te"]["formula"] == "sum_{M} P(M | X=x) sum_{X} P(Y | X, M) P(X)"
    assert r"\sum_{\text{a\_1 \& 5\%}}" in identify('X <- "a_1 & 5%" -> Y; X -> Y')["te"]["latex"]
    assert identify("Z -> X -> Y; X <-> Y")["te"]["instruments"] == {"Z": []}
    assert identify(KRUSKAL + "; S [latent]", ["M"])["natural"]["measure"] == ["S"]
    assert identify("X -> M -> Y; X -> Y; Z2 -> Z1 -> M; Z2 -> Y; Z2 [latent]", ["M"])["natural"][
        "adjust"
    ] == ["Z1"]
    assert "L is a recanting witness" in identify(WITNESS, ["M"])["natural"]["reason"]
    plan = identify("X1 -> L -> X2 -> Y; X1 -> Y; L <-> Y", treatment=["X1", "X2"])["te"]
    assert (plan["identified"], plan["strategy"]) == (True, "sequential back door")


def test_advice_on_each_variable():
    found = identify("X -> M -> Y -> D; X <- A -> Y; X <- B -> C -> Y; X <-> Z <-> Y")["variables"]
    uses = {"M": "must not", "D": "must not", "A": "must", "B": "may", "C": "may", "Z": "must not"}
    assert {name: advice["adjust"] for name, advice in found.items()} == uses
    assert "collider" in found["Z"]["reason"]


def test_dagitty_exports_files_and_networkx(tmp_path):
    exported = """dag {
bb="-3,-0.5,2,1.2"
"blood pressure" [outcome,pos="1.4,1.6"]
"Ü" [latent,pos="0,0"]
age-group [adjusted,pos="-1,0.3"]
smoking [exposure,pos="-2.2,1.5"]
"Ü" -> age-group
age-group -> { smoking "blood pressure" } [pos="0.1,0.2"]
"blood pressure" <- smoking
}"""
    (tmp_path / "dag.txt").write_text(exported, encoding="utf-16", newline="\r\n")
    assert cm.identify(tmp_path / "dag.txt").to_dict()["te"]["adjust"] == ["age-group"]
    graph = nx.DiGraph([("X", "Y"), ("U", "X"), ("U", "Y")])
    assert identify(graph)["te"]["identified"]
    graph.nodes["U"]["latent"] = True
    assert not identify(graph)["te"]["identified"]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("X -> Y\nY -> Z -> X", "cycle, X -> Y -> Z -> X, closed at line 2, column 8"),
        ("dag { X -> Y", "never closed"),
        ("X -> Y\nX -> -> Z", "line 2, column 6"),
        ("X -- Y; X -> Y", "needs a direction"),
        ("X -> Y; U [latnet]", "can be marked latent"),
        ("X -> Y <- U [latent]", "statement of its own"),
        ("X -> Y; X [latent]", "cannot be the treatment"),
        ("X -> Yy", "no variable 'Y'"),
        ("absent.txt", "cannot be read as a file"),
    ],
)
def test_refusals(graph, message):
    with pytest.raises(cm.GraphError, match=message):
        identify(graph)


def test_the_command_needs_no_torch():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "chirho_mediation",
        "identify",
        KRUSKAL,
        "-t",
        "X",
        "-y",
        "Y",
        "-m",
        "M",
    ]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["natural"]["adjust"] == ["S"]
    assert " torch" not in done.stderr
