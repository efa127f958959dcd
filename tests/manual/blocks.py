"""The manual's code blocks, and what each asks of a test.

- A block whose first line is a comment with a file name is that file, on every page.
- `sh`, `console` and other `python` blocks run, in the page's order and in one folder.
- C and C++ blocks, and those with a line `# ...`, quote a sample or a test that runs.
- `text` and `json` show files or output. `<!-- not run: why -->` exempts the next block.
"""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
GENERATED = ROOT / "docs/reference/python.md"
PAGES = [
    page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]) if page != GENERATED
]
BLOCK = re.compile(
    r"^( *<!-- not run: .+? -->\n)? *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL
)
GAP = re.compile(r"^ *(?:#|//) \.\.\.$", re.MULTILINE)


@dataclass
class Block:
    language: str
    text: str

    @property
    def file_name(self):
        found = re.match(r"(?:#|//) (\w+\.(?:py|c))\n", self.text)
        return found and found[1]

    @property
    def is_quote(self):
        is_compiled = self.language in ("c", "cpp", "cmake")
        return not self.file_name and (is_compiled or bool(GAP.search(self.text)))

    @property
    def runs(self):
        return not self.file_name and not self.is_quote


def blocks_of(page):
    return [
        Block(language, textwrap.dedent(text))
        for exempt, language, text in BLOCK.findall(page.read_text())
        if not exempt and language not in ("text", "json")
    ]


def quotes(source, block):
    """Whether `source` has the block's pieces in their order, whatever the spacing."""
    pieces = ["".join(piece.split()) for piece in GAP.split(block.text)]
    return re.search(".*".join(map(re.escape, pieces)), "".join(source.split())) is not None


def pattern_for(line):
    """In printed output, numbers and spacing may vary, and `...` stands for anything."""
    parts = re.split(r"(\.\.\.|-?\d+(?:\.\d+)?|\s+)", line.strip())
    pattern = ""
    for index, part in enumerate(parts):
        if index % 2 == 0:
            pattern += re.escape(part)
        else:
            pattern += ".*" if part == "..." else r"\s+" if part.isspace() else r"-?[\d.]+"
    return pattern
