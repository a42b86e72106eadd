"""Writes the table of operators in docs/operator-table.md from the rules themselves."""

import re
from pathlib import Path

from paddle_dtensor_ext.layout.rules import RULES, catalog
from paddle_dtensor_ext.layout.rules.pointwise import UPDATES
from paddle_dtensor_ext.ops.gate import DECOMPOSITIONS
from paddle_dtensor_ext.static.operators.gate import TRUSTED

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operator-table.md"
FAMILIES = {
    "pointwise": "Rule: element by element",
    "reductions": "Rule: along dims",
    "shapes": "Rule: rearranging",
    "contractions": "Rule: products and convolutions",
    "fused": "Rule, or other operators: GPU kernels",
    "indexing": "Rule: indexing",
    "summaries": "Across a split dim, by each rank's summary",
    "lookups": "Across split rows",
    "losses": "Across split classes",
    "composites": "Done with other operators where a split needs it",
    "optimizing": "Tensor by tensor",
    "random_ops": "Random, by global index",
}


def table():
    rows = {title: [] for title in FAMILIES.values()}
    functions = [*RULES.items(), *((name, each.run) for name, each in DECOMPOSITIONS.items())]
    for name, function in functions:
        if name not in UPDATES and not name.startswith("legacy."):
            rows[FAMILIES[function.__module__.rpartition(".")[2]]].append(name)
    rows["Rule: optimizers' updates"] = UPDATES
    rows["Random, gathered and drawn from one seed"] = catalog.RANDOM - DECOMPOSITIONS.keys() - RULES.keys()
    rows["Paddle's rule, on even shards"] = catalog.FUSED - RULES.keys()
    rows["Paddle's rule in a program, on even shards"] = TRUSTED | catalog.FUSED
    lines = ["| Route | Operators |", "|---|---|"]
    for title, names in rows.items():
        lines.append(
            f"| {title} | {' '.join(f'`{name}`' for name in sorted(set(names)) if name[0] != '_')} |"
        )
    return "\n".join(lines) + "\n"


def updated_page():
    return re.sub(r"(?m)^\| Route \| Operators \|\n(\|.*\n)*", lambda _: table(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(updated_page())
