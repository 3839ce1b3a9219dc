"""One row of `archspan verify`'s table."""

import math
import sys
from dataclasses import dataclass


@dataclass
class Check:
    name: str
    error: float
    limit: float
    where: str = ""

    def __post_init__(self) -> None:
        self.error = self.error if math.isfinite(self.error) else sys.float_info.max

    @property
    def passed(self) -> bool:
        return self.error <= self.limit
