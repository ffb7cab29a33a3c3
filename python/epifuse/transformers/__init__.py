"""Puts epifuse's kernels into Hugging Face's Llama, Qwen2, Qwen3, Mistral, Gemma 2 and GPT-2."""

from ._logprobs import logprobs
from ._patch import Report, patch, unpatch

__all__ = ["Report", "logprobs", "patch", "unpatch"]
