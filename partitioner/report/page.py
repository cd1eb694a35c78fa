"""The HTML report: one file that loads nothing, and builds its elements from data, not markup."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from string import Template

from partitioner.bundle.format import Plan


def render(plan: Plan, title: str) -> str:
    folder = resources.files("partitioner.report")
    page, style, script = (
        (folder / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    # With "<" escaped, no name can end the script element that holds the data.
    data = json.dumps({"title": title, "plan": plan.to_dict()}, separators=(",", ":")).replace(
        "<", "\\u003c"
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return Template(page).substitute(style=style, script=script, data=data, digest=digest)
