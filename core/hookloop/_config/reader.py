"""Reads YAML into a tree.

The tree is built from the parser's events. PyYAML's constructors never run, so no tag can build
an object and no scalar gets a type before its field is known.
"""

import json
import os
import re
from pathlib import Path

import attrs
import yaml

from hookloop._config.parser import IndentedByTabError, parse
from hookloop._config.problems import ConfigError, Place, Problem, Problems
from hookloop._config.tree import MAX_DEPTH, Node, Text, shorten

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000

_SIZE_LIMIT = f"{MAX_BYTES // 1024} KiB. Keep data in files of its own."
_TAB = "a tab stands where YAML needs spaces. Replace it with spaces."
_HARMLESS_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")
}
# In `{dir: ${OUT}}` YAML would take the variable's braces for its own. While the text is parsed,
# characters that Unicode reserves for such use stand in for them.
_VARIABLE = re.compile(r"\$\{\w+(?::-[^{}\n]*)?\}")
_HIDE = str.maketrans("{}[],?", "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5")
_REVEAL = {hidden: shown for shown, hidden in _HIDE.items()}
# Copied from a web page, these look like YAML's spaces but become part of a key or a value.
_ODD_SPACE = re.compile(r"(?:^-?|:)([{0}])|([{0}])$".format("\xa0\u2000-\u200b\u202f\u3000"))
_FOREIGN_COMMENT = re.compile(r"^[ \t]*(//|/\*)", re.MULTILINE)


def read_file(path: Path, problems: Problems) -> Node:
    """Mistakes that leave the rest readable go to `problems`; the others are raised."""
    # A pipe, as from `<(make_config)`, has no folder. Opening one must not wait for a writer.
    place = Place(str(path), base=path.absolute().parent if os.path.isfile(path) else Path.cwd())
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError(Problem(f"is larger than {_SIZE_LIMIT}", place))
    if not data and path.is_fifo():
        raise ConfigError(Problem("is a pipe that nothing was written to. Name a file.", place))
    return _Builder(_decode(data, place), place, problems).document()


def read_value(text: str, key: str, place: Place, problems: Problems) -> Node:
    """A value from the command line: YAML if it opens with a bracket or quote, else as it is."""
    if len(text) > MAX_BYTES:
        raise ConfigError(Problem(f"is longer than {_SIZE_LIMIT}", place, key))
    if text.startswith(("[", "{", "'", '"')):
        return _Builder(text, place, problems, key).document()
    return Node(Text(text), place)


def _decode(data: bytes, place: Place) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # YAML has the same encodings as JSON
    except UnicodeDecodeError as error:
        place = attrs.evolve(place, line=data.count(b"\n", 0, error.start) + 1)
        message = f"byte 0x{data[error.start]:02x} is not valid text. Save the file as UTF-8."
        raise ConfigError(Problem(message, place)) from None


