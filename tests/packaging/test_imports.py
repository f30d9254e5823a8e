"""import-linter keeps the packages in layers. This looks at single modules."""

import graphlib

import grimp


def test_no_modules_import_each_other_even_for_types():
    graph = grimp.build_graph("dist_repro", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("dist_repro.run.core") < order.index("dist_repro.run.run")
