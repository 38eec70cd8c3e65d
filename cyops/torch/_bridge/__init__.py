"""What all operators share on the way from PyTorch. Only this folder asks who is tracing."""
