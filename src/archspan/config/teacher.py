"""The settings of on-policy distillation."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from archspan.config.engine import RoleConfig
from archspan.config.fields import Amount, Count, Number, Positive, Size, Source, Text

URL_STARTS = ("http://", "https://")


class Teacher(RoleConfig):
    path: Source | None = None
    """A language model that [teaches the policy](distillation.md). It must share the policy's vocabulary."""
    url: Annotated[Text, Field(pattern=r"^https?://")] | None = None
    """A vLLM or SGLang server that teaches, in place of `path`."""

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        if self.path and self.url:
            raise ValueError("path and url both name the teacher; set one of them")
        if self.path and self.path.startswith(URL_STARTS):
            raise ValueError("path is an address; give a server as url")
        return self


def _named(value: object) -> object:
    if isinstance(value, str):
        return {"url" if value.startswith(URL_STARTS) else "path": value}
    return value


class TeacherConfig(Teacher):
    by_source: dict[Text, Annotated[Teacher, BeforeValidator(_named)]] = {}
    """Other teachers, by `data_source`. Each is a path, a URL, or a section with `path` and its own `parallel`,
    `engine` or `placement`."""
    coef: Positive = 1.0
    """The weight of the teacher's term in the loss."""
    use_reward: bool = True
    """If false, any reward is only reported, and the teacher alone trains."""
    top_k: Count = 0
    """Above 0, the term is the forward KL over this many of the teacher's likeliest tokens. With 0 it is the
    reverse KL, estimated from the sampled tokens."""
    estimator: Literal["k1", "abs", "k2", "k3"] = "k1"
    """How the reverse KL is estimated."""
    policy_gradient: bool | None = None
    """Make each token's term its negative advantage in a clipped policy loss, instead of differentiating the
    term. By default only `k1` does, whose own gradient does not depend on the teacher."""
    clip_low: Amount = 0.2
    """That policy loss clips its ratio below at 1 minus this."""
    clip_high: Amount = 0.2
    """And above at 1 plus this."""
    max_loss: Positive | None = None
    """Each token's term is clamped to plus or minus this."""
    min_logprob: Annotated[float, Field(lt=0), Number] | None = None
    """With `top_k`, both models' log-probs are raised to at least this."""
    temperature: Positive | None = None
    """The temperature at which the teacher scores; by default `rollout.temperature`, as the policy does."""
    timeout_s: Positive = 600
    """The limit on one request to a server."""
    concurrency: Size = 16
    """Requests that each rank has open at a server."""

    @model_validator(mode="after")
    def _check_term(self) -> Self:
        if nameless := [source for source, own in self.by_source.items() if not (own.path or own.url)]:
            raise ValueError(f"by_source gives {nameless[0]} neither a path nor a url")
        if not self.teachers:
            if self.model_dump(exclude_defaults=True):
                raise ValueError("there is no teacher; set teacher.path, teacher.url or teacher.by_source")
            return self
        if self.top_k and self.estimator != "k1":
            raise ValueError("top_k needs no estimator; set one of them")
        if self.min_logprob is not None and not self.top_k:
            raise ValueError("min_logprob applies only with top_k")
        if self.policy_gradient is False and self.estimator == "k1" and not self.top_k:
            raise ValueError("k1's own gradient does not depend on the teacher; remove policy_gradient=false")
        return self

    @property
    def uses_policy_gradient(self) -> bool:
        if self.policy_gradient is None:
            return self.estimator == "k1" and not self.top_k
        return self.policy_gradient

    def of_source(self, source: str | None) -> Teacher | None:
        """A source's own teacher takes from this section what it leaves out."""
        shared = {name: getattr(self, name) for name in RoleConfig.model_fields}
        if source is not None and source in self.by_source:
            return Teacher.model_validate(shared | _given(self.by_source[source]))
        return Teacher(path=self.path, url=self.url, **shared) if self.path or self.url else None

    @property
    def teachers(self) -> dict[str, Teacher]:
        """Each once, by its name as a role."""
        distinct: list[Teacher] = []
        for source in (None, *self.by_source):
            teacher = self.of_source(source)
            if teacher and teacher not in distinct:
                distinct.append(teacher)
        return {f"teacher {index + 1}" if index else "teacher": own for index, own in enumerate(distinct)}


def _given(teacher: Teacher) -> dict[str, object]:
    """Not `model_fields_set`, since a saved config spells out every default."""
    return {name: value for name, value in teacher if value != Teacher.model_fields[name].default}
