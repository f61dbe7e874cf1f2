"""The reference pages are those that the code gives, and they explain every name."""

import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tools"))
import reference


def test_the_pages_are_up_to_date_and_every_key_and_option_has_a_meaning():
    for page, text in reference.pages().items():
        assert page.read_text(encoding="utf-8") == text, "Run python tools/reference.py"
        if page.name != "python.md":
            assert re.findall(r"^\| (\S+).*\|  \|$", text, re.MULTILINE) == []
