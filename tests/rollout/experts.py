"""The experts that transformers itself chooses."""

import torch


def chosen_experts(theirs, ids):
    """What its routers hand to its experts, as [tokens, expert layers, chosen], with each row sorted."""
    chosen = []
    stacks = [module for name, module in theirs.named_modules() if name.endswith(".experts")]
    hooks = [stack.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1])) for stack in stacks]
    with torch.no_grad():
        theirs(input_ids=torch.tensor([list(ids)], device=theirs.device))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, dim=1).sort().values.cpu().numpy()
