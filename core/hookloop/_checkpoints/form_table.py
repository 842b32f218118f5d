"""Keeps the forms beside a stored state, so that the state itself is plain for every reader."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hookloop._checkpoints.class_names import find_class, name_of
from hookloop._checkpoints.forms import Form, Formed

logger = logging.getLogger("hookloop")

Path = Sequence[str | int]


class FormTable:
    """Owns the `forms` entries of a checkpoint, and which lost forms have been warned of.

    Each entry is a path into the state, and the form of what lies there. The rank's own part has
    a table of its own, because it is stored by itself.
    """

    def __init__(self, device: torch.device, *, speaks: bool) -> None:
        self._device = device
        self._speaks = speaks
        self._warned: set[tuple[Path, str]] = set()

    def set_aside(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `state` as plain tensors and JSON values, with its forms in a table."""
        shared = {key: part for key, part in state.items() if key != "rank"}
        return self._with_table(shared) | {"rank": self._with_table(state["rank"])}

    def put_back(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """`saved` as it was before `set_aside`. It is not changed."""
        state = self._without_table(saved)
        return state | ({"rank": self._without_table(state["rank"])} if "rank" in state else {})

    def _with_table(self, part: Mapping[str, Any]) -> dict[str, Any]:
        table: list[list[Any]] = []

        def plain(node: Any, path: tuple[str | int, ...]) -> Any:
            if isinstance(node, Formed):
                if node.form:
                    table.append([list(path), _change_classes(node.form, name_of)])
                if node.loss:
                    self._warn(path[:2], *node.loss)
                node = node.value
            if isinstance(node, Mapping):
                return {key: plain(item, (*path, key)) for key, item in node.items()}
            if isinstance(node, list):
                return [plain(item, (*path, index)) for index, item in enumerate(node)]
            return node

        stored: dict[str, Any] = plain(part, ())
        return stored | ({"forms": table} if table else {})

    def _warn(self, owner: Path, where: str, loss: str) -> None:
        if self._speaks and (owner, loss) not in self._warned:
            self._warned.add((owner, loss))
            logger.warning(
                "%s is %s. A resume gives it back in a plain type. Give the plain type in "
                "state_dict(), and make yours from it in load_state_dict().",
                where,
                loss,
            )

    def _without_table(self, part: Mapping[str, Any]) -> dict[str, Any]:
        find = functools.cache(self._find_class)
        forms = {tuple(path): _change_classes(form, find) for path, form in part.get("forms", ())}

        def formed(node: Any, path: tuple[str | int, ...]) -> Any:
            if isinstance(node, Mapping):
                node = {key: formed(item, (*path, key)) for key, item in node.items()}
            elif isinstance(node, list):
                node = [formed(item, (*path, index)) for index, item in enumerate(node)]
            if (form := forms.get(path)) is None:
                return node
            # What was on an accelerator goes to this launch's device, whichever that is.
            return Formed(node, form | {"device": str(self._device)} if "device" in form else form)

        return {key: formed(item, (key,)) for key, item in part.items() if key != "forms"}

    def _find_class(self, name: str) -> type | None:
        if (cls := find_class(name)) is None and self._speaks:
            logger.warning(
                "the checkpoint holds a %s, which comes back in a plain type because this program "
                "has no such class yet. Import or define it before training starts.",
                name,
            )
        return cls


def _change_classes(form: Form, change: Callable[[Any], Any]) -> Form:
    """Turns a form's classes into their names, or back. One that becomes None is left out."""
    changed = {key: fact for key, fact in form.items() if key != "class"}
    if "class" in form and (cls := change(form["class"])):
        changed["class"] = cls
    if "keys" in form:
        changed["keys"] = {key: cls for key, old in form["keys"].items() if (cls := change(old))}
    return changed
