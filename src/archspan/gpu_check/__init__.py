"""`archspan gpu-check`: checks and times the CUDA path on one GPU, with no Ray, network or real weights."""
