"""What both engines and the sampler know of a model: its layers, its positions and its images."""
