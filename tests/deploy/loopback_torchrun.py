"""The real torchrun, except that its store listens on loopback. It has no flag for that."""

import socket

from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous


def loopback_store(host, port, world_size, is_master, timeout, **options):
    assert host in ("127.0.0.1", "localhost")
    if is_master:
        options["master_listen_fd"] = socket.create_server(("127.0.0.1", port)).detach()
    return TCPStore("127.0.0.1", port, world_size, is_master, timeout, **options)


if __name__ == "__main__":
    arguments = run.parse_args(None)
    assert arguments.rdzv_backend == "static", "any other rendezvous would listen on every address"
    assert arguments.master_port
    assert not arguments.standalone
    static_tcp_rendezvous.TCPStore = loopback_store
    socket.getfqdn = lambda name="": "localhost"
    run.run(arguments)
