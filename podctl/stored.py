"""The versioned JSON files in the state folder. `home` must not import these, since pydantic loads slowly."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel

from podctl.home import DamagedFile, write_private
from trainer.spec.errors import WorkError
from trainer.spec.stored import check_version


class Stored(BaseModel):
    """A file format. Raise `VERSION` and migrate in `load` when an old file would be misread."""

    VERSION: ClassVar[int] = 1
    RELEASED: ClassVar[tuple[int, ...]] = ()  # the earlier versions that still open
    FIX: ClassVar[str] = "Restore it, or move it away to forget it."

    def encode(self) -> bytes:
        return json.dumps({"version": self.VERSION, **self.model_dump(mode="json")}, indent=1).encode()

    def save(self, path: Path) -> None:
        write_private(path, self.encode())

    @classmethod
    def decode(cls, content: bytes, place: Path | str) -> Self:
        try:
            fields = json.loads(content)
            check_version(fields["version"], cls.VERSION, str(place), released=cls.RELEASED, error=WorkError)
            if (stored := cls.model_validate(fields)).is_valid():
                return stored
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        except WorkError as error:
            if fields["version"] > cls.VERSION:
                raise
            # No upgrade will open it, so commands go on without it as they do after damage.
            raise DamagedFile(place, error.hint, error.message) from None
        raise DamagedFile(place, cls.FIX)

    def is_valid(self) -> bool:
        """Subclasses override this to check more than the types of their fields."""
        return True

    @classmethod
    def load_or_warn(cls, path: Path) -> Self | None:
        """Load an optional file. Warn and return None if it is damaged."""
        try:
            return cls.load(path)
        except DamagedFile as damage:
            damage.warn()
            return None

    @classmethod
    def load(cls, path: Path) -> Self | None:
        try:
            return cls.decode(path.read_bytes(), path)
        except (FileNotFoundError, NotADirectoryError):
            return None
