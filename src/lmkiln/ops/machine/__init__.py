"""What the machine has: devices, memory, cores, compilers, and the C++ kernels."""
