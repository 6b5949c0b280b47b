"""What a function does with a few chosen words, and nothing else of it.

An outline keeps the chosen calls and assignments in their order, under the conditions and loops
that surround them. Local variables and helper methods are seen through, so naming or moving a piece
of code changes nothing. All else is left out, or shown as `?`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from rankstep.patching.shapes import Function

_OTHER = "?"
_EXITS = {ast.Return: "return", ast.Raise: "raise", ast.Continue: "continue", ast.Break: "break"}


def outline_of(
    function: Function,
    words: frozenset[str],
    classes: Sequence[ast.ClassDef],
    parents: Sequence[ast.ClassDef],
) -> list[str]:
    """`self` has its methods from `classes`, and `super()` from `parents`."""
    lines = _Reader(words, classes, parents, (function,), {}).block(function.body)
    # No different from reaching the end.
    return lines[:-1] if lines[-1:] == [f"return {_OTHER}"] else lines


def look_up(
    classes: Sequence[ast.ClassDef], name: str
) -> tuple[Function | None, list[ast.ClassDef]]:
    """The method, and the classes in which its `super()` looks."""
    for depth, each in enumerate(classes):
        for node in reversed(each.body):
            if isinstance(node, Function) and node.name == name:
                return node, list(classes[depth + 1 :])
    return None, []


def word_for(node: ast.AST) -> str:
    match node:
        case ast.Attribute(attr=name, ctx=ast.Store()):
            return f"{name}="
        case ast.Call(ast.Attribute(attr=name) | ast.Name(name)):
            return f"{name}()"
        case ast.Attribute(attr=name) | ast.Name(name):
            return name
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            return name
        case ast.Constant(value):
            return value.decode("latin-1") if isinstance(value, bytes) else str(value)
    return ""


class _Reader:
    """One pass over one function."""

    def __init__(
        self,
        words: frozenset[str],
        classes: Sequence[ast.ClassDef],
        parents: Sequence[ast.ClassDef],
        callers: tuple[Function, ...],
        arguments: dict[str, str],
    ) -> None:
        self._words, self._classes, self._parents, self._callers = words, classes, parents, callers
        self._locals = arguments
        self._lines: list[str] = []
        self._has_effect = False

    def block(self, statements: Iterable[ast.AST]) -> list[str]:
        outer, self._lines = self._lines, []
        for statement in statements:
            self._statement(statement)
        lines, self._lines = self._lines, outer
        return lines

    def _nest(self, heading: str, body: Iterable[ast.AST], orelse: Iterable[ast.AST] = ()) -> None:
        first, second = ([f"  {line}" for line in self.block(each)] for each in (body, orelse))
        if first or second:
            self._lines += [f"{heading}:", *first, *["else:"] * bool(second), *second]

    def _statement(self, node: ast.AST) -> None:
        match node:
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                self._nest(f"{type(node).__name__.lower()} {self._value(test)}", body, orelse)
            case ast.For(_, items, body, orelse) | ast.AsyncFor(_, items, body, orelse):
                self._nest(f"for {self._value(items)}", body, orelse)
            case ast.FunctionDef(body=body) | ast.AsyncFunctionDef(body=body):
                self._nest("def", body)
            case ast.ExceptHandler(kind, _, body):
                caught = self._value(kind)
                self._nest(f"except {caught}", body)
                self._lines += [f"catches {caught}"] * (caught != _OTHER)
            case ast.match_case(body=body):
                self._nest("case", body)
            case ast.Assign(targets, value):
                self._assign(targets, "=", value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign([target], "=", value)
            case ast.AugAssign(target, operator, value):
                self._assign([target], f"{type(operator).__name__}=", value)
            case ast.Return() | ast.Raise() | ast.Continue() | ast.Break():
                shown = self._literal(node.value) if isinstance(node, ast.Return) else ""
                if (word := _EXITS[type(node)]) in self._words:
                    self._lines.append(f"{word} {shown}".strip())
            case ast.Assert() | ast.Expr(ast.Call(ast.Attribute(ast.Name("logger")))):
                pass
            case ast.expr():
                self._value(node)
            case _:
                for child in ast.iter_child_nodes(node):
                    self._statement(child)

    def _assign(self, targets: Sequence[ast.expr], sign: str, value: ast.expr) -> None:
        shown = self._literal(value)
        for target in targets:
            self._bind(target, sign, shown, isinstance(value, ast.Constant))

    def _bind(self, target: ast.expr, sign: str, value: str, is_constant: bool = False) -> None:
        match target:
            case ast.Attribute(attr=name) if f"{name}=" in self._words:
                self._effect(f"{name} {sign} {value}")
            case ast.Name(name):
                # It may hold either value, where only some paths come here.
                earlier = {self._locals.get(name, _OTHER)} - {_OTHER}
                self._locals[name] = "|".join(sorted(earlier | {_OTHER if is_constant else value}))
            case ast.Tuple(parts):
                for index, part in enumerate(parts):
                    share = value if value == _OTHER else f"{value}[{index} of {len(parts)}]"
                    self._bind(part, sign, share)
            case ast.Subscript(table) if (shown := self._value(table)) in self._words:
                self._effect(f"{shown}[] {sign} {value}")

    def _effect(self, line: str) -> None:
        self._has_effect = True
        self._lines.append(line)

    def _literal(self, node: ast.expr | None) -> str:
        is_plain = isinstance(node, ast.Constant) and not _is_text(node)
        return word_for(node) if node and is_plain else self._value(node)

    def _value(self, node: ast.AST | None) -> str:
        match node:
            case None:
                return _OTHER
            case ast.Name(name) if name in self._locals:
                return self._locals[name]
            case ast.Name(name) | ast.Attribute(attr=name) if name in self._words:
                return name
            case ast.Constant(value) if word_for(node) in self._words:
                return repr(value)
            case ast.BinOp(left, operator, right):
                sides = [self._value(left), self._value(right)]
                return _unless_other("(", sides, f" {type(operator).__name__} ", ")")
            case ast.NamedExpr(target, value):
                self._assign([target], "=", value)
                return self._locals[target.id]
            case ast.Call():
                return self._call(node)
            case ast.UnaryOp(ast.Not(), operand):
                return _unless_other("not ", [self._value(operand)], "")
            case ast.BoolOp(operator, values):
                parts = dict.fromkeys(map(self._value, values))
                return _unless_other("(", list(parts), f" {type(operator).__name__.lower()} ", ")")
            case ast.Compare(left, [operator], [right]):
                sides = [self._value(left), self._value(right)]
                return _unless_other("", sides, f" {type(operator).__name__} ")
            case ast.Tuple(items):
                return _unless_other("(", list(map(self._value, items)), ", ", ")")
        return " ".join(self._chosen(ast.iter_child_nodes(node))) or _OTHER

    def _chosen(self, nodes: Iterable[ast.AST]) -> list[str]:
        return [shown for shown in map(self._value, nodes) if shown != _OTHER]

    def _call(self, call: ast.Call) -> str:
        name, receiver = word_for(call).removesuffix("()"), getattr(call.func, "value", None)
        is_super = isinstance(receiver, ast.Call) and word_for(receiver) == "super()"
        is_own = isinstance(receiver, ast.Name) and receiver.id == "self"
        if is_super or (is_own and f"{name}()" not in self._words):
            helper, parents = look_up(self._parents if is_super else self._classes, name)
            if helper and helper not in self._callers:
                return self._follow(call, helper, parents)
        if isinstance(call.func, ast.Name) and self._locals.get(name, _OTHER) != _OTHER:
            name = self._locals[name]
        elif f"{name}()" not in self._words:
            for message in self._chosen(a for a in call.args if _is_text(a)):
                self._effect(f"pass on {message}")
            return " ".join(self._chosen(ast.iter_child_nodes(call))) or _OTHER
        on = "self." if is_own else _unless_other("", [self._value(receiver)], "", ".").strip("?")
        self._effect(f"{on}{name}({', '.join(self._chosen((*call.args, *call.keywords)))})")
        return f"{name}()"

    def _follow(self, call: ast.Call, helper: Function, parents: Sequence[ast.ClassDef]) -> str:
        names = [parameter.arg for parameter in helper.args.args if parameter.arg != "self"]
        arguments = dict(zip(names, list(map(self._value, call.args)), strict=False))
        arguments |= {each.arg or "": self._value(each.value) for each in call.keywords}
        inner = _Reader(self._words, self._classes, parents, (*self._callers, helper), arguments)
        result = helper.body[-1].value if isinstance(helper.body[-1], ast.Return) else None
        inner._lines = inner.block(helper.body[:-1] if result else helper.body)
        shown = inner._value(result)
        # The exits of a helper that does nothing of interest are of none either.
        if inner._has_effect:
            self._has_effect = True
            self._lines += inner._lines
        return shown


def _is_text(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)


def _unless_other(start: str, parts: list[str], between: str, end: str = "") -> str:
    return _OTHER if set(parts) <= {_OTHER} else f"{start}{between.join(parts)}{end}"
