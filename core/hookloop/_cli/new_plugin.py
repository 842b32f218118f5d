"""`hookloop new-plugin`: a package that installs, and passes its test, as it is."""

import argparse
import keyword
import os
import re
import shutil
from importlib import metadata, resources
from pathlib import Path
from string import Template

from hookloop import __version__
from hookloop._config.problems import ConfigError, Problem
from hookloop._plugins.locate import PLUGIN_GROUP, distribution_of, installed

_FILES = {
    "pyproject.toml": "pyproject.toml.in",
    "README.md": "README.md.in",
    "$package/__init__.py": "plugin.py.in",
    "tests/test_$package.py": "test.py.in",
}
_TAKEN_IN_TEMPLATES = ("Any", "ClassVar", "Mapping", "Run", "TinyTask")


def new_plugin(argv: list[str]) -> None:
    """Write ./hookloop-NAME/, an installable plugin with options and a test."""
    parser = argparse.ArgumentParser("hookloop new-plugin", description=new_plugin.__doc__)
    parser.add_argument("name", metavar="NAME", help="what configs will call it, as in auto-clip")
    name = _free(parser.parse_args(argv).name.removeprefix("hookloop-"))
    cls = "".join(word.capitalize() for word in name.split("-"))
    words = {
        "name": name,
        "package": f"hookloop_{name}".replace("-", "_"),
        "cls": f"{cls}Plugin" if keyword.iskeyword(cls) or cls in _TAKEN_IN_TEMPLATES else cls,
        "version": __version__,
    }
    folder = Path(f"hookloop-{name}")
    if os.path.lexists(folder):
        raise ConfigError(f"{folder} exists. Choose another name, or move it away.")
    made = False
    try:
        folder.mkdir()
        made = True
        for target, source in _FILES.items():
            text = (resources.files("hookloop._cli") / "scaffold" / source).read_text("utf-8")
            path = folder / Template(target).substitute(words)
            path.parent.mkdir(exist_ok=True)
            path.write_text(Template(text).substitute(words), "utf-8")
    except OSError as error:
        if made:
            shutil.rmtree(folder)  # a leftover folder would block the next try
        raise ConfigError(f"cannot write {folder}: {error.strerror}.") from None
    print(f"Wrote {folder}. Next: pip install pytest -e ./{folder} && pytest {folder}")


def _free(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name):
        fix = "Use small letters, digits and hyphens, and start with a letter, as in auto-clip."
        raise ConfigError(Problem(f"'{name}' cannot name a plugin. {fix}"))
    if name in ("task", "core"):
        raise ConfigError(f"'{name}' is a reserved word. Choose another name.")
    owners = [distribution_of(e) for e in installed(PLUGIN_GROUP) if e.name.lower() == name]
    owners += [package.name for package in metadata.distributions(name=f"hookloop-{name}")]
    if owners:
        raise ConfigError(f"'{name}' is taken by {owners[0]}, which is installed. Choose another.")
    return name
