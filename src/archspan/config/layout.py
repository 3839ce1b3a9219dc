"""How a model is spread over ranks. A plain dataclass, so that the bridge needs no pydantic."""

import math
from dataclasses import asdict, dataclass

from archspan.errors import UserError


def fewest_replicas(tp: int, cp: int, ep: int, etp: int) -> int:
    """The smallest dp at which ep*etp divides dp*tp*cp."""
    if min(tp, cp, ep, etp) < 1:  # Layout refuses these by name
        return 1
    return ep * etp // math.gcd(ep * etp, tp * cp)


@dataclass(frozen=True)
class Layout:
    """Data, tensor, pipeline, virtual pipeline, context, expert and expert-tensor parallel sizes."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1

    def __post_init__(self) -> None:
        for name, size in asdict(self).items():
            if size < 1:
                raise UserError(f"parallel.{name} is {size}. It must be 1 or more.")
        if self.vpp > 1 and self.pp == 1:
            raise UserError(f"vpp={self.vpp} interleaves pipeline stages. Set pp to 2 or more, or vpp to 1.")
        stage_ranks = self.dp * self.tp * self.cp
        expert_ranks = self.ep * self.etp
        if stage_ranks % expert_ranks != 0:
            dp = fewest_replicas(self.tp, self.cp, self.ep, self.etp)
            raise UserError(
                f"ep*etp ({expert_ranks}) must divide dp*tp*cp ({stage_ranks}). dp={dp} would work."
            )

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def microbatch_multiple(self) -> int:
        """The interleaved schedule takes micro-batches in rounds of one for each stage."""
        return self.pp if self.vpp > 1 else 1

    def dp_index(self, rank: int) -> int:
        """Megatron orders ranks as tp, cp, dp, pp, with the first changing fastest."""
        return rank // (self.tp * self.cp) % self.dp

    def stage_leader(self, rank: int) -> int:
        """The first rank of its pipeline stage."""
        return rank - rank % (self.ranks // self.pp)

    def __str__(self) -> str:
        return " ".join(f"{name}={size}" for name, size in asdict(self).items() if size > 1) or "one rank"
