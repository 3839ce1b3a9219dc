"""How a model is spread over ranks. A plain dataclass, so that the bridge needs no pydantic."""

from dataclasses import asdict, dataclass

from archspan.errors import UserError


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
        stage, experts = self.dp * self.tp * self.cp, self.ep * self.etp
        if stage % experts:
            dp = next(dp for dp in range(1, experts + 1) if dp * self.tp * self.cp % experts == 0)
            raise UserError(f"ep*etp ({experts}) must divide dp*tp*cp ({stage}). dp={dp} would work.")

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

    def __str__(self) -> str:
        return " ".join(f"{name}={size}" for name, size in asdict(self).items() if size > 1) or "one rank"
