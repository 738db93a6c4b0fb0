"""The back end for NVIDIA GPUs: kernels written as Triton, and launched through the driver."""
