"""How do I repeat this?"""

import pandas as pd

from workbench.analysis.frame import record_of
from workbench.analysis.options import ReportOptions
from workbench.analysis.wording import counted, listing
from workbench.reporting.commands import report_command, run_command
from workbench.reporting.markup import Parts, table_html, tag


def repeat(runs: pd.DataFrame, options: ReportOptions) -> Parts:
    records = [record_of(row) for row in runs.itertuples()]
    dates = " to ".join(dict.fromkeys(runs.measured_at.str[:10].agg(["min", "max"])))
    yield tag("p", f"It was measured on {dates}. To measure it again, and judge by the same limits:")
    in_order = sorted(records, key=lambda record: record.measured_at)
    commands = dict.fromkeys(run_command(record.command, options) for record in in_order)
    yield from (tag("pre", command) for command in commands)
    yield tag("p", "A folder that holds these rows already is resumed. Give a new --out to time them anew.", "note")
    if any("<Model " in command for command in commands):
        yield tag("p", "A <Model> is a Python object. Pass it to wb.sweep, with these flags as arguments.", "note")
    yield tag("p", "To get this verdict from the stored records, measuring nothing:")
    yield tag("pre", report_command(runs, options))
    for host in {record.host.model_dump_json(): record.host for record in records}.values():
        cpu = f"{host.cpu.name} ({', '.join(host.cpu.features) or host.cpu.architecture})"
        threads = listing(counted(count, "thread") for count in sorted(set(runs.threads[runs.host == host.name])))
        machine = f"{cpu}, {counted(host.cores, 'usable core')}, {host.memory_gb:g} GB, {host.system}"
        yield tag("p", f"{host.name}, with {threads}: {machine}.")
        yield tag("p", ", ".join(f"{name} {version}" for name, version in host.versions.items()), "note")
    if len(models := runs[runs.artifact_sha256 != ""].drop_duplicates(["model", "weights"])):
        sizes = [f"{row.height:.0f} × {row.width:.0f}" for row in models.itertuples()]
        cells = models[["model", "family", "licence", "weights"]].assign(input=sizes)
        yield table_html(cells.rename(columns=str.capitalize))
