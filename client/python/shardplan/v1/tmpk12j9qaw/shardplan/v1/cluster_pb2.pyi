from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Link(_message.Message):
    __slots__ = ("bytes_per_second", "latency_seconds")
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    LATENCY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    bytes_per_second: float
    latency_seconds: float
    def __init__(self, bytes_per_second: _Optional[float] = ..., latency_seconds: _Optional[float] = ...) -> None: ...

class Cluster(_message.Message):
    __slots__ = ("profile", "devices_per_host", "memory_bytes", "memory_bytes_per_second", "float16_flops", "float32_flops", "float64_flops", "flops_efficiency", "bandwidth_efficiency", "launch_seconds", "collective_seconds", "overlap", "within_host", "between_hosts")
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    DEVICES_PER_HOST_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    FLOAT16_FLOPS_FIELD_NUMBER: _ClassVar[int]
    FLOAT32_FLOPS_FIELD_NUMBER: _ClassVar[int]
    FLOAT64_FLOPS_FIELD_NUMBER: _ClassVar[int]
    FLOPS_EFFICIENCY_FIELD_NUMBER: _ClassVar[int]
    BANDWIDTH_EFFICIENCY_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    OVERLAP_FIELD_NUMBER: _ClassVar[int]
    WITHIN_HOST_FIELD_NUMBER: _ClassVar[int]
    BETWEEN_HOSTS_FIELD_NUMBER: _ClassVar[int]
    profile: str
    devices_per_host: int
    memory_bytes: int
    memory_bytes_per_second: float
    float16_flops: float
    float32_flops: float
    float64_flops: float
    flops_efficiency: float
    bandwidth_efficiency: float
    launch_seconds: float
    collective_seconds: float
    overlap: float
    within_host: Link
    between_hosts: Link
    def __init__(self, profile: _Optional[str] = ..., devices_per_host: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., memory_bytes_per_second: _Optional[float] = ..., float16_flops: _Optional[float] = ..., float32_flops: _Optional[float] = ..., float64_flops: _Optional[float] = ..., flops_efficiency: _Optional[float] = ..., bandwidth_efficiency: _Optional[float] = ..., launch_seconds: _Optional[float] = ..., collective_seconds: _Optional[float] = ..., overlap: _Optional[float] = ..., within_host: _Optional[_Union[Link, _Mapping]] = ..., between_hosts: _Optional[_Union[Link, _Mapping]] = ...) -> None: ...
