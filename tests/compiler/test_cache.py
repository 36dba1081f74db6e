"""The kernels' cache on disk."""

import os
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import CheckAndRaise

from pytensor_fastpath.compiler.codegen import cache, loading
from pytensor_fastpath.compiler.runtime import programs
from pytensor_fastpath.compiler.runtime.programs import KernelSource
from pytensor_fastpath.link.launching import run
from tests.compiler.common import loaded, signature_of
from tests.compiler.test_llvm import row_sums
from tests.helpers import compiled


@pytest.fixture
def folder(tmp_path, monkeypatch):
    loaded(row_sums(False))(np.ones((1, 1)))  # so that the runtime is not among the files
    monkeypatch.setattr(cache, "folder", lambda: tmp_path / "kernels")
    monkeypatch.setattr(cache, "_allowance", 0)
    return cache.folder()


@pytest.fixture
def builds_in_a_new_process(monkeypatch):
    """Loads one kernel as if for the first time, and says whether that had to build it."""
    formula = uuid4().hex

    def load():
        builds = []
        monkeypatch.setattr(loading, "_loaded", {})
        source = KernelSource(formula, lambda *_: builds.append(1) or row_sums(False))
        program = programs._KernelProgram(signature_of(row_sums(False)))
        program.source = source
        assert run(program, np.ones((1, 3))) == [3]
        return bool(builds)

    return load


def test_it_is_used_unless_it_is_damaged(folder, builds_in_a_new_process):
    assert builds_in_a_new_process() and not builds_in_a_new_process()
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert builds_in_a_new_process() and not builds_in_a_new_process()


def test_a_file_in_place_of_the_folder_is_no_cache(folder, builds_in_a_new_process):
    folder.touch()
    assert builds_in_a_new_process() and builds_in_a_new_process()


@pytest.mark.parametrize("refused", ["read_bytes", "write_bytes", "replace", "mkdir", "touch"])
def test_a_refusal_is_no_error(refused, folder, builds_in_a_new_process, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    monkeypatch.setattr(Path, refused, refuse)
    assert builds_in_a_new_process()
    assert builds_in_a_new_process() == (refused != "touch")
    assert all(path.name.startswith("fastpath_") for path in folder.glob("*"))


def test_the_least_recently_used_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 20_000)
    for n in range(60):
        cache.cached("favourite", lambda n=n: n)
        cache.cached(f"kernel{n}", lambda: bytes(1000))
        os.utime(folder / f"kernel{n}", (n, n))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 20_000
    assert cache.cached("favourite", lambda: "evicted") == 0
    assert (folder / "kernel58").exists() and not (folder / "kernel30").exists()


@pytest.mark.parametrize("backend", ["c", "numba"])
def test_checks_raise_their_own_local_classes(backend):
    def local_class():
        class Negative(ValueError):
            pass

        return Negative

    x, first, second = pt.vector(shape=(50,)), local_class(), local_class()
    for below, above in [(first, first), (second, second), (first, second)]:
        checked = CheckAndRaise(above)(CheckAndRaise(below)(x, pt.all(x > 0)), pt.all(x < 2))
        fn = compiled([x], pt.exp(checked).sum(), backend)
        assert fn(np.ones(50)) == pytest.approx(50 * np.e)
        for kind, value in [(below, -1.0), (above, 3.0)]:
            with pytest.raises(kind):
                fn(np.full(50, value))
