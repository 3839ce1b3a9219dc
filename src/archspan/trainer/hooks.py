"""The user's code that runs in the controller: callbacks, a filter and a sampler, and their state."""

import inspect
import traceback
from pathlib import Path
from typing import Any

from archspan.config.schema import RunConfig
from archspan.errors import RunError, UserError, suggest
from archspan.files import find_function
from archspan.python_values import LocalValue, name_of
from archspan.trainer import console
from archspan.trainer.json_state import from_json, to_json
from archspan.types import JsonObject

ON_STEP, ON_VALIDATION, ON_SAVE = EVENTS = ("on_step", "on_validation", "on_save")


class Hook:
    """A function or an object. A class stands for an instance that is made without arguments."""

    def __init__(self, spec: str, key: str, default_name: str) -> None:
        found: Any = find_function(spec, {}, key, default_name, accepts=lambda value: True)
        self.own_name = name_of(found).rpartition(":")[2]
        # Its state is kept under this name, which does not depend on where it is defined.
        self.name = f"{key} {self.own_name}"
        try:
            self.value = found() if inspect.isclass(found) else found
        except Exception as error:  # the user's constructor can raise anything
            hint = "an instance" if isinstance(spec, LocalValue) else f"an instance in {Path(spec).name}"
            raise UserError(
                f"{self.name}() failed: {type(error).__name__}: {error}. If it needs arguments, give {hint}."
            ) from error
        if self.has("state_dict") != self.has("load_state_dict"):
            raise UserError(f"{self.name} needs both state_dict and load_state_dict, or neither.")

    def has(self, method: str) -> bool:
        return callable(getattr(self.value, method, None))

    def require(self, *methods: str) -> str:
        """The first of these that it has."""
        for method in methods:
            if self.has(method):
                return method
        raise UserError(f"{self.name} must be a function, or have the method {' or '.join(methods)}.")

    def call(self, method: str, *arguments: object) -> Any:
        try:
            result = getattr(self.value, method)(*arguments)
        except (Exception, SystemExit) as error:
            users_frames = error.__traceback__ and error.__traceback__.tb_next
            text = "".join(traceback.format_exception(type(error), error, users_frames))
            raise RunError(f"{self.name} failed:\n{text}") from error
        if inspect.iscoroutine(result):
            result.close()
            raise UserError(f"{self.name} is called between steps, and must not be async.")
        return result


class Callback(Hook):
    def __init__(self, spec: str) -> None:
        super().__init__(spec, "trainer.callbacks", ON_STEP)
        self.methods = {event: event for event in EVENTS if self.has(event)}
        names = [self.own_name] if inspect.isfunction(self.value) else filter(self.has, dir(self.value))
        for name in names:
            if name.startswith("on_") and name not in EVENTS:
                raise UserError(f"{self.name}: there is no event {name}. {suggest(name, EVENTS)}")
        if not self.methods:
            event = self.own_name if self.own_name in EVENTS else ON_STEP
            self.methods[event] = self.require(*EVENTS, "__call__")


class Hooks:
    def __init__(self, config: RunConfig) -> None:
        self.callbacks = [Callback(spec) for spec in config.trainer.callbacks]
        self.filter = self.sampler = None
        if config.trainer.group_filter:
            self.filter = Hook(config.trainer.group_filter, "trainer.group_filter", "group_filter")
            self.filter.require("__call__")
        if config.data.sampler:
            self.sampler = Hook(config.data.sampler, "data.sampler", "sampler")
            self.sampler.require("sample", "__call__")
        self.named: dict[str, Hook] = {}
        for hook in filter(None, (*self.callbacks, self.filter, self.sampler)):
            while hook.name in self.named:
                hook.name += "'"
            self.named[hook.name] = hook
        self.initial, self.have_run = self.states(), False

    def hear(self, event: str) -> bool:
        return any(event in callback.methods for callback in self.callbacks)

    def states(self) -> JsonObject:
        states = {}
        for name, hook in self.named.items():
            if hook.has("state_dict"):
                try:
                    states[name] = to_json(hook.call("state_dict"))
                except TypeError as error:
                    raise UserError(f"The state_dict of {name} cannot be saved: {error}.") from None
        return states

    def restore(self, states: JsonObject) -> None:
        """Before each attempt. One that has no state among these goes back to how it began."""
        for name in sorted(states.keys() - self.initial.keys()):
            console.note(f"The checkpoint has the state of {name}, which this run lacks. It is dropped.")
        for name, initial in self.initial.items():
            if name in states or self.have_run:
                self.named[name].call("load_state_dict", from_json(states.get(name, initial)))
        self.have_run = True
