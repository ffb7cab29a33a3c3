"""TRL's SFTTrainer with its defaults: autocast, checkpointing, metrics, clipping and AdamW."""

import queue
import tempfile
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor


def steps_of_trainer(model: Any, tokenizer: Any, tokens: Tensor) -> Callable[[], float]:
    """The trainer's own loop runs in a thread, and pauses when it has a batch's gradients.

    So a step is the last batch's update and all of this one's work. It gives the loss.
    """
    import datasets
    import transformers
    import trl

    losses: queue.SimpleQueue[Any] = queue.SimpleQueue()
    permits = threading.Semaphore(0)

    class Trainer(trl.SFTTrainer):  # type: ignore[misc]
        def training_step(self, *arguments: Any) -> Any:
            loss = super().training_step(*arguments)
            losses.put(float(loss))
            permits.acquire()
            return loss

    def train() -> None:
        permits.acquire()
        try:
            trainer.train()
        finally:
            losses.put(None)

    def step() -> float:
        permits.release()
        if (loss := losses.get()) is None:
            raise RuntimeError("the trainer has stopped")
        return float(loss)

    datasets.disable_progress_bars()
    settings = trl.SFTConfig(
        tempfile.gettempdir(),  # where nothing is written
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=tokens.is_cpu,
        per_device_train_batch_size=len(tokens),
        max_length=tokens.shape[1],
        max_steps=10**6,
    )
    rows = datasets.Dataset.from_dict({"input_ids": tokens.tolist() * 16})
    trainer = Trainer(model, settings, train_dataset=rows, processing_class=tokenizer)
    trainer.remove_callback(transformers.PrinterCallback)
    threading.Thread(target=train, daemon=True).start()
    return step
