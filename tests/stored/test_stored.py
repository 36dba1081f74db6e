"""What was pickled with any release loads, in a process that has not imported the plugin."""

import io
import pickle
from pathlib import Path

import pytest
from pytensor.graph.op import Op

from tests.helpers import compiled, our_ops, run_python
from tests.stored.examples import FOLDER, graph, stored

LOAD = """
    import pickle, sys
    import numpy as np, pytensor
    assert "pytensor_fastpath" not in sys.modules
    stored = pickle.loads(open({path!r}, "rb").read())
    functions = [stored["function"]]
    if "graph" in stored:
        with pytensor.config.change_flags(cxx=""):
            functions.append(pytensor.function(*stored["graph"], mode="FAST_COMPILE"))
    for function in functions:
        for got, expected in zip(function(*stored["values"]), stored["expected"]):
            np.testing.assert_allclose(got, expected, atol=1e-12)
            print("same")
"""


@pytest.mark.smoke
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.pickle")), ids=lambda path: path.stem)
def test_released_pickles_load(path):
    counts = {"0.1.0": 2 * 12 + 2, "0.2.0": 2 * 15 + 4, "0.3.0": 2 * 19 + 4, "0.4.0": 2 * 23 + 4}
    assert run_python(LOAD.format(path=str(path))).count("same") == counts[path.stem]


@pytest.mark.compiles
def test_every_op_is_in_a_stored_pickle():
    """Since the last release, an Op may instead be in the pickle that the next one will store."""
    loaded = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            loaded.add(found := super().find_class(module, name))
            return found

    def concrete(op):
        is_base = op.make_node is Op.make_node or op.__name__.startswith("_")
        own = {op} if op.__module__.startswith("pytensor_fastpath") and not is_base else set()
        return own.union(*map(concrete, op.__subclasses__()))

    for content in (*map(Path.read_bytes, FOLDER.glob("*.pickle")), pickle.dumps(stored())):
        Recording(io.BytesIO(content)).load()
    assert concrete(Op) - loaded == set()


@pytest.mark.parametrize("backend", ["numba", "jax"])
def test_compiled_functions_load(backend, tmp_path):
    inputs, values, outputs = graph()
    fn = compiled(inputs, [outputs[n] for n in (0, 5, 7, 10)], backend)
    assert {"PairMap", "RelationCount", "Chunked"} <= our_ops(fn)
    content = {"function": fn, "values": values, "expected": fn(*values)}
    (path := tmp_path / "function").write_bytes(pickle.dumps(content))
    assert run_python(LOAD.format(path=str(path))).count("same") == 4
