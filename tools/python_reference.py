"""Prints the manual's Python reference, from the package's docstrings. Run it as ./dev docs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PACKAGE = Path(__file__).parents[1] / "adapters/python"
FIRST = ["Checkpointer", "Reader", "Checkpoint", "CallbackList", "Callback"]
OUTSIDE_ALL = [  # They need torch or a trainer, so `stepkeep.__all__` leaves them out.
    "loader.ResumableLoader",
    "lightning.StepkeepCheckpoint",
    "lightning.load_from_checkpoint",
    "transformers.StepkeepTrainer",
]
HEADINGS = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}


def one_line(text: str) -> str:
    return " ".join(text.split())


def docstring(subject: Any) -> Iterator[str]:
    if subject.docstring is None:
        raise SystemExit(f"{subject.path} has no docstring")
    for section in subject.docstring.parse("google", returns_multiple_items=False, warnings=False):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in ("returns", "yields"):
            yield f"**{kind.title()}:** {one_line(section.value[0].description)}"
        else:
            yield f"**{HEADINGS[kind]}:**"
            yield "\n".join(
                f"- `{getattr(each, 'name', each.annotation)}`: {one_line(each.description)}"
                for each in section.value
            )


def signature(subject: Any) -> str:
    """With names and defaults. The docstring says what the types would."""
    words: list[str] = []
    for each in subject.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not any(word[0] == "*" for word in words):
            words.append("*")
        default = "" if stars or each.default is None else f"={each.default}"
        if each.name != "self":
            words.append(f"{stars}{each.name}{default}")
    return f"```text\n{subject.name}({', '.join(words)})\n```"


def is_for_users(member: Any) -> bool:
    """Hooks that only a trainer calls say so, or have no docstring."""
    text = member.docstring.value if member.docstring else "Called by "
    return not member.name.startswith("_") and not text.startswith("Called by ")


def entry(subject: Any, title: str) -> Iterator[str]:
    yield title
    init = subject.members.get("__init__")
    if subject.is_function or (init and init.lineno):
        yield signature(subject)
    yield from docstring(subject)
    for member in filter(is_for_users, subject.members.values()):
        yield from entry(member, f"### {subject.name}.{member.name}")


def reference() -> Iterator[str]:
    package: Any = griffe.load("stepkeep", search_paths=[PACKAGE], allow_inspection=False)
    errors = ["Error", *(name for name in package.exports if name.endswith("Error"))]
    others = [name for name in package.exports if name not in FIRST + errors]
    yield "# Python reference"
    yield "<!-- Made from the docstrings by ./dev docs. Change those, and not this file. -->"
    yield "## stepkeep"
    yield from docstring(package)
    for name in dict.fromkeys(FIRST + others + OUTSIDE_ALL + errors):
        level = "###" if name in errors and name != "Error" else "##"
        yield from entry(package[name], f"{level} {package[name].name}")
    yield "## stepkeep.migrate"
    yield from docstring(package["migrate"])


if __name__ == "__main__":
    print(*reference(), sep="\n\n")
