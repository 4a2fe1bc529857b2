"""What the kernels share: their records, launches, compilers, threads and block sizes."""
