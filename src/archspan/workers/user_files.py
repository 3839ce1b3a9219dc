"""Carries the files that a config names, and the modules beside them, to processes on any node.

With them go the commits of the hub's models, and the means to fetch those.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import yaml

from archspan.bridge import hub
from archspan.config.load import read_sections
from archspan.config.rollout import is_mcp_file, is_mcp_url
from archspan.config.schema import Config, RunConfig
from archspan.errors import UserError
from archspan.files import split_function
from archspan.python_values import RELOCATED, PortableValue
from archspan.scratch import ScratchFolder
from archspan.types import JsonObject
from archspan.workers.user_modules import imported_modules, is_readable, nearby_modules

YAML_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class _Folder:
    needed: dict[Path, bytes]  # the files that the config names, and the modules that they import
    nearby: dict[Path, bytes]  # other modules, which may be imported by a computed name

    def is_here(self) -> bool:
        return all(_has_content(path, content) for path, content in self.needed.items())


@dataclass(frozen=True)
class UserFiles:
    folders: dict[Path, _Folder]
    tool_lists: dict[Path, JsonObject]  # the YAML files in rollout.tools, parsed
    hub_access: hub.HubAccess

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        """In the controller, which has the files."""
        modules = [Path(path) for path in config.model.families]
        tool_lists = {}
        by_folder = defaultdict(list)
        for spec in _function_specs(config):
            if isinstance(spec, PortableValue):
                for file, root in spec.pickled.modules.items():
                    by_folder[root].append(file)
            elif spec.endswith(YAML_SUFFIXES):
                tool_list = tool_lists[Path(spec)] = read_sections(Path(spec))
                for tool in _file_tools(tool_list):
                    modules.append(Path(split_function(_class_spec(Path(spec), tool))[0]))
            elif (path := split_function(spec)[0]).endswith(".py"):
                modules.append(Path(path))

        for module in modules:
            by_folder[module.parent].append(module)
        try:
            folders = {
                folder: _Folder(imported_modules(files, folder), nearby_modules(folder))
                for folder, files in by_folder.items()
            }
            for plain_file in _plain_files(config, list(tool_lists)):
                folder = folders.setdefault(plain_file.parent, _Folder({}, {}))
                folder.needed[plain_file] = plain_file.read_bytes()
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None
        return cls(folders, tool_lists, hub.controller_access())

    def install[C: RunConfig](self, config: C) -> C:
        """In any process. Gives the config with paths that lead to the files on this node.

        Where the node has the same files they are used in place, so that data files beside them are found.
        In this process the controller's paths lead to the copies too, since objectives carry those.
        """
        hub.install(self.hub_access)
        copies: dict[Path, Path] = {}
        for path, folder in self.folders.items():
            if not folder.is_here():
                copies |= _unpack(path, folder)
            for file in (path, *folder.needed):
                RELOCATED.pop(file, None)
        for path, tool_list in self.tool_lists.items():
            if rewritten := _rewrite_tool_list(path, tool_list, copies):
                copies[path] = rewritten
        RELOCATED.update(copies)
        if not copies:
            return config
        return _with_paths(config, lambda spec: _relocate(spec, copies))


def _has_content(path: Path, content: bytes) -> bool:
    return is_readable(path) and path.read_bytes() == content


def _function_specs(config: RunConfig) -> Iterator[str]:
    """Each is a file's path, perhaps with a function's name; or the name of a built-in or an installed module."""
    if isinstance(config, Config):
        yield config.algorithm.loss
        yield config.algorithm.advantage
        yield from config.reward.functions
        yield from (spec for spec in config.rollout.tools if not is_mcp_url(spec))
        yield from config.rollout.environment_specs
        if config.rollout.agent:
            yield config.rollout.agent


def _plain_files(config: RunConfig, tool_lists: list[Path]) -> list[Path]:
    files = list(tool_lists)
    if config.data.chat_template:
        files.append(Path(config.data.chat_template))
    if isinstance(config, Config):
        files += [Path(spec) for spec in config.rollout.tools if is_mcp_file(spec)]
    return files


def _with_paths[C: RunConfig](config: C, relocate: Callable[[str], str]) -> C:
    """It changes the keys that `UserFiles.of` reads."""
    changes: dict[str, dict[str, object]] = defaultdict(dict)
    changes["model"]["families"] = [relocate(path) for path in config.model.families]
    if config.data.chat_template:
        changes["data"]["chat_template"] = relocate(config.data.chat_template)
    if isinstance(config, Config):
        changes["algorithm"]["loss"] = relocate(config.algorithm.loss)
        changes["algorithm"]["advantage"] = relocate(config.algorithm.advantage)
        changes["rollout"]["tools"] = [relocate(spec) for spec in config.rollout.tools]
        if config.rollout.agent:
            changes["rollout"]["agent"] = relocate(config.rollout.agent)
        environments = config.rollout.environments
        if isinstance(environments, str):
            changes["rollout"]["environments"] = relocate(environments)
        elif environments:
            changes["rollout"]["environments"] = {name: relocate(spec) for name, spec in environments.items()}
        function = config.reward.function
        if isinstance(function, str):
            changes["reward"]["function"] = relocate(function)
        elif function:
            changes["reward"]["function"] = {relocate(spec): weight for spec, weight in function.items()}
    sections = {name: getattr(config, name).model_copy(update=keys) for name, keys in changes.items()}
    return config.model_copy(update=sections)


def _relocate(spec: str, copies: dict[Path, Path]) -> str:
    path, function = split_function(spec)
    if isinstance(spec, PortableValue) or Path(path) not in copies:
        return spec
    return f"{copies[Path(path)]}:{function}" if function else str(copies[Path(path)])


def _file_tools(tool_list: JsonObject) -> list[JsonObject]:
    """The entries whose class is in a file. What is wrong with a list is reported when its tools are loaded."""
    entries = tool_list.get("tools")
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict) and ".py:" in str(entry.get("class_name"))]


def _class_spec(tool_list_path: Path, tool: JsonObject) -> str:
    return str(tool_list_path.parent / tool["class_name"])


def _rewrite_tool_list(path: Path, tool_list: JsonObject, copies: dict[Path, Path]) -> Path | None:
    """If the list or a class file of it was unpacked, gives a list that names each class by its path here."""
    tool_list = deepcopy(tool_list)
    has_moved = path in copies
    for tool in _file_tools(tool_list):
        original = _class_spec(path, tool)
        tool["class_name"] = _relocate(original, copies)
        has_moved = has_moved or tool["class_name"] != original
    if not has_moved:
        return None
    rewritten = _new_folder() / path.name
    # With every value quoted and tagged, none is read back as another type.
    rewritten.write_text(yaml.safe_dump(tool_list, default_style='"', sort_keys=False), encoding="utf-8")
    return rewritten


def _unpack(path: Path, folder: _Folder) -> dict[Path, Path]:
    """Gives the copy of the folder, and of each needed file."""
    root = _new_folder()
    for file, content in (folder.nearby | folder.needed).items():
        copy = root / file.relative_to(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    return {file: root / file.relative_to(path) for file in (path, *folder.needed)}


def _new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_scratch().path))


@cache
def _scratch() -> ScratchFolder:
    """It is removed when this process ends."""
    return ScratchFolder("archspan")
