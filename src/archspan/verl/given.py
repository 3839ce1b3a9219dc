"""What a script set, with verl's defaults behind it."""

from archspan.errors import UserError, suggest
from archspan.types import JsonObject, JsonValue
from archspan.verl import keys
from archspan.verl.patterns import spellings

Native = JsonObject  # settings of ours, by dotted key
NO_LIMIT = 1_000_000_000


class Given:
    """Values are looked up by the patterns of `keys`, which are in `main_ppo`'s spelling."""

    def __init__(self, values: JsonObject) -> None:
        self.values = values
        self.defaults: JsonObject = {}  # where the entry point's are not main_ppo's
        self.written: dict[str, str] = {}  # where the entry point's keys are not main_ppo's
        self.server_pool = "trainer"  # the section whose nodes the servers use
        self.notes: list[str] = []

    def __contains__(self, pattern: str) -> bool:
        return any(self.values.get(name) is not None for name in spellings(pattern))

    def __getitem__(self, pattern: str) -> JsonValue:
        """The value under any of the pattern's spellings, or verl's default."""
        key = self._key(pattern)
        if key in self.values:
            return self.values[key]
        return self.defaults.get(key, getattr(keys.find(key), "default", None))

    def _key(self, pattern: str) -> str:
        names = spellings(pattern)
        return next((name for name in reversed(names) if name in self.values), names[0])

    def name(self, pattern: str) -> str:
        """The key as the script wrote it."""
        key = self._key(pattern)
        return self.written.get(key, key)

    def number(self, pattern: str) -> float:
        """0 if it is not set. An integer stays one."""
        if not isinstance(value := self[pattern], int | float | None) or isinstance(value, bool):
            raise UserError(f"{self.name(pattern)} is {value!r}. It must be a number.")
        return value or 0

    def count(self, pattern: str) -> int:
        if not isinstance(value := self[pattern], int) or isinstance(value, bool) or value < 1:
            raise UserError(f"{self.name(pattern)} is {value!r}. It must be a whole number, 1 or more.")
        return value

    def flag(self, pattern: str) -> bool:
        if not isinstance(value := self[pattern], int | None):
            raise UserError(f"{self.name(pattern)} is {value!r}. It must be True or False.")
        return bool(value)

    def choice[T](self, pattern: str, options: dict[str, T]) -> T:
        if (value := str(self[pattern])) not in options:
            raise UserError(f"{self.name(pattern)}={value} is not supported. {suggest(value, options)}")
        return options[value]

    def note_applied(self, pattern: str, where: str = "") -> None:
        """For a key that verl takes and then drops."""
        self.notes.append(
            f"verl ignores {self.name(pattern)}{where}, but it is applied here. Leave it out to train as verl does."
        )

    @property
    def response_length(self) -> int:
        limit = "~.rollout.response_length"
        return self.count(limit if limit in self else "data.max_response_length")
