"""The shim, through which PyTorch tells of its copies, and takes the pool's memory."""
