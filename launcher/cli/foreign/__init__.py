"""Accelerate's and DeepSpeed's command lines. Imported only for a flag that is not torchrun's."""
