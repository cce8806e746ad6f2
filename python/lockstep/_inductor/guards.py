"""Encodes what compiled code assumes of its symbolic sizes, in terms that the trainer can evaluate."""

import functools

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# This table maps SymPy's class names to the names in worker/graph/arithmetic.cpp.
FUNCTIONS = {
    "Add": "add", "Mul": "mul", "Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow",
    "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod",
    "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "Max": "sym_max", "Min": "sym_min",
    "ToFloat": "sym_float", "TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil",
    "Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le",
    "StrictGreaterThan": "gt", "GreaterThan": "ge", "And": "and_", "Or": "or_", "Not": "sym_not",
}  # fmt: skip


def encoded(expression: sympy.Basic, symbols: list[sympy.Symbol]) -> object:
    """Encodes an expression as a number, as {"size": the symbol's position}, or as [function, *operands]."""
    if expression.is_Symbol:
        return {"size": symbols.index(expression)}
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if not expression.args:
        return bool(expression)
    name = FUNCTIONS[type(expression).__name__]
    operands = [encoded(operand, symbols) for operand in expression.args]
    if len(operands) == 1:
        return [name, *operands]
    return functools.reduce(lambda left, right: [name, left, right], operands)


def guards_of(shapes: ShapeEnv, symbols: list[sympy.Symbol]) -> list[object]:
    deferred = [check for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    # The guards keep their order, since one may divide by what an earlier one has shown not to be 0.
    conditions = dict.fromkeys(check.expr for check in (*shapes.guards, *deferred))
    return [encoded(condition, symbols) for condition in conditions]
