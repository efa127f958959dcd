"""The figures as two Markdown tables and a chart."""

from math import isnan
from statistics import median

from contenders import (
    PEERS,
    DcpAsyncSave,
    SafetensorsWithSha256,
    Stepkeep,
    StepkeepOverlap,
    StepkeepPython,
    StepkeepPythonOverlap,
    StepkeepSync,
    TorchSave,
)
from limits import COPY, DISK

MIB = 1 << 20
SCALING = "scaling"
FAST_DISK = 5e9  # Bytes a second, from which the snapshot's copy is much of a save's time.


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


class Report:
    """`samples[row][figure]` lists what each round measured. `ratios` are the features'."""

    def __init__(self, samples, state_bytes, ratios=()):
        self.samples, self.state_bytes, self.ratios = samples, state_bytes, ratios
        self.rows = [row for row in samples if row != SCALING]

    def median(self, row, figure):
        values = self.samples.get(row, {}).get(figure)
        return median(values) if values else float("nan")

    def cell(self, row, figure):
        values = self.samples[row].get(figure)
        if not values:
            return ""
        if figure.endswith("memory"):
            return f"{max(median(values), 0) / MIB:.0f}"
        digits = 3 if median(values) < 0.3 else 2
        return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"

    def figures(self):
        columns = {
            "stall": "Stall, s",
            "durable": "Until durable, s",
            "processor": "Processor, s",
            "restore": "Restore, s",
            "save memory": "Save, MiB",
            "restore memory": "Restore, MiB",
        }
        rows = [[row, *(self.cell(row, figure) for figure in columns)] for row in self.rows]
        details = [
            f"{row}, {title}: {self.cell(row, figure)} s"
            for figure, title in [("early stall", "stall at step 1"), ("added", "added to a loop")]
            for row in self.rows
            if self.cell(row, figure)
        ]
        return "\n".join([table(["", *columns.values()], rows), "", *details])

    def python_gpu_targets(self):
        """Each target's name, its figure and the most that it may be."""
        of = self.median
        delay = of(StepkeepPythonOverlap.name, "delay") / of(COPY, "stall")
        return [("A GPU step's delay, Python `overlap` / copy", delay, 0.1)] + [
            (
                f"Added to the loop, Python `{kind.mode}` / `async_save`",
                of(kind.name, "added") / of(DcpAsyncSave.name, "added"),
                0.5,
            )
            for kind in (StepkeepPython, StepkeepPythonOverlap)
        ]

    def feature_targets(self):
        for name in dict.fromkeys(each.name for each in self.ratios):
            _, ours, other, most = zip(
                *(each for each in self.ratios if each.name == name), strict=True
            )
            yield name, median(ours) / median(other), most[0]

    def targets(self):
        of = self.median
        ours, sync, rival = Stepkeep.name, StepkeepSync.name, of(DcpAsyncSave.name, "stall")
        peers = [peer.name for peer in PEERS if peer.name in self.samples] or [None]
        fastest = min(of(peer, "restore") for peer in peers)
        early = [of(row, "early stall") for row in (ours, DcpAsyncSave.name)]
        added = [of(row, "added") for row in (ours, DcpAsyncSave.name)]
        stall, first = of(ours, "stall"), of(ours, "first stall")
        durable, restore = of(ours, "durable"), of(ours, "restore")
        python = of(StepkeepPython.name, "stall") - of(StepkeepPython.name, "state_dict")
        delay = of(StepkeepOverlap.name, "delay")
        disk = of(DISK, "durable")
        most_durable = 1.4 if self.state_bytes / disk >= FAST_DISK else 1.1
        checks = [
            ("Stall, `async` / warm copy", stall / of(COPY, "stall"), 1.25),
            ("The same, first save", first / of(COPY, "stall"), 1.25),
            ("Stall of a save at step 1 / `async_save`'s", early[0] / early[1], 0.5),
            ("The same, a step later", first / of(DcpAsyncSave.name, "first stall"), 0.5),
            ("Stall, `overlap` / `async_save`", of(StepkeepOverlap.name, "stall") / rival, 0.05),
            ("A GPU step's delay, `overlap` / copy", delay / of(COPY, "stall"), 0.1),
            ("Time that a save adds to the loop / `async_save`'s", added[0] / added[1], 0.5),
            *self.python_gpu_targets(),
            ("Stall, Python less its `state_dict` / C++", python / stall, 1.1),
            (
                "Processor time / `torch.save` and fsync",
                of(ours, "processor") / of(TorchSave.name, "processor"),
                0.5,
            ),
            ("Until durable / the disk's limit", durable / disk, most_durable),
            (
                "Restore / safetensors + SHA-256",
                restore / of(SafetensorsWithSha256.name, "restore"),
                0.7,
            ),
            ("Restore / fastest peer, unverified", restore / fastest, 0.75),
            (
                "Restore / the disk's read and a warm copy",
                restore / (of(DISK, "restore") + of(COPY, "stall")),
                1.1,
            ),
            ("Bytes read for one tensor / its size", of(SCALING, "partial read"), 2),
            (
                "Resume of 20,000 parameters / torch's load",
                of(SCALING, "resume") / of(SCALING, "torch load"),
                0.5,
            ),
            (
                "MiB beyond one snapshot, `async`",
                (of(ours, "save memory") - self.state_bytes) / MIB,
                64,
            ),
            ("MiB, `sync`", of(sync, "save memory") / MIB, 128),
            ("MiB, restore", of(sync, "restore memory") / MIB, 128),
            ("Microseconds, a step that saves nothing", of(SCALING, "idle step") * 1e6, 1),
            (
                "Time for 10 times the bytes",
                of(SCALING, "many bytes") / of(SCALING, "few bytes"),
                11,
            ),
            (
                "Time for 10 times the tensors",
                of(SCALING, "many tensors") / of(SCALING, "few tensors"),
                11,
            ),
        ]
        rows = [
            [name, f"{value:.3g}", f"{target:g}", "yes" if value <= target else "**no**"]
            for name, value, target in [*checks, *self.feature_targets()]
            if not isnan(value)
        ]
        return table(["Figure", "Measured", "At most", "Met"], rows)

    def chart(self):
        """An SVG with a panel of bars for each of the three times."""
        rows = [row for row in self.rows if not row.startswith("limit")]
        panels = {"stall": "Stall", "durable": "Until durable", "restore": "Restore, cold cache"}
        left, panel, line = 200, 230, 22
        parts = ['<rect width="100%" height="100%" fill="white"/>']
        for index, row in enumerate(rows):
            parts.append(
                f'<text x="{left - 10}" y="{48 + index * line}" text-anchor="end">{row}</text>'
            )
        for column, (figure, title) in enumerate(panels.items()):
            x = left + column * panel
            scale = (panel - 55) / max(self.median(row, figure) for row in rows)
            parts.append(f'<text x="{x}" y="20" font-weight="bold">{title}, s</text>')
            for index, row in enumerate(rows):
                value, y = self.median(row, figure), 35 + index * line
                width = max(value * scale, 1)
                colour = "#1668b8" if row.startswith("stepkeep") else "#a9b0b8"
                parts.append(
                    f'<rect x="{x}" y="{y}" width="{width:.0f}" height="16" fill="{colour}"/>'
                )
                parts.append(
                    f'<text x="{x + width + 5:.0f}" y="{y + 13}">{value:.{3 if value < 0.1 else 2}f}</text>'
                )
        size = f'width="{left + 3 * panel}" height="{45 + len(rows) * line}"'
        opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
        return "\n".join([opening, *parts, "</svg>\n"])
