"""Models from the hub. A run resolves each name to one commit, which all of its processes then use."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import WeakFileLock

PUBLIC_ENDPOINT = "https://huggingface.co"


@dataclass(frozen=True)
class HubAccess:
    """What the controller knows of the hub. Where it has no setting, a node's own holds.

    It travels as an argument of a call, since Ray shows a runtime_env to anyone who lists the actors.
    """

    commits: dict[str, str] = field(default_factory=dict)  # by `name@revision`
    endpoint: str | None = None
    is_offline: bool = False
    token: str | None = field(default=None, repr=False)


_access = HubAccess()


def begin_run(commits: Mapping[str, str]) -> None:
    """In the controller. Any name that is not in `commits` is resolved anew, at its first use."""
    install(HubAccess(dict(commits)))


def install(access: HubAccess) -> None:
    global _access
    _access = replace(access, commits=dict(access.commits))


def commits() -> dict[str, str]:
    return dict(_access.commits)


def commit_of(name: str, revision: str | None = None) -> str | None:
    """None for a name that has not come from the hub."""
    return _access.commits.get(_key(name, revision))


def controller_access() -> HubAccess:
    if not _access.commits:  # a run on local folders has no reason to hand out a token
        return HubAccess()
    return HubAccess(
        commits(),
        endpoint=None if constants.ENDPOINT == PUBLIC_ENDPOINT else constants.ENDPOINT,
        is_offline=constants.HF_HUB_OFFLINE,
        token=None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else huggingface_hub.get_token(),
    )


def download(name: str, revision: str | None, patterns: list[str], weights: bool) -> Path:
    """A commit that is in the cache costs no request."""
    with _one_process_at_a_time(name, weights):
        snapshot = huggingface_hub.snapshot_download(
            name,
            revision=commit_of(name, revision) or revision,
            allow_patterns=patterns,
            endpoint=_access.endpoint,
            local_files_only=_access.is_offline,
            token=_access.token,
        )
    folder = Path(snapshot)
    _access.commits[_key(name, revision)] = folder.name
    return folder


def _key(name: str, revision: str | None) -> str:
    return f"{name}@{revision or constants.DEFAULT_REVISION}"


@contextmanager
def _one_process_at_a_time(name: str, weights: bool) -> Iterator[None]:
    """The library's own locks fetch a file once, but each rank first asks about it, and the hub limits requests.

    Those who want no weights have a lock of their own, so that they do not wait for them.
    """
    kind = "weights" if weights else "tokenizer"
    lock = Path(constants.HF_HUB_CACHE, ".locks", f"archspan--{name.replace('/', '--')}--{kind}.lock")
    with ExitStack() as stack:
        with suppress(OSError):  # a cache may be read-only
            lock.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(WeakFileLock(lock))
        yield
