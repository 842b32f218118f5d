"""Tells whether the folder at `run.dir` is still the one that this launch took."""

from pathlib import Path

import attrs

from hookloop._config.problems import ConfigError

CLAIM_FILE = ".launch"


@attrs.frozen
class Claim:
    """Owns the random token that a launch has left in its run folder.

    The lock cannot tell: it stays with a folder that is moved or deleted, and some file systems
    have none. The token is gone from the path in the first two cases, and replaced in the third.
    """

    folder: Path
    token: bytes

    def holds(self) -> bool:
        try:
            with open(f"{self.folder}/{CLAIM_FILE}", "rb", buffering=0) as file:
                return file.read(len(self.token)) == self.token
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # A passing fault of the file system says nothing about the folder.
            return True

    def require(self) -> None:
        if not self.holds():
            raise self.loss()

    def loss(self) -> ConfigError:
        is_taken = (self.folder / CLAIM_FILE).exists()
        what = "belongs to another job now" if is_taken else "was moved or deleted"
        return ConfigError(
            f"run.dir: {self.folder} {what}, so this job has stopped and writes nothing more. If "
            "its folder was moved, `hookloop train NEW_PLACE` carries on from the last checkpoint."
        )
