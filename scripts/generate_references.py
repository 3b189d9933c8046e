"""Writes the tables of docs/settings.md from the schema, and of docs/metrics.md from running daemons."""

import re
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from kvrouterd.cli.cluster import Cluster
from kvrouterd.serving.settings.fields import settings_of
from kvrouterd.serving.settings.schema import SCHEMAS

DOCS = Path(__file__).parent.parent / "docs"
MARK = "<!-- `make references` writes the rest of this page. -->\n"


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return f"\n## {title}\n\n" + "".join(
        "| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines
    )


def settings_tables():
    rows = {role: [setting_row(each) for each in settings_of(schema)] for role, schema in SCHEMAS.items()}
    shared = [row for row in rows["node"] if all(row in own for own in rows.values())]
    sections = {"Every daemon": shared} | {
        role.title(): [row for row in own if row not in shared] for role, own in rows.items()
    }
    return "".join(table(title, ["flag", "default", "meaning"], own) for title, own in sections.items())


def setting_row(each):
    meaning = re.sub(r"(?<!\S)(--[a-z-]+|/[a-z]+)", r"`\1`", each.meaning)
    return [
        "`" + f"--{each.name} {each.kind.metavar}".strip() + "`",
        f"`{each.default_text}`" if each.default_text else "",
        meaning + (" Repeatable." if each.kind.gather and each.name != "disk-pool" else ""),
    ]


def metrics_tables():
    with Cluster() as cluster:
        daemons = {"Node": cluster.node(1 << 20, None), "Router": cluster.router()}
        daemons["Gateway"] = cluster.gateway(daemons["Router"])
        cluster.wait_ready()
        return "".join(
            table(role, ["metric", "type", "labels", "meaning"], sorted(metric_rows(daemon.get("/metrics"))))
            for role, daemon in daemons.items()
        )


def metric_rows(exposition):
    for family in text_string_to_metric_families(exposition):
        if not family.name.startswith("kvrouterd_") or family.name == "kvrouterd_build_info":
            continue
        values = {}
        for sample in family.samples:
            for label in sample.labels.keys() - {"le"}:
                values.setdefault(label, {})[sample.labels[label]] = None
        labels = "; ".join(f"`{label}`: {', '.join(values[label])}" for label in sorted(values))
        name = family.name + ("_total" if family.type == "counter" else "")
        yield [f"`{name}`", family.type, labels, family.documentation]


def pages():
    for name, tables in (("settings.md", settings_tables), ("metrics.md", metrics_tables)):
        yield DOCS / name, (DOCS / name).read_text().partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
