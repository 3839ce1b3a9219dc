"""vLLM and SGLang as back ends. They are servers that we talk to, and never imports."""
