"""How many labels a mean loss is over, for the mean of several ranks' losses."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class LossCounts(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._counts: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # These pass all but input and target on by name.
        if func in (functional.cross_entropy, functional.nll_loss) and result.dim() == 0:
            target, weight = args[1], kwargs["weight"]
            if not target.is_floating_point():
                kept = target[target != kwargs["ignore_index"]]
                count = torch.tensor(kept.numel()) if weight is None else weight[kept].sum()
                self._counts.append((result, count))
        return result

    def weight_of(self, scalar: torch.Tensor, rows: int) -> float:
        """Its labels if it is such a loss, and otherwise the rows."""
        return float(next((count for loss, count in self._counts if loss is scalar), rows))
