"""The C ABI, through ctypes. Nothing here needs PyTorch."""
