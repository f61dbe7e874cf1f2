"""How a result shows itself in a notebook."""

import html
from pathlib import Path


class Reported:
    """A folder whose ``report.html`` is displayed in a frame, apart from the notebook's styles."""

    path: Path

    def _repr_html_(self) -> str | None:
        if not (report := self.path / "report.html").is_file():
            return None
        page = html.escape(report.read_text(encoding="utf-8"))
        style = "width: 100%; height: 48rem; border: 1px solid #e5e7eb; background: #fff"
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{page}"></iframe>'
