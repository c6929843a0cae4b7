import networkx as nx
import pytest

import chirho_mediation as cm
from tests.studies import mediate, mixed

FORK = 'dag {{ bb="0,0,1,1" u [{}] u -> x [pos="1,2"] u -> y x -> y [beta=0.3] }}'


@pytest.mark.parametrize("mark", ["l", "u", "latent=1", 'latent="true",pos="0,1"'])
def test_dagitty_s_marks_are_understood(mark):
    assert not cm.identify(FORK.format(mark), "x", "y").to_dict()["te"]["identified"]


@pytest.mark.parametrize("mark", ['observed="no"', "hidden", "latent=0", "style=dashed", "latent,adjusted"])
def test_other_marks_are_refused(mark):
    with pytest.raises(cm.GraphError, match=mark[:5]):
        cm.identify(FORK.format(mark), "x", "y")


@pytest.mark.parametrize("attributes", [{"observed": "no"}, {"latent": "no"}])
def test_networkx_attributes_are_not_passed_over(attributes):
    graph = nx.DiGraph([("u", "x"), ("u", "y"), ("x", "y")])
    graph.nodes["u"].update(attributes)
    with pytest.raises(cm.GraphError, match="node 'u' has the attribute"):
        cm.identify(graph, "x", "y")


def test_adjusted_variables_are_adjusted_for_or_refused():
    data, graph = mixed(200), "x -> m -> y; x -> y; z -> x; y -> k; "
    assert mediate(data, graph=graph, draws=20).to_dict()["covariates"] == []
    assert mediate(data, graph=graph + "z [adjusted]", draws=20).to_dict()["covariates"] == ["z"]
    total = cm.effect(data, treatment="x", outcome="y", graph=graph + "z [a]", draws=20)
    assert total.to_dict()["identification"]["adjust"] == ["z"]
    with pytest.raises(cm.GraphError, match="k must not be adjusted for"):
        mediate(data, graph=graph + "k [adjusted]")
    assert cm.identify(graph + "k [adjusted]", "x", "y").to_dict()["adjusted"]["valid"] is False
