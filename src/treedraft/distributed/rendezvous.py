"""How ranks find each other: on loopback if rank 0 starts them, and otherwise through torchrun's store."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from treedraft.distributed.channel import Channel
from treedraft.distributed.group import TPGroup
from treedraft.errors import TreedraftError

_LOOPBACK = "127.0.0.1"
_PATIENCE = timedelta(minutes=10)  # for a rank to arrive, or to reach a collective that it has been ordered to
# A machine that goes silent is given up after 20 s.
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 20_000}
_TOKEN_BYTES = 32
_POLL_SECONDS = 5


def start_worker() -> tuple[subprocess.Popen[bytes], Channel]:
    """A module of its own, since multiprocessing would import the caller's script again."""
    ours, theirs = socket.socketpair()
    with theirs:  # once only the child holds that end, its death closes the line
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "treedraft.engine.worker", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for rank 0 to handle
        )
    return process, Channel(ours)


def host_store() -> distributed.TCPStore:
    listener = socket.create_server((_LOOPBACK, 0))  # left to itself, the store listens on every interface
    port = listener.getsockname()[1]
    return distributed.TCPStore(_LOOPBACK, port, None, True, _PATIENCE, master_listen_fd=listener.detach())


def local_store(port: int) -> distributed.Store:
    return distributed.TCPStore(_LOOPBACK, port, timeout=_PATIENCE)


def torchrun_store() -> distributed.Store:
    store, _, _ = next(distributed.rendezvous("env://", timeout=_PATIENCE))
    return distributed.PrefixStore(f"treedraft/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def call(store: distributed.Store, index: int) -> Channel:
    """Rank 0's side of `await_call`."""
    try:
        host, port, token = store.get(f"line/{index}").decode().split()
        connection = socket.create_connection((host, int(port)), _PATIENCE.total_seconds())
        connection.sendall(token.encode())
    except (OSError, distributed.DistError) as error:
        raise TreedraftError(f"Rank {index} cannot be reached ({error}). Check its log and the network.") from None
    return _across_machines(connection)


def await_call(store: distributed.Store, index: int) -> Channel:
    """Listens until rank 0 calls. Nothing is unpickled from a caller that has not read the token in the store."""
    (family, host), token = _own_address(), secrets.token_hex(_TOKEN_BYTES // 2)
    with socket.create_server((host, 0), family=family) as listener:
        listener.settimeout(_POLL_SECONDS)
        store.set(f"line/{index}", f"{host} {listener.getsockname()[1]} {token}")
        while True:  # rank 0 may be downloading a drafter
            try:
                connection, _ = listener.accept()
            except TimeoutError:
                _check_alive(store)
                continue
            connection.settimeout(_POLL_SECONDS)
            with contextlib.suppress(OSError):
                if secrets.compare_digest(connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL), token.encode()):
                    return _across_machines(connection)
            connection.close()


def join_ranks(store: distributed.Store, index: int, count: int, device: torch.device, is_local: bool) -> TPGroup:
    """The group is not registered with torch.distributed, so a process may have any number, beside its own."""
    group, kinds = distributed.ProcessGroup(store, index, count), distributed.ProcessGroup.BackendType
    kind, connect = (kinds.NCCL, _nccl) if device.type == "cuda" else (kinds.GLOO, _gloo)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, connect(store, index, count, is_local))
    ranks = TPGroup(index, count, group)
    ranks.warm_up(device)
    return ranks


def _check_alive(store: distributed.Store) -> None:
    try:
        store.num_keys()
    except distributed.DistError:
        raise TreedraftError("torchrun's first node ended before rank 0 had started. Its log says why.") from None


def _nccl(store: distributed.Store, index: int, count: int, is_local: bool) -> Any:
    if not distributed.is_nccl_available():
        raise TreedraftError("tensor_parallel on GPUs needs NCCL, which this build of PyTorch lacks.")
    if is_local:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL has no other way to be told
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = _PATIENCE
    return distributed.ProcessGroupNCCL(store, index, count, options)


def _gloo(store: distributed.Store, index: int, count: int, is_local: bool) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._timeout = _PATIENCE
    if not is_local and (interface := os.environ.get("GLOO_SOCKET_IFNAME")):
        options._devices = [gloo.create_device(interface=interface)]
    else:
        options._devices = [gloo.create_device(hostname=_LOOPBACK if is_local else _own_address()[1])]
    return gloo(store, index, count, options)


def _own_address() -> tuple[socket.AddressFamily, str]:
    """On the route to torchrun's first node. Connecting a datagram socket sends nothing."""
    found = socket.getaddrinfo(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return family, probe.getsockname()[0]


def _across_machines(connection: socket.socket) -> Channel:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Channel(connection)
