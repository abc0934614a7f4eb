"""Safetensors files as bytes, and torch.distributed.checkpoint as the oracle."""

import json
import struct
import warnings

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file


def bits(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(actual[name]), bits(tensor)), name


def random_tensor(shape, dtype):
    """Any bit pattern, NaNs included."""
    count = torch.Size(shape).numel() * dtype.itemsize
    values = torch.randint(2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8)
    return values.view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def load_with_dcp(folder):
    reader = dcp.HuggingFaceStorageReader(str(folder))
    state = {
        name: torch.zeros(stored.size, dtype=stored.properties.dtype)
        for name, stored in reader.read_metadata().state_dict_metadata.items()
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def save_shard(path, boxes):
    """`boxes` has each name's tensor and offsets."""
    info = {name: {"saved_offsets": offsets} for name, (_, offsets) in boxes.items()}
    tensors = {name: tensor.contiguous() for name, (tensor, _) in boxes.items()}
    save_file(tensors, path, {"DCP_SHARDING_INFO": json.dumps(info)})


def file_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def read_header(path):
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        return json.loads(file.read(length)), 8 + length


def _distributed(tensors, mesh_shape, dims):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    from client.python.ranks import device_mesh

    mesh = device_mesh(mesh_shape)
    return {
        name: distribute_tensor(
            tensor,
            mesh,
            [Shard(dim) if dim is not None and dim < tensor.ndim else Replicate() for dim in dims],
            src_data_rank=None,
        )
        for name, tensor in tensors.items()
    }


def save_on_ranks(path, folder, mesh_shape, dims):
    """On a rank: saves the file's tensors with mesh axis i splitting dimension `dims[i]`."""
    from safetensors.torch import load_file

    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    dcp.save(_distributed(load_file(path), mesh_shape, dims), storage_writer=writer)


def load_on_ranks(path, folder, mesh_shape, dims):
    """On a rank: checks that the folder loads as the file's tensors, split likewise."""
    from safetensors.torch import load_file

    expected = _distributed(load_file(path), mesh_shape, dims)
    state = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    assert_same_bits(
        {name: tensor.to_local() for name, tensor in state.items()},
        {name: tensor.to_local() for name, tensor in expected.items()},
    )
