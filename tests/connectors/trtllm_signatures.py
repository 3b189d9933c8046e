"""Compares a stand-in with its definition in source text. TensorRT-LLM cannot be imported without a GPU."""

import ast
import inspect
from abc import ABC


def differences(stand_in, source):
    """What the stand-in has, or lacks, that would make a connector written against it fail."""
    name = stand_in.__name__
    node = _definitions(ast.parse(source)).get(name)
    if node is None:
        return [f"{name} is not defined"]
    if not inspect.isclass(stand_in):
        return _function_differences(name, stand_in, node)
    methods, is_base = _definitions(node), ABC in stand_in.__bases__
    if issubclass(stand_in, tuple):
        fields = tuple(each.target.id for each in node.body if isinstance(each, ast.AnnAssign))
        return [] if fields == stand_in._fields else [f"{name} has the fields {fields}"]
    found = []
    for member, value in {**inspect.get_annotations(stand_in), **vars(stand_in)}.items():
        label = f"{name}.{member}"
        if member.startswith("_") and not (is_base and member == "__init__"):
            continue
        if not inspect.isfunction(value):
            found += [] if member in _attributes(node) else [f"{label} is not an attribute"]
        elif member not in methods or _is_decorated(methods[member], "property"):
            found.append(f"{label} is not a method")
        else:
            found += _function_differences(label, value, methods[member])
    if is_base:
        required = {member for member, each in methods.items() if _is_decorated(each, "abstractmethod")}
        found += [
            f"{name}.{member} is abstract" for member in sorted(required - stand_in.__abstractmethods__)
        ]
    return found


def exported_names(source):
    tree = ast.parse(source)
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    return {*_definitions(tree), *(alias.asname or alias.name for node in imports for alias in node.names)}


def _function_differences(label, function, node):
    ours, arguments = list(inspect.signature(function).parameters), node.args
    theirs = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    required = len(theirs) - len(arguments.defaults)
    # The engine may pass any parameter to what the connector overrides, but `as_tensor` is only called.
    is_equal = theirs == ours or (label.endswith(".as_tensor") and theirs[:required] == ours)
    keywords = [each.arg for each in arguments.kwonlyargs]
    return [] if is_equal and not keywords else [f"{label} takes ({', '.join([*theirs, *keywords])})"]


def _definitions(node):
    return {each.name: each for each in node.body if isinstance(each, ast.ClassDef | ast.FunctionDef)}


def _is_decorated(node, decorator):
    return any(ast.unparse(each).endswith(decorator) for each in node.decorator_list)


def _attributes(node):
    """Those of the class, its properties, and those that its methods set."""
    assignments = [each for each in node.body if isinstance(each, ast.Assign | ast.AnnAssign)]
    names = {each.id for line in assignments for each in ast.walk(line) if _is_set(each, ast.Name)}
    names |= {each.attr for each in ast.walk(node) if _is_set(each, ast.Attribute)}
    return names | {name for name, each in _definitions(node).items() if _is_decorated(each, "property")}


def _is_set(node, kind):
    return isinstance(node, kind) and isinstance(node.ctx, ast.Store)
