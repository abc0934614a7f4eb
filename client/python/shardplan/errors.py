"""What the package raises."""


class ShardplanError(RuntimeError):
    """A request was refused, or a plan cannot be applied."""


class DaemonUnavailableError(ShardplanError):
    """No daemon could be reached or started."""


class InputError(ShardplanError, ValueError):
    """An argument is malformed, or is not one that the plan holds for."""


class MismatchError(ShardplanError):
    """`check` found that the sharded model differs from the unsharded one."""
