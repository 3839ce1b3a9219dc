"""transformers' own model, unchanged, on weights that can be given back."""

from collections.abc import Callable
from contextlib import suppress

import torch
import transformers
from torch import Tensor

from archspan.batch.episode import Prompt
from archspan.bridge.architecture import Architecture
from archspan.device import current_device
from archspan.engine.hugging_face import HuggingFaceModel
from archspan.modeling.own_inputs import own_inputs
from archspan.rollout.sampler import SamplingModel
from archspan.rollout.sampler.parallel import TensorParallel
from archspan.rollout.sampler.weights import Weights

# Takes each sequence's next logits, and gives its next token, or None to stop.
Choose = Callable[[Tensor], Tensor | None]


class _Done(Exception):
    """Ends `generate`."""


class OwnCacheModel(SamplingModel):
    """Adapters are kept apart from the weights."""

    def __init__(self, architecture: Architecture, dtype: torch.dtype, attention: str) -> None:
        self.device, self.vision, self.parallel = (
            current_device(),
            architecture.blueprint.vision,
            TensorParallel(),
        )
        self.holder = HuggingFaceModel(architecture, dtype)
        self.holder.set_attention(attention)
        self.model, self.weights = self.holder.model, Weights(self.device)
        # Nothing of the model's own settings, such as a repetition penalty, may touch the logits.
        self.model.generation_config = transformers.GenerationConfig()
        parameters = self.model.named_parameters()
        self.holder.replace_parameters(
            {own: self.weights.whole(name, own.to(dtype)) for name, own in parameters}
        )
        persistent = self.model.state_dict().keys()
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            path, _, attribute = name.rpartition(".")
            on_device = buffer.to(self.device)
            setattr(self.model.get_submodule(path), attribute, on_device)
            if name in persistent:
                rows = torch.atleast_1d(on_device)
                self.weights.expect(name, rows, rows.copy_)

    def decode(self, ids: Tensor, prompt: Prompt, most: int, choose: Choose) -> None:
        """Go on from sequences of one length, with the model's own cache, for at most `most` tokens."""

        def force(sequences: Tensor, logits: Tensor) -> Tensor:
            if (tokens := choose(logits)) is None:
                raise _Done
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None].long(), 0)

        inputs = own_inputs(self.model, ids, prompt, self.device)
        with suppress(_Done):
            self.model.generate(
                **inputs,
                attention_mask=torch.ones_like(inputs["input_ids"]),
                logits_processor=transformers.LogitsProcessorList([force]),
                max_new_tokens=most,
                do_sample=False,
                use_cache=True,
            )

    def decode_without_cache(self, ids: Tensor, prompt: Prompt, most: int, choose: Choose) -> None:
        """The same, but each token costs a forward over all before it."""
        for _ in range(most):
            logits = self.model(**own_inputs(self.model, ids, prompt, self.device), use_cache=False).logits
            if (tokens := choose(logits[:, -1].float())) is None:
                return
            ids = torch.cat([ids, tokens[:, None].cpu()], dim=1)
