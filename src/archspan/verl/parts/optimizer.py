"""The optimizers of the actor and the critic."""

from archspan.errors import UserError
from archspan.verl.given import Given, Native
from archspan.verl.parts.engine import backend_of

BETAS = [0.9, 0.999]


def actor(given: Given) -> Native:
    return _optimizer(given, "~.actor", "optim", default_lr=1e-6)


def critic(given: Given) -> Native:
    return _optimizer(given, "critic", "critic.optim", default_lr=1e-5)


def _optimizer(given: Given, role: str, section: str, default_lr: float) -> Native:
    settings = _schedule(given, f"{role}.optim", default_lr) | _adam(given, f"{role}.optim")
    settings["decay_vectors"] = backend_of(given) == "fsdp"
    if f"{role}.optim.grad_clip" in given:
        settings["clip_grad"] = given[f"{role}.optim.grad_clip"]
    elif f"{role}.grad_clip" in given and f"{role}.optim.clip_grad" not in given:
        settings["clip_grad"] = given[f"{role}.grad_clip"]
        if settings["clip_grad"] != 1:
            given.note_applied(f"{role}.grad_clip")
    return {f"{section}.{name}": value for name, value in settings.items()}


def _adam(given: Given, stem: str) -> Native:
    override = f"{stem}.override_optimizer_config"
    settings: Native = {}
    if f"{override}.{{eps,adam_eps}}" in given:
        settings["eps"] = given[f"{override}.{{eps,adam_eps}}"]
    if f"{override}.adam_beta{{1,2}}" in given:
        settings["betas"] = [
            default if (beta := given[f"{override}.adam_beta{number}"]) is None else beta
            for number, default in enumerate(BETAS, start=1)
        ]
    elif backend_of(given) == "megatron" and given[f"{stem}.betas"] not in (None, BETAS):
        given.note_applied(f"{stem}.betas", " on Megatron")
    return settings


def _schedule(given: Given, stem: str, default_lr: float) -> Native:
    schedule = given[f"{stem}.{{lr_decay_style,lr_scheduler_type,warmup_style}}"] or "constant"
    steps, decay_steps = given.number("trainer.total_training_steps"), given.number(f"{stem}.lr_decay_steps")
    if schedule != "constant" and decay_steps not in (0, steps):
        raise UserError(
            f"{given.name(f'{stem}.lr_decay_steps')} is not supported unless it is "
            "trainer.total_training_steps: the rate decays until the last step."
        )
    if schedule != "constant" and steps:
        given.notes.append(
            "If total_epochs ends the run before total_training_steps, the rate finishes its decay by then. "
            "In verl it does not."
        )
    warmup = given.number(f"{stem}.lr_warmup_steps")
    if warmup <= 0:
        warmup = given.number(f"{stem}.lr_warmup_steps_ratio")
        if decay_steps or steps:
            warmup = int(warmup * (decay_steps or steps))
    min_lr = given.number(f"{stem}.min_lr")
    lr = given.number(f"{stem}.lr") or default_lr
    return {
        "warmup_steps": warmup,
        "schedule": schedule,
        "min_lr_ratio": min_lr / lr if min_lr else given.number(f"{stem}.min_lr_ratio"),
    }
