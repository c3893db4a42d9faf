"""Keeps a test's host names away from the machine's name servers, in the test's own process."""

import socket


def resolve_only(monkeypatch, ips_by_name):
    real = socket.getaddrinfo

    def numeric_only(host, port, family=0, type=0, proto=0, flags=0):
        return real(ips_by_name.get(host, host), port, family, type, proto, flags | socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", numeric_only)
