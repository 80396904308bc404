"""What a release is built for."""

TORCH_MINORS = ((2, 11), (2, 12), (2, 13), (2, 14), (2, 15), (2, 16))

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")

GLIBC = "2.28"

# An `f` covers a family: 10.0f also runs on 10.3, and 12.0f on 12.1. Later GPUs compile 9.0's PTX.
CUDA_ARCHITECTURES = "7.5 8.0 8.9 9.0+PTX 10.0f 12.0f"
