"""What scores a response."""

from archspan.errors import UserError
from archspan.verl.given import Given, Native
from archspan.verl.patterns import OVERLONG

MANAGER = "{reward.reward_manager.name,reward_model.reward_manager}"


def reward(given: Given) -> Native:
    path = given["{,reward.}custom_reward_function.path"]
    name = given["{,reward.}custom_reward_function.name"] or "compute_score"
    native: Native = {"reward.function": f"{path}:{name}" if path else "archspan.verl.rewards:by_data_source"}
    if given.flag("{,reward.}reward_model.enable"):
        if path:
            raise UserError(
                "reward_model.enable with a custom_reward_function has no single meaning in verl. To add the two "
                "scores, leave it off and pass +archspan.reward.model=PATH."
            )
        native = {"reward.model": given["{reward_model.model.path,reward.reward_model.model_path}"]}
    return native | _overlong(given)


def _overlong(given: Given) -> Native:
    penalises = given.choice(MANAGER, {"naive": False, "prime": False, "gdpo": False, "dapo": True})
    if not given.flag(f"{OVERLONG}.enable"):
        return {}
    if given["{reward,reward_model}.reward_kwargs.max_resp_len"] not in (None, given.response_length):
        raise UserError(
            f"reward_kwargs.max_resp_len must equal the response length ({given.response_length})."
        )
    if not penalises:
        given.note_applied(f"{OVERLONG}.enable", f" under the {given[MANAGER]} reward manager")
    return {
        "algorithm.overlong_buffer": given[f"{OVERLONG}.len"],
        "algorithm.overlong_penalty": given[f"{OVERLONG}.penalty_factor"],
    }
