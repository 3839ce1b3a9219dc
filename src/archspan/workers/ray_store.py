"""Values in Ray's object store, which a process on any node can get without the controller."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from archspan.workers.executor import RankLost

if TYPE_CHECKING:
    from ray import ObjectRef


@dataclass(frozen=True)
class RayRef[T]:
    ref: "ObjectRef[T]"

    def get(self) -> T:
        """Its arrays are read-only views of the store."""
        import ray

        try:
            return ray.get(self.ref)
        except ray.exceptions.ObjectLostError as error:
            raise RankLost(f"Episodes were lost with their node ({type(error).__name__}).") from None


def put[T](value: T) -> RayRef[T]:
    """It lasts no longer than this process."""
    import ray

    return RayRef(ray.put(value))
