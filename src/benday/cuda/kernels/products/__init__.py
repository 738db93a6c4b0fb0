"""The kernels that run on matrix instructions: products, convolutions and attention."""
