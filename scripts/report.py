"""Rewrite the manual's tables of figures and its charts from `docs/results.json`: `python -m scripts.report`."""

import json
import re

from matplotlib import pyplot

from scripts import corpora
from scripts.benchmark import MODULES, RESULTS_PATH
from scripts.benchmarks.scaling import sort_by_key
from scripts.benchmarks.sets import XZ
from scripts.benchmarks.wheels import VERSIONS, format_megabytes
from scripts.measurement import Results

DOCS = RESULTS_PATH.parent


def draw_wheels(results: Results) -> None:
    figure, axes = pyplot.subplots(figsize=(8, 4.8), layout="constrained")
    bars = {
        "packed": ("multidiff pack", "#0b6bcb"),
        "size_mode": ("--compress-mode=size", "#555555"),
        "xz": ("xz -9, which pip cannot install", "#999999"),
        "one_gpu": ("all GPUs but H100 dropped", "#e0b080"),
    }
    wheels = {name: results[f"wheel-{name}"] for name in VERSIONS}
    for index, (key, (label, color)) in enumerate(bars.items()):
        ratios = [100 * wheel[key] / wheel["original"] for wheel in wheels.values()]
        bar_container = axes.barh(
            [row + 0.2 * index for row in range(len(ratios))], ratios, 0.2, color=color, label=label
        )
        axes.bar_label(
            bar_container, [f"{format_megabytes(wheel[key])} MB" for wheel in wheels.values()], padding=2, fontsize=7
        )
    names = [f"{name}\n{format_megabytes(wheel['original'])} MB" for name, wheel in wheels.items()]
    axes.set_yticks([row + 0.3 for row in range(len(names))], names)
    axes.invert_yaxis()
    axes.set(xlabel="download, in % of the published wheel", xlim=(0, 109))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(DOCS / "wheels.png", dpi=100)


def draw_sizes(results: Results) -> None:
    figure, axes = pyplot.subplots(figsize=(8, 8), layout="constrained")
    colors = {"multidiff --best": "#073f78", "multidiff": "#0b6bcb", XZ: "#555555", "solid zstd -19 --long": "#999999"}
    sets = [results[name]["tools"] | {"multidiff --best": results[f"best-{name}"]} for name in corpora.SETS]
    for index, (tool, color) in enumerate(colors.items()):
        ratios = [tools[tool]["size"] / tools[XZ]["size"] for tools in sets]
        bars = axes.barh([row + 0.2 * index for row in range(len(ratios))], ratios, 0.2, color=color, label=tool)
        if tool.startswith("multidiff"):
            axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=2, fontsize=7)
    axes.set_yticks([row + 0.3 for row in range(len(corpora.SETS))], corpora.SETS)
    axes.invert_yaxis()
    axes.set_xlabel("size, with solid xz -9e as 1")
    figure.legend(loc="outside upper center", ncols=len(colors), frameon=False)
    figure.savefig(DOCS / "sizes.png", dpi=100)


def draw_member_size(results: Results) -> None:
    figure, axes = pyplot.subplots(figsize=(6, 3.5), layout="constrained")
    sizes, rows = zip(*sort_by_key(results["member-size"]), strict=True)
    for tool, label, color in (("zstd", "solid zstd -3 --long=27", "#999999"), ("multidiff", "multidiff", "#0b6bcb")):
        axes.loglog(sizes, [100 * row[tool] for row in rows], "o-", color=color, label=label)
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    axes.set_yticks([1, 10, 100], ["1%", "10%", "100%"])
    axes.set(xlabel="member size, MiB", ylabel="cost of one more target, 1% changed")
    axes.legend(frameon=False)
    figure.savefig(DOCS / "member-size.png", dpi=100)


def main() -> None:
    results = json.loads(RESULTS_PATH.read_text())
    tables = {marker: text for module in MODULES for marker, text in module.format_tables(results).items()}
    tables["machine"] = f"Measured on {results['machine']}."
    pattern = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)
    for page in (DOCS / "benchmarks.md", DOCS.parent / "README.md"):
        page.write_text(
            pattern.sub(lambda match: f"<!-- {match[1]} -->\n{tables[match[1]]}\n<!-- end -->", page.read_text())
        )
    draw_wheels(results)
    draw_sizes(results)
    draw_member_size(results)


if __name__ == "__main__":
    main()
