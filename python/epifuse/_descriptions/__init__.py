"""One description of each operator, from which its array and PyTorch forms follow. See base.py."""
