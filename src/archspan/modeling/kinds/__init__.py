"""What a layer can be made of. A kind holds sizes and costs; `megatron/kinds` has the module that computes it."""
