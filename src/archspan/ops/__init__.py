"""The arithmetic of both engines and the sampler. Nothing here knows Megatron or a model family.

Each operation has one plain torch definition. Its fast forms sit behind the same call, and `forms.py`
compares each with the definition before it is used.
"""
