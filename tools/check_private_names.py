"""Fails if a trainer's adapter relies on a name that its table, `_names.py`, does not declare.

A table must have each name that its adapter patches, that begins with `_` and is not stepkeep's own,
or whose absence `hasattr` or a `getattr` default would hide. Names are compared without their holders.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ADAPTERS = ["lightning", "transformers"]
SHARED = "_trainers/__init__.py"
# The second argument of these is a name that they patch, or that they look for.
PATCHERS = {"swapped", "wrapped", "_wrap"}
PROBES = {"hasattr": 2, "getattr": 3}  # With the count of arguments at which they do not raise.
# The variables that hold a Checkpointer, whose private names are stepkeep's.
CHECKPOINTERS = {"checkpoints", "_checkpoints"}
# Accepted without a row, because no trainer defines them.
NOT_A_TRAINERS = {
    *("dataset", "persistent_workers", "sampler"),  # A program's loader need not be a DataLoader.
    *("consolidate_state_dict", "eval"),  # Only some optimizers have them.
    "tokenizer",  # Only some collators have it.
    *("_mask", "_orig"),  # The suffixes of torch's pruning.
    "_replace",  # A named tuple's.
    "LINKED_ID",  # stepkeep's mark on an optimizer.
}

Use = tuple[int, str]  # A line, and a name.


def is_private(name: str) -> bool:
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and not name.startswith("_stepkeep")


def last_word(node: ast.expr) -> str:
    """Returns `b` for the expressions `b` and `a.b`."""
    return ast.unparse(node).rpartition(".")[2]


def uses_in(node: ast.AST, in_trainer: bool = False) -> Iterator[Use]:
    """`in_trainer` says that `node` lies in a subclass of Trainer, which shares its names."""
    match node:
        case ast.ClassDef(bases=bases):
            in_trainer = any(last_word(base).endswith("Trainer") for base in bases)
        case ast.FunctionDef(name="_wrap"):
            return  # It passes on the name that its caller gave.
        case ast.FunctionDef(name=name) if in_trainer and is_private(name):
            yield node.lineno, name
        case ast.Attribute(value=holder, attr=name) if is_private(name):
            is_own = ast.unparse(holder) == "self" and not in_trainer
            if not is_own and last_word(holder) not in CHECKPOINTERS:
                yield node.lineno, name
        case ast.Constant(value=str(text)) if is_private(text):
            yield node.lineno, text
        case ast.ImportFrom(level=0, names=aliases):
            yield from ((node.lineno, each.name) for each in aliases if is_private(each.name))
        case ast.Call():
            yield from ((node.lineno, name) for name in names_given_to(node))
    for child in ast.iter_child_nodes(node):
        yield from uses_in(child, in_trainer)


def names_given_to(call: ast.Call) -> list[str]:
    """A name that is not a literal is returned as its source text, which no table has."""
    function = last_word(call.func)
    if function == "override":
        return [each.arg or ast.unparse(each) for each in call.keywords]
    if function in PATCHERS or PROBES.get(function) == len(call.args):
        name = call.args[1]
        return [str(name.value) if isinstance(name, ast.Constant) else ast.unparse(name)]
    return []


def declared_in(table: Path) -> set[str]:
    return {
        ast.literal_eval(name)
        for node in ast.walk(ast.parse(table.read_text()))
        if isinstance(node, ast.Call) and last_word(node.func) == "Names"
        for name in node.args[1:]
    }


def undeclared_uses(path: Path, declared: set[str]) -> list[Use]:
    uses = set(uses_in(ast.parse(path.read_text())))
    return sorted((line, name) for line, name in uses if name not in declared | NOT_A_TRAINERS)


def faults_in(package: Path) -> Iterator[str]:
    tables = {adapter: declared_in(package / adapter / "_names.py") for adapter in ADAPTERS}
    sources = sorted(path for path in package.rglob("*.py") if path.name != "_names.py")
    words = {word for path in sources for word in re.findall(r"\w+", path.read_text())}
    for adapter, declared in tables.items():
        for path in (each for each in sources if each.is_relative_to(package / adapter)):
            for line, name in undeclared_uses(path, declared):
                yield f"{path}:{line}: `{name}` is not declared in {adapter}/_names.py"
        for name in sorted(declared - words):
            yield f"{package / adapter / '_names.py'}: nothing uses `{name}`"
    for line, name in undeclared_uses(package / SHARED, set().union(*tables.values())):
        yield f"{package / SHARED}:{line}: `{name}` is not declared in any _names.py"


def main(root: Path) -> int:
    faults = list(faults_in(root / "adapters/python/stepkeep"))
    for fault in faults:
        print(fault)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else ".")))
