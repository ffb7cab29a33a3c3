"""How a call's options reach the work that PyTorch does for it later, or on another thread.

A backward pass resumes the options that its forward call kept, and a compiled graph holds them as
an argument of each operator; both are in _operators.py. Here are the ways to autograd's threads
and into a checkpoint's recomputation.
"""

import ctypes
import inspect
import threading
from functools import partial
from typing import Any

import torch

from .. import _execution
from ._eager import private

_KEY = "epifuse"
_state: Any = torch._C
_forget = private("_C._remove_obj_from_tls")
_STASH_STEALS = torch.__version__ < "2.12"  # it releases a reference that it never took
saved_tensor_hooks = private("_C._autograd._top_saved_tensors_default_hooks", lambda _: None)


def keep_for_recomputation() -> None:
    """Inside a non-reentrant checkpoint, has its recomputation resume the present options.

    Only the first call counts. That comes no later than the first block that the checkpointed
    function opens, so the options are those with which the function started.
    """
    hooks = saved_tensor_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return
    pack = inspect.unwrap(hooks[0])
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    frame = cells["frame"].cell_contents if "frame" in cells else None
    recompute = getattr(frame, "recompute_fn", None)
    if frame and recompute and getattr(recompute, "func", None) is not _execution.resume:
        frame.recompute_fn = partial(_execution.resume, _execution.current(), recompute)


def _stash(blocks: _execution.Blocks) -> None:
    if _STASH_STEALS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(blocks))
    _state._stash_obj_in_tls(_KEY, blocks)


class _ThreadLocalState(_execution.Carrier):
    """Autograd's threads take this state over from the thread that calls `backward`."""

    def get(self) -> Any:
        return _state._get_obj_in_tls(_KEY) if _state._is_key_in_tls(_KEY) else ()

    def set(self, blocks: _execution.Blocks) -> None:
        if _state._is_key_in_tls(_KEY):
            if blocks or not _forget:
                _stash(blocks)
            else:
                _forget(_KEY)
        # PyTorch 2.12 cannot forget, and may abort if a thread with a stash ends as Python does.
        elif blocks and (_forget or threading.current_thread() is threading.main_thread()):
            _stash(blocks)

    def before_opening(self) -> None:
        keep_for_recomputation()


_execution.use_carrier(_ThreadLocalState())
