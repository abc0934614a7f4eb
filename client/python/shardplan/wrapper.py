"""A module that stands in for a model."""

from typing import Any

from torch import nn

_SHARED_TABLES = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


class ModelWrapper(nn.Module):
    """Has the model's parameters, buffers and submodules under their names, and its other
    attributes, such as `config`."""

    _model: nn.Module

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        # The model is no submodule, so that names have no prefix.
        vars(self).update({name: vars(model)[name] for name in _SHARED_TABLES}, _model=model)

    def __getattr__(self, name: str) -> Any:
        if name in ("_model", "_compiled_call_impl") or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._model, name)
