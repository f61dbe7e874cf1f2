"""Kernels that are compiled for their shapes at run time, by the LLVM that llvmlite ships."""
