"""The settings of training on pairs of a chosen and a rejected response."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from archspan.config.fields import Amount, Positive, Section, Size, Text
from archspan.config.schema import ReferenceConfig, SftConfig, SftDataConfig, _check_backend


class PairDataConfig(SftDataConfig):
    prompt_key: Text = "prompt"
    """The column that holds the prompt. Without it, the prompt is what `chosen` and `rejected` start with."""
    max_prompt_tokens: Size = 4096
    """The limit on a prompt with its longer response."""
    string_prompts: Literal["chat", "raw"] = "raw"
    """A row of plain strings is used as it is, as in TRL, or becomes a user's and an assistant's message."""


class PairConfig(SftConfig):
    """What DPO and reward-model training have in common."""

    data: PairDataConfig


class DpoLossConfig(Section):
    beta: Positive = 0.1
    """Scales the log-ratios to the reference. A higher value keeps the model closer to it."""
    loss_type: Literal["sigmoid", "hinge", "ipo", "robust", "sigmoid_norm", "apo_zero"] = "sigmoid"
    """The [loss](preferences.md#dpo), by TRL's name for it."""
    label_smoothing: Annotated[Amount, Field(lt=0.5)] = 0.0
    """For `robust`: the share of pairs whose label is taken to be wrong."""

    @model_validator(mode="after")
    def _check_smoothing(self) -> Self:
        if self.label_smoothing and self.loss_type != "robust":
            raise ValueError("label_smoothing applies only to loss_type=robust")
        return self


class DpoConfig(PairConfig):
    dpo: DpoLossConfig = DpoLossConfig()
    reference: ReferenceConfig = ReferenceConfig()

    @model_validator(mode="after")
    def _check_reference(self) -> Self:
        reference = self.reference
        _check_backend(reference.engine or self.engine, reference.parallel or self.parallel, "reference.")
        return self


class RewardModelLossConfig(Section):
    center_coef: Amount = 0.0
    """The weight of the squared sum of a pair's scores, which keeps scores around 0."""


class RewardModelConfig(PairConfig):
    reward_model: RewardModelLossConfig = RewardModelLossConfig()
