"""Prints a kernel program as C++ templates over the arrays of `runtime.hpp`."""

import ast
import json
from collections.abc import Iterable, Iterator
from copy import deepcopy

from pytensor_fastpath.link.specialise import Program

_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "/", ast.Mod: "%"},
    **{ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>"},
    **{ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
    **{ast.And: "&&", ast.Or: "||", ast.Not: "!", ast.USub: "-", ast.Invert: "~"},
}


def translate(program: Program) -> str:
    *helpers, entry = program.functions
    lines = [
        line
        for helper in helpers
        for line in _function(
            helper, "FASTPATH_INLINE" if helper.decorator_list else "static inline"
        )
    ]
    # Inlined into PyTensor's wrapper, its loops would be short of registers.
    lines += _function(_ReturnsArrays().visit(deepcopy(entry)), "static __attribute__((noinline))")
    return "\n".join(lines)


class _ReturnsArrays(ast.NodeTransformer):
    def visit_Return(self, node: ast.Return) -> ast.Return:
        assert node.value is not None
        arrays = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
        return ast.Return(ast.Call(ast.Name("results"), arrays, []))


def _function(function: ast.FunctionDef, linkage: str) -> Iterator[str]:
    names = [argument.arg for argument in function.args.args]
    yield f"template <{', '.join(f'class Type_{name}' for name in names)}>"
    parameters = ", ".join(f"Type_{name} {name}" for name in names)
    yield f"{linkage} auto {function.name}(Arena& arena, {parameters}) {{"
    yield from _block(function.body, set(names))
    yield "}"


def _block(statements: list[ast.stmt], outer_names: set[str]) -> Iterator[str]:
    declared = set(outer_names)
    for statement in statements:
        yield from (f"  {line}" for line in _statement(statement, declared))


def _statement(node: ast.stmt, declared: set[str]) -> Iterator[str]:
    match node:
        case ast.Assign([ast.Name(name)], value) if name not in declared:
            declared.add(name)
            yield f"auto {name} = {_expression(value)};"
        case ast.Assign([target], value):
            yield f"{_expression(target)} = {_expression(value)};"
        case ast.AugAssign(target, op, value):
            yield f"{_expression(target)} {_OPERATORS[type(op)]}= {_expression(value)};"
        case ast.For(ast.Name(name), ast.Call(ast.Name(kind), bounds), body, []):
            if kind == "simd_range":
                yield "#pragma GCC ivdep"
            elif kind == "sum_range":
                yield f"#pragma omp simd reduction(+: {', '.join(_totals(body))})"
            yield f"for ({_loop_header(name, bounds)}) {{"
            yield from _block(body, declared | {name})
            yield "}"
        case ast.While(test, body, []):
            yield f"while ({_expression(test)}) {{"
            yield from _block(body, declared)
            yield "}"
        case ast.If(test, body, otherwise):
            yield f"if ({_expression(test)}) {{"
            yield from _block(body, declared)
            yield "} else {"
            yield from _block(otherwise, declared)
            yield "}"
        case ast.Raise(ast.Call(ast.Name(error), [ast.Constant(str(message))])):
            yield f"throw Failure{{PyExc_{error}, {json.dumps(message)}}};"
        case ast.Return(value):
            yield f"return {_expression(value) if value else ''};"
        case ast.Expr(value):
            yield f"{_expression(value)};"
        case ast.Break() | ast.Continue():
            yield f"{ast.unparse(node)};"
        case ast.Pass():
            pass
        case _:
            raise NotImplementedError(f"not in the kernel language: {ast.unparse(node)}")


def _totals(body: list[ast.stmt]) -> list[str]:
    return [ast.unparse(line.target) for line in body if isinstance(line, ast.AugAssign)]


def _loop_header(name: str, bounds: list[ast.expr]) -> str:
    if len(bounds) == 1:
        bounds = [ast.Constant(0), *bounds]
    start, stop, step = map(_expression, [*bounds, ast.Constant(1)][:3])
    comparison = ">" if step.startswith("(-") else "<"
    return f"npy_intp {name} = {start}; {name} {comparison} npy_intp({stop}); {name} += {step}"


def _expression(node: ast.expr) -> str:
    match node:
        case ast.Constant(None):
            return "nullptr"
        case ast.Constant(bool(value)):
            return str(value).lower()
        case ast.Constant(int(value)):
            return f"npy_intp({value})"
        case ast.Constant(float(value)):
            return f"({value.hex().replace('inf', 'HUGE_VAL').replace('nan', 'double(NAN)')})"
        case ast.Name(name):
            return name
        case ast.Tuple(items):
            return f"tuple({_list(items)})"
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return f"({_expression(left)} {_OPERATORS[type(op)]} {_expression(right)})"
        case ast.BoolOp(op, values):
            return f"({f' {_OPERATORS[type(op)]} '.join(map(_expression, values))})"
        case ast.UnaryOp(op, operand):
            return f"({_OPERATORS[type(op)]}{_expression(operand)})"
        case ast.IfExp(test, body, otherwise):
            return f"({_expression(test)} ? {_expression(body)} : {_expression(otherwise)})"
        case ast.Subscript(array, ast.Slice(lower, upper, None)) if lower and upper:
            return f"{_expression(array)}.slice({_list([lower, upper])})"
        case ast.Subscript(array, ast.Tuple([ast.Slice(), *_] as slices)):
            steps = (getattr(index, "step", None) or ast.Constant(1) for index in slices)
            return f"{_expression(array)}.stepped({_list(steps)})"
        case ast.Subscript(array, ast.Tuple(indices)):
            return f"{_expression(array)}.at({_list(indices)})"
        case ast.Subscript(array, index):
            return f"{_expression(array)}.at({_expression(index)})"
        case ast.Attribute(ast.Name("np"), name):
            return f"np::{name}()"
        case ast.Attribute(value, name):
            return f"{_expression(value)}.{name}()"
        case ast.Call(ast.Attribute(ast.Name("np"), name), arguments, []):
            # `np.float64` is a type and a cast; everything else of NumPy's is a function.
            if name.startswith(("float", "int", "uint", "bool")):
                return f"np::{name}({_list(arguments)})"
            return f"np::{name}(arena, {_list(arguments)})"
        case ast.Call(ast.Attribute(value, method), arguments, []):
            return f"{_expression(value)}.{method}({_list(arguments)})"
        case ast.Call(ast.Name(name), arguments, []):
            return f"{name}({_list([ast.Name('arena'), *arguments])})"
    raise NotImplementedError(f"not in the kernel language: {ast.unparse(node)}")


def _list(nodes: Iterable[ast.expr]) -> str:
    return ", ".join(map(_expression, nodes))