class _Builder:
    """Owns the reading of one text: its events, its anchors, and its size against the limits."""

    def __init__(self, text: str, place: Place, problems: Problems, key: str = "") -> None:
        """`key` is that of a value from the command line, which has no line to be known by."""
        self._text = _VARIABLE.sub(lambda match: match[0].translate(_HIDE), text)
        self._events = parse(self._text)
        self._origin = place
        self._key = key
        self._problems = problems
        self._anchors: dict[str, Node] = {}
        self._values = self._characters = 0

    def document(self) -> Node:
        found = Node(Text(""), self._place(0))
        try:
            for event in self._events:
                if isinstance(event, yaml.NodeEvent):
                    node = self._node(event, (self._key,) if self._key else ())
                    if not found.is_null and not node.is_null:
                        raise node.error("a second YAML document starts here. Remove the '---'.")
                    found = found if node.is_null else node
        except IndentedByTabError as error:
            raise ConfigError(Problem(_TAB, self._place(error.line), self._key)) from None
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            place = self._place(self._text.count("\n", 0, error.position))
            message = f"character U+{error.character:04X} is not allowed in YAML. Remove it."
            raise ConfigError(Problem(message, place, self._key)) from None
        except (ValueError, OverflowError) as error:  # PyYAML lets chr() and int() fail
            escape = re.search(r"\\U(?!000|0010)", self._text)
            place = self._place(self._text.count("\n", 0, escape.start() if escape else 0))
            message = f"not valid YAML: {error}. Put text with backslashes in single quotes."
            raise ConfigError(Problem(message, place, self._key)) from None
        return found

    def _place(self, index: int) -> Place:
        return attrs.evolve(self._origin, line=None if self._key else index + 1)

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> ConfigError:
        mark, start = error.problem_mark, error.context_mark
        assert mark is not None
        line = self._text[mark.index - mark.column :].partition("\n")[0]
        in_brackets_or_quotes = re.search("flow|quoted", error.context or "")
        if re.match(" *\t", line) and not in_brackets_or_quotes:
            message = _TAB
        elif line.startswith("```"):
            message = "a Markdown code fence is no YAML. Remove the lines with ```."
        else:
            message = f"not valid YAML: {error.problem}"
            if start is not None and start.line != mark.line:
                message += f" ({error.context} that starts on line {start.line + 1})"
            message += ". Check the indentation and brackets, and quote text with symbols in it."
            # YAML takes such a comment for text, and only fails on a later line.
            if comment := _FOREIGN_COMMENT.search(self._text, 0, mark.index + 2):
                number = self._text.count("\n", 0, comment.start()) + 1
                message += f" Line {number} starts with {comment[1]}, but a comment starts with #."
        return ConfigError(Problem(message, self._place(mark.line), self._key))

    def _node(self, event: yaml.Event, path: tuple[str, ...]) -> Node:
        assert isinstance(event, yaml.NodeEvent)
        assert event.start_mark is not None
        node = Node(None, self._place(event.start_mark.line), ".".join(path))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise node.error(
                    f"*{event.anchor} refers to no anchor that is complete by this line. "
                    "If it is text, put it in quotes."
                )
            self._count(self._anchors[event.anchor], len(path), node)
            return self._anchors[event.anchor]

        tag = getattr(event, "tag", None)
        if tag not in _HARMLESS_TAGS:
            shown = str(tag).replace("tag:yaml.org,2002:", "!!")
            message = f"the tag {shown} is not supported. Name a class with 'use', or quote text."
            self._problems.add(node.error(message))
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.style is not None or str(tag).endswith(":str")
            if not quoted and (odd := _ODD_SPACE.search(event.value)):
                code = f"U+{ord(odd[1] or odd[2]):04X}"
                message = f"a no-break or other special space ({code}) is here. Type a plain one."
                raise ConfigError(Problem(message, node.place, self._key))
            node = node.holding(Text(event.value.translate(_REVEAL), quoted))
        self._count(node, len(path), node)
        if isinstance(event, yaml.SequenceStartEvent):
            node = node.holding(self._items(path))
        elif isinstance(event, yaml.MappingStartEvent):
            node = node.holding(self._entries(path))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _count(self, node: Node, depth: int, blame: Node) -> None:
        """Charges `node` to the limits at its full size, which is what stops an alias bomb."""
        self._values += 1
        if self._values > MAX_VALUES:
            message = f"holds more than {MAX_VALUES:,} values, with aliases expanded. Shorten it."
            raise ConfigError(Problem(message, blame.place))
        self._characters += len(node.value.text) if isinstance(node.value, Text) else 0
        self._characters += sum(map(len, node.value)) if isinstance(node.value, dict) else 0
        if self._characters > MAX_BYTES:
            raise ConfigError(Problem(f"its aliases expand to over {_SIZE_LIMIT}", blame.place))
        if depth > MAX_DEPTH:
            message = f"is nested more than {MAX_DEPTH} levels deep. Flatten it."
            raise ConfigError(Problem(message, blame.place))
        if isinstance(node.value, dict | list):
            for child in node.value.values() if isinstance(node.value, dict) else node.value:
                self._count(child, depth + 1, blame)

    def _items(self, path: tuple[str, ...]) -> list[Node]:
        items: list[Node] = []
        tight: list[int] = []  # the items that follow a bare comma between two digits
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            item = self._node(event, (*path, str(len(items))))
            if items and items[-1].word and self._is_split_number(event, item.word or ""):
                tight.append(len(items))
            items.append(item)
        # `[1,2]` is two numbers, but `[0,9, 0,99]` and `[1,000]` have commas inside numbers.
        spaced = len(tight) < len(items) - 1
        for index in reversed(tight):
            left, right = items[index - 1 : index + 1]
            if re.match(r"0[0-9]", right.value.text) or (spaced and left.word in ("0", "-0")):
                items[index - 1 : index + 1] = [_rejoined(left, right)]
        return items

    def _entries(self, path: tuple[str, ...]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, (*path, "?"))
            if not isinstance(key.value, Text):
                raise key.error(f"a key must be a name, not {key.describe()}.")
            name = key.value.text
            inner = (*path, shorten(name))
            value = self._node(next(self._events), inner)
            # An entry is reported at its key: a block's value starts on the line below.
            entry = Node(value.value, key.place, ".".join(inner))
            if key.word == "<<":
                for source in entry.value if isinstance(entry.value, list) else [entry]:
                    merged |= {k: v for k, v in source.entries().items() if k not in merged}
            elif own and value.word == "" and self._is_split_number(event, name):
                # `{lr: 0,5}` parses as two entries. Rejoined, it gets the decimal comma's message.
                last, before = own.popitem()
                own[last] = _rejoined(before, key)
            elif name in own:
                first = own[name].place.line
                where = f", on lines {first} and {entry.place.line}" if first else ""
                self._problems.add(entry.error(f"is given twice{where}. Keep one."))
            else:
                own[name] = entry
        return merged | own

    def _is_split_number(self, key: yaml.Event, name: str) -> bool:
        assert key.start_mark is not None
        start = key.start_mark.index
        return bool(re.match(r"\d,\d", self._text[max(start - 2, 0) : start] + name))


def _rejoined(left: Node, right: Node) -> Node:
    text = left.value.text if isinstance(left.value, Text) else left.describe()
    return left.holding(Text(f"{text},{right.value.text}"))
