"""The import graph. `make lint` checks the layers between packages, and this checks the modules inside them."""

from graphlib import TopologicalSorter

import grimp


def test_modules_have_no_import_cycle():
    graph = grimp.build_graph("cleveragents", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "cleveragents.services.merge.apply" in imports["cleveragents.services.plan_service"]  # a lazy import
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)  # a cycle raises CycleError
