"""Calls `on_before_optimizer_step` for the loop, as `mode=overlap` needs before each update."""

import weakref
from collections.abc import Callable
from typing import Any


class OptimizerHooks:
    def __init__(self, wait_for_copy: Callable[[], None]) -> None:
        """`wait_for_copy` is a method, whose object the optimizers must not keep alive."""
        self._wait_for_copy = weakref.WeakMethod(wait_for_copy)
        self._handles: list[Any] = []
        self._step = 0
        self._has_seen_update = False
        self.loop_has_its_own = False

    def hook(self, optimizer: Any) -> None:
        import torch

        wait_for_copy = torch.compiler.disable(self._before_update)  # type: ignore[no-untyped-call]
        is_stock = type(optimizer).__module__.startswith("torch.optim.")

        def before_step(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            closure = args[1] if len(args) > 1 else kwargs.get("closure")
            # torch's own optimizers change nothing until their closure returns. Others, such as
            # SAM, may, unless the loop shows that it knows when.
            if closure is None or not (is_stock or self.loop_has_its_own):
                wait_for_copy()
                return None

            def closure_then_wait(*arguments: Any, **keywords: Any) -> Any:
                loss = closure(*arguments, **keywords)
                wait_for_copy()
                return loss

            if len(args) > 1:
                return (args[0], closure_then_wait, *args[2:]), kwargs
            return args, kwargs | {"closure": closure_then_wait}

        self._handles.append(optimizer.register_step_pre_hook(before_step))

    def unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def start_at(self, step: int) -> None:
        self._step, self._has_seen_update = step, False

    def note_step(self, step: int) -> bool:
        """Returns whether the step is new. A GradScaler may have skipped its update, and with it
        the hook."""
        if step <= self._step:
            return False
        self._step = step
        if self._has_seen_update:
            self._before_update()
        return True

    def _before_update(self) -> None:
        self._has_seen_update = True
        if wait_for_copy := self._wait_for_copy():
            wait_for_copy()
