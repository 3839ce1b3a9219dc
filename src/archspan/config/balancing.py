"""The settings in `engine.megatron` that keep a router's experts evenly used."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from archspan.errors import UserError

AUX_COEFF, AUX_TYPE = "moe_aux_loss_coeff", "moe_router_load_balancing_type"
Z_COEFF, BIAS_RATE = "moe_z_loss_coeff", "moe_router_bias_update_rate"
BALANCING_SETTINGS = (AUX_COEFF, AUX_TYPE, Z_COEFF, BIAS_RATE)
AUX_TYPES = ("aux_loss", "global_aux_loss", "seq_aux_loss", "none")


@dataclass(frozen=True)
class Balancing:
    aux_coeff: float = 0.0  # of the Switch loss over the whole update
    seq_aux_coeff: float = 0.0  # of the same loss within each episode
    z_coeff: float = 0.0
    bias_rate: float = 0.0

    @property
    def is_on(self) -> bool:
        return any((self.aux_coeff, self.seq_aux_coeff, self.z_coeff, self.bias_rate))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """A coefficient without a type is `aux_loss`, as in Megatron."""
        types = _listed(settings.get(AUX_TYPE) or "aux_loss")
        coeffs = [_number(AUX_COEFF, coeff) for coeff in _listed(settings.get(AUX_COEFF))]
        if len(types) != len(coeffs):
            raise UserError(f"{AUX_COEFF} needs one number for each entry of {AUX_TYPE}.")
        by_type = dict.fromkeys(AUX_TYPES, 0.0)
        for name, coeff in zip(types, coeffs, strict=True):
            if name not in AUX_TYPES:
                raise UserError(f"{AUX_TYPE}={name} is not supported. It can be {', '.join(AUX_TYPES)}.")
            by_type[name] += coeff
        return cls(
            aux_coeff=by_type["aux_loss"] + by_type["global_aux_loss"],
            seq_aux_coeff=by_type["seq_aux_loss"],
            z_coeff=_number(Z_COEFF, settings.get(Z_COEFF)),
            bias_rate=_number(BIAS_RATE, settings.get(BIAS_RATE)),
        )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _number(name: str, value: Any) -> float:
    """YAML reads 1e-3 as text."""
    try:
        number = 0.0 if value is None else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not 0 <= number < math.inf:
        raise UserError(f"{name} is {value!r}, and must be a number that is 0 or more.")
    return number
