"""Whether a server runs on this machine. Only then are this machine's GPUs and their power the server's."""

import contextlib
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

import psutil

_Ip = IPv4Address | IPv6Address
# Programs that listen here only to forward to another machine.
_TUNNELS = ("ssh", "sshd", "sshd-session", "autossh", "kubectl", "oc", "socat", "cloudflared")
_LOOPBACK = {ip_address("127.0.0.1"), ip_address("::1")}


def runs_here(host: str, port: int) -> bool:
    """It connects to nothing. A port of this machine at which nothing listens yet counts."""
    own = _own_ips(host)
    return bool(own) and not _is_tunnel(own, port)


def is_own_host(host: str) -> bool:
    """Whether a connection to it ends on this machine, if only at a tunnel."""
    return bool(_own_ips(host))


def _own_ips(host: str) -> set[_Ip]:
    """Those of the host's addresses that are this machine's."""
    host = host.lower()
    if host == "localhost" or host.endswith(".localhost"):
        return _LOOPBACK
    interfaces = _interface_ips()
    if host == socket.gethostname().lower():  # which need not resolve
        return _LOOPBACK | interfaces | _resolved(host)
    ips = _resolved(host)
    if any(ip.is_unspecified for ip in ips):  # a connection to 0.0.0.0 goes to the loopback
        return _LOOPBACK
    return {ip for ip in ips if ip.is_loopback or ip in interfaces}


def _resolved(host: str) -> set[_Ip]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    return {_ip(str(address[0])) for *_, address in found}


def _interface_ips() -> set[_Ip]:
    entries = (entry for interface in psutil.net_if_addrs().values() for entry in interface)
    return {_ip(entry.address) for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)}


def _is_tunnel(ips: set[_Ip], port: int) -> bool:
    """The system names a listener only to its own user and to root, so another user's tunnel passes for a server."""
    with contextlib.suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status != psutil.CONN_LISTEN or not connection.pid:
                continue
            if not connection.laddr or connection.laddr.port != port:
                continue
            ip = _ip(connection.laddr.ip)
            if (ip in ips or ip.is_unspecified) and psutil.Process(connection.pid).name() in _TUNNELS:
                return True
    return False


def _ip(text: str) -> _Ip:
    """Without an interface's name after it, and as IPv4 if that is what it wraps."""
    ip = ip_address(text.partition("%")[0])
    if isinstance(ip, IPv6Address) and ip.ipv4_mapped:
        return ip.ipv4_mapped
    return ip
