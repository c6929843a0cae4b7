"""A label is a caption in dagitty's drawing, and says nothing about causes."""

import networkx as nx

import chirho_mediation as cm


def test_a_label_changes_nothing():
    labelled = (
        'dag { z [label="Age, [latent] -> y"] x [exposure,label=Drug] z -> x z -> y x -> y [label="a"] }'
    )
    plain = "z -> x; z -> y; x -> y"
    assert cm.identify(labelled, "x", "y").to_dict() == cm.identify(plain, "x", "y").to_dict()
    graph = nx.DiGraph([("z", "x"), ("z", "y"), ("x", "y")])
    graph.nodes["z"]["label"] = "Age"
    assert cm.identify(graph, "x", "y").to_dict() == cm.identify(plain, "x", "y").to_dict()
