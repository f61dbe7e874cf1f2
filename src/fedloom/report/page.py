"""``report.html``: one file that works offline."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure

from fedloom.experiment.results import Run
from fedloom.files import write_atomically
from fedloom.report import text


def write_report(folder: Path) -> Path:
    run = folder if isinstance(folder, Run) else Run(folder)
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    lines = [line for line in run.metrics if "accuracy" in line]
    for key in ("accuracy", "local_accuracy", "worst_class_accuracy"):
        values = [100 * line[key] for line in lines]
        axes.plot([line["round"] for line in lines], values, ".-", label=key.replace("_", " "))
    axes.set(xlabel="Round", ylabel="%")
    axes.legend(frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg")
    environment = Environment(loader=PackageLoader("fedloom.report"), autoescape=True)
    environment.filters.update(percent=text.percent, size=text.size)
    page = environment.get_template("run.html").render(
        summary=run.summary,
        outcome=text.outcome(run.summary),
        curve=base64.b64encode(picture.getvalue()).decode(),
        settings=(run.path / "experiment.toml").read_text(encoding="utf-8"),
    )
    write_atomically(run.path / "report.html", page)
    return run.path / "report.html"
