"""Runs the code on a page of the docs, as a reader would."""

import re
import shlex
from pathlib import Path

from hookloop._cli.main import main
from support import ROOT


def follow(page):
    """Saves each block that opens with a file's name, and runs the Python and hookloop commands.

    Returns the Python blocks' variables.
    """
    scope = {"__name__": "page"}
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    for language, code in blocks:
        if named := re.match(r"# ([\w/.-]+\.\w+)\n", code):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(compile(code, page, "exec"), scope)
        elif language == "sh":
            for line in code.splitlines():
                if line.startswith("hookloop "):
                    assert main(shlex.split(line, comments=True)[1:]) == 0, line
    return scope
