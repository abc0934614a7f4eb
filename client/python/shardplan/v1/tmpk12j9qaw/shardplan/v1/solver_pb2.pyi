from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProblemTable(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, values: _Optional[_Iterable[int]] = ...) -> None: ...

class ProblemEdge(_message.Message):
    __slots__ = ("from_node", "to_node", "costs")
    FROM_NODE_FIELD_NUMBER: _ClassVar[int]
    TO_NODE_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    from_node: int
    to_node: int
    costs: int
    def __init__(self, from_node: _Optional[int] = ..., to_node: _Optional[int] = ..., costs: _Optional[int] = ...) -> None: ...

class ProblemHold(_message.Message):
    __slots__ = ("node", "start", "end", "usages")
    NODE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    USAGES_FIELD_NUMBER: _ClassVar[int]
    node: int
    start: int
    end: int
    usages: int
    def __init__(self, node: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., usages: _Optional[int] = ...) -> None: ...

class Problem(_message.Message):
    __slots__ = ("tables", "node_costs", "edges", "holds", "usage_limit")
    TABLES_FIELD_NUMBER: _ClassVar[int]
    NODE_COSTS_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    USAGE_LIMIT_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[ProblemTable]
    node_costs: _containers.RepeatedScalarFieldContainer[int]
    edges: _containers.RepeatedCompositeFieldContainer[ProblemEdge]
    holds: _containers.RepeatedCompositeFieldContainer[ProblemHold]
    usage_limit: int
    def __init__(self, tables: _Optional[_Iterable[_Union[ProblemTable, _Mapping]]] = ..., node_costs: _Optional[_Iterable[int]] = ..., edges: _Optional[_Iterable[_Union[ProblemEdge, _Mapping]]] = ..., holds: _Optional[_Iterable[_Union[ProblemHold, _Mapping]]] = ..., usage_limit: _Optional[int] = ...) -> None: ...

class SolveRequest(_message.Message):
    __slots__ = ("problem", "time_limit_seconds", "gap")
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    TIME_LIMIT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    problem: Problem
    time_limit_seconds: float
    gap: float
    def __init__(self, problem: _Optional[_Union[Problem, _Mapping]] = ..., time_limit_seconds: _Optional[float] = ..., gap: _Optional[float] = ...) -> None: ...

class SolveResponse(_message.Message):
    __slots__ = ("solution", "cost", "lower_bound", "peak_usage", "solve_seconds")
    SOLUTION_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_FIELD_NUMBER: _ClassVar[int]
    PEAK_USAGE_FIELD_NUMBER: _ClassVar[int]
    SOLVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    solution: _containers.RepeatedScalarFieldContainer[int]
    cost: int
    lower_bound: int
    peak_usage: int
    solve_seconds: float
    def __init__(self, solution: _Optional[_Iterable[int]] = ..., cost: _Optional[int] = ..., lower_bound: _Optional[int] = ..., peak_usage: _Optional[int] = ..., solve_seconds: _Optional[float] = ...) -> None: ...

class SolveProgress(_message.Message):
    __slots__ = ("cost", "lower_bound")
    COST_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_FIELD_NUMBER: _ClassVar[int]
    cost: int
    lower_bound: int
    def __init__(self, cost: _Optional[int] = ..., lower_bound: _Optional[int] = ...) -> None: ...

class SolveEvent(_message.Message):
    __slots__ = ("progress", "response")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    progress: SolveProgress
    response: SolveResponse
    def __init__(self, progress: _Optional[_Union[SolveProgress, _Mapping]] = ..., response: _Optional[_Union[SolveResponse, _Mapping]] = ...) -> None: ...
