"""Code that runs inside vLLM and SGLang. This folder goes on their PYTHONPATH, and imports nothing else of ours."""
