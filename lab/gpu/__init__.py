"""A simulated GPU for the unchanged CUDA build of PyTorch, and jobs that run on it."""
