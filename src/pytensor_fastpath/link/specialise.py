"""Turns a kernel and its helpers into a self-contained program, with its constants put in."""

import ast
import builtins
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from pytensor_fastpath.compiler.frontend import language, lapack

_PRIMITIVES = (language.__name__, lapack.__name__)
_source_of = cache(inspect.getsource)


@dataclass(frozen=True)
class Program:
    """Functions that use only each other, NumPy and the primitives. The last is the entry."""

    functions: tuple[ast.FunctionDef, ...]

    @property
    def entry(self) -> ast.FunctionDef:
        return self.functions[-1]

    @property
    def source(self) -> str:
        return "\n\n".join(ast.unparse(function) for function in self.functions)


@cache
def specialise(kernel: Callable[..., Any], **constants: Any) -> Program:
    """The program for `kernel`, without the branches that `constants` rule out."""
    specialiser = _Specialiser(constants)
    specialiser.add(kernel)
    return Program(tuple(specialiser.functions.values()))


def _drop_unused_options(function: ast.FunctionDef) -> None:
    """A parameter with a default stands for an input that only some nodes have."""
    used = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    arguments = function.args.args
    required = len(arguments) - len(function.args.defaults)
    arguments[required:] = [option for option in arguments[required:] if option.arg in used]
    function.args.defaults = []


class _Specialiser(ast.NodeTransformer):
    def __init__(self, constants: dict[str, Any]) -> None:
        self.constants = constants
        self.functions: dict[Any, ast.FunctionDef] = {}
        self.namespace: dict[str, Any] = {}

    def add(self, function: Callable[..., Any]) -> None:
        if function in self.functions:
            return
        local = function.__code__.co_varnames
        namespace = {k: v for k, v in function.__globals__.items() if k not in local}
        [definition] = ast.parse(_source_of(function)).body
        assert isinstance(definition, ast.FunctionDef)
        if ast.get_docstring(definition):
            del definition.body[0]
        definition.returns = None
        for argument in definition.args.args:
            argument.annotation = None
        outer, self.namespace = self.namespace, namespace
        self.generic_visit(definition)
        self.namespace = outer
        _drop_unused_options(definition)
        self.functions[function] = ast.fix_missing_locations(definition)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        value = self.namespace.get(node.id)
        if isinstance(value, int | float | str):
            return ast.Constant(value)
        if isinstance(value, FunctionType) and value.__module__ not in _PRIMITIVES:
            self.add(value)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self.namespace.get(node.value.id) if isinstance(node.value, ast.Name) else None
        if not (isinstance(owner, type) and issubclass(owner, language.KernelParams)):
            return self.generic_visit(node)
        value = self.constants[node.attr]
        if isinstance(value, np.dtype):
            name = "bool_" if value.kind == "b" else value.name
            return ast.Attribute(ast.Name("np", ast.Load()), name, ast.Load())
        return ast.Constant(value)

    def visit_If(self, node: ast.If | ast.IfExp) -> Any:
        node.test = self.visit(node.test)
        names = (part.id for part in ast.walk(node.test) if isinstance(part, ast.Name))
        if not all(name == "np" or hasattr(builtins, name) for name in names):
            return self.generic_visit(node)
        # The dead branch is not visited, so the helpers that it alone calls are left out.
        taken = node.body if eval(ast.unparse(node.test), {"np": np}) else node.orelse
        if isinstance(taken, list):
            block = ast.Module(taken, [])
            self.generic_visit(block)
            return block.body or ast.Pass()
        return self.visit(taken)

    visit_IfExp = visit_If
