"""Random variables in the tensor IR. `laws.py` says how each is drawn."""

from pytensor.graph.basic import Apply

from pytensor_fastpath.compiler.frontend.laws import CHECKS, law_of
from pytensor_fastpath.compiler.frontend.sampler import Sampler
from pytensor_fastpath.compiler.ir import operations as o
from pytensor_fastpath.compiler.ir import tensors as v
from pytensor_fastpath.compiler.ir.guards import Unsupported, require_at_most, same
from pytensor_fastpath.compiler.ir.integers import static_ints
from pytensor_fastpath.compiler.ir.tensors import Value


def translate(node: Apply, generator: Value, size: Value | None, *args: Value) -> list[Value]:
    op = node.op
    if (law := law_of(type(op))) is None:
        raise Unsupported(f"it holds {type(op).__name__}")
    rank = op.batch_ndim(node)
    params = [
        v.with_axes(x if law.keeps_dtypes else v.cast(x, "float64"), rank + n)
        for x, n in zip(args, op.ndims_params, strict=True)
    ]
    if size is None:
        shape = v.common_shape(*(x.shape[:rank] for x in params))
    else:
        same(size.size, rank)
        shape = tuple(static_ints(v.reshape(size, [rank])))
    for n, x in enumerate(params):
        for length, param_length in zip(shape, x.shape, strict=False):
            require_at_most(0, length)
            same(param_length, 1 if param_length == 1 else length)
        letters = [checks[n : n + 1] for checks in (law.checks_on_c, law.checks_on_numba)]
        if any(letter in CHECKS for letter in letters):
            wide = v.cast(x, "float64")
            holds = [CHECKS[letter](wide) if letter in CHECKS else True for letter in letters]
            message = f"a parameter of the {op.name} distribution is out of range"
            params[n] = v.require(x, v.by_backend(*holds), ValueError, message)
    draw = Sampler(generator, shape)
    drawn = law.draw(draw, *params) if law.draw else draw(op.name, *params)
    return [draw.generator, v.cast(drawn, node.outputs[1].dtype)]


def origin(generator: Value) -> Value:
    """Follows a generator back through draws and loops, to its first state."""
    while isinstance(generator.op, o.CallResult | o.LastState):
        first, second = generator.args
        generator = first.args[0] if isinstance(generator.op, o.CallResult) else second.args[1]
    return generator
