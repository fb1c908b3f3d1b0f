"""The Python package's public names and signatures.

They are read from the syntax tree, because the connectors cannot be imported without Spark, Ray and Airflow.
"""

import ast
from pathlib import Path

from release.surface.subject import Subject

# Besides the names in `lakerun.__all__`, these modules' own classes and functions are public.
MODULES = ["errors", "airflow", "ray", "spark", "variants"]
# Users meet it as an attribute of `Health`.
UNLISTED = {"SizeClass": "maintenance"}
# Helpers that the package's modules share.
INTERNAL = {"errors.typed", "errors.translated"}
Definition = ast.ClassDef | ast.FunctionDef


def _is_public(name: str) -> bool:
    return not name.startswith("_") or (name.endswith("__") and name not in ("__repr__", "__post_init__"))


def signature(arguments: ast.arguments) -> dict:
    """A new parameter passes if it is optional and moves no other."""
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    facts = {}
    required = []
    for position, (parameter, default) in enumerate(zip(positional + arguments.kwonlyargs, defaults, strict=True)):
        fact = facts[parameter.arg] = {}
        if position < len(positional):
            fact["position"] = position
        if parameter not in arguments.posonlyargs:
            fact["by name"] = True
        if default is None:
            required.append(parameter.arg)
        else:
            fact["default"] = ast.unparse(default)
    facts |= {stars: True for stars, rest in (("*", arguments.vararg), ("**", arguments.kwarg)) if rest}
    return facts | {"(required)": required}


def _function(node: ast.FunctionDef) -> dict:
    kinds = {ast.unparse(decorator) for decorator in node.decorator_list} & {"classmethod", "staticmethod", "property"}
    return signature(node.args) | {"(kind)": kinds.pop() if kinds else "function"}


def _constructor(fields: list[ast.AnnAssign]) -> dict:
    """The signature of a dataclass."""
    parameters = []
    for field in fields:
        options = {}
        if isinstance(field.value, ast.Call) and ast.unparse(field.value.func) == "field":
            options = {keyword.arg: ast.unparse(keyword.value) for keyword in field.value.keywords}
        elif field.value:
            options = {"default": ast.unparse(field.value)}
        default = options.get("default") or options.get("default_factory")
        parameters.append(field.target.id + (f"={default}" if default else ""))
    return signature(ast.parse(f"def new({', '.join(parameters)}): ...").body[0].args)


def _class(name: str, node: ast.ClassDef) -> dict:
    fields = [item for item in node.body if isinstance(item, ast.AnnAssign)]
    methods = [item for item in node.body if isinstance(item, ast.FunctionDef) and _is_public(item.name)]
    # An attribute may become a property.
    attributes = {field.target.id for field in fields} | {method.name for method in methods}
    for item in node.body:
        if isinstance(item, ast.Assign):
            attributes |= {ast.unparse(target) for target in item.targets}
    for item in ast.walk(node):
        if isinstance(item, ast.Attribute) and isinstance(item.ctx, ast.Store) and ast.unparse(item.value) == "self":
            attributes.add(item.attr)
    facts = {
        "bases": {ast.unparse(base): True for base in node.bases},
        "attributes": dict.fromkeys(sorted(filter(_is_public, attributes)), True),
    }
    if any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list):
        facts["constructor"] = _constructor(fields)
    return {name: facts} | {f"{name}.{method.name}": _function(method) for method in methods}


def describe(name: str, node: Definition) -> dict:
    return _class(name, node) if isinstance(node, ast.ClassDef) else {name: _function(node)}


def _definitions(folder: Path, module: str) -> dict[str, Definition]:
    file = folder / f"{module}.py"
    # An earlier release may lack the module.
    tree = ast.parse(file.read_text() if file.exists() else "")
    return {node.name: node for node in tree.body if isinstance(node, Definition) and _is_public(node.name)}


def _with_calls(lake: ast.ClassDef, folder: Path) -> ast.ClassDef:
    """`Lake` inherits its methods from the classes in `calls`."""
    bases = {ast.unparse(base) for base in lake.bases}
    for file in sorted(folder.glob("calls/*.py")):
        for name, node in _definitions(file.parent, file.stem).items():
            if name in bases:
                lake.body += node.body
    return lake


def package(subject: Subject) -> dict:
    folder = subject.sources / "client/python/lakerun"
    homes = dict(UNLISTED)
    found = {}
    for node in ast.parse((folder / "__init__.py").read_text()).body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lakerun."):
            homes |= {alias.name: node.module.removeprefix("lakerun.") for alias in node.names}
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            found["__all__"] = dict.fromkeys(ast.literal_eval(node.value), True)
    for name, module in homes.items():
        if node := _definitions(folder, module).get(name):
            found |= describe(name, _with_calls(node, folder) if name == "Lake" else node)
    for module in MODULES:
        for name, node in _definitions(folder, module).items():
            if f"{module}.{name}" not in INTERNAL:
                found |= describe(f"{module}.{name}", node)
    return found
