"""Puts epifuse's kernels into Hugging Face's models, wherever it recognises their structure."""

from ._logprobs import logprobs
from ._patch import patch, unpatch
from ._report import Report

__all__ = ["Report", "logprobs", "patch", "unpatch"]
