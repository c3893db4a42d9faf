"""Addresses are only parsed here; nothing connects, and no name is looked up."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.analysis.base.errors import UsageError
from harness.engines.ollama.address import server_address
from tests.config.resolver import resolve_only


@pytest.mark.parametrize(
    ("text", "url", "local"),
    [
        ("", "http://127.0.0.1:11434", True),
        (":8080", "http://127.0.0.1:8080", True),
        ("0.0.0.0", "http://127.0.0.1:11434", True),
        (' "127.0.0.2:5" ', "http://127.0.0.2:5", True),
        ("LocalHost", "http://localhost:11434", True),
        ("::1", "http://[::1]:11434", True),
        ("[::]", "http://[::1]:11434", True),
        ("[::1]:1337", "http://[::1]:1337", True),
        ("203.0.113.7", "http://203.0.113.7:11434", False),
        ("box.example", "http://box.example:11434", False),
        ("http://box.example", "http://box.example:80", False),
        ("https://box.example/", "https://box.example:443", False),
        ("https://box.example:8443/llm/ollama/", "https://box.example:8443/llm/ollama", False),
        ("box.example:1234/llm", "http://box.example:1234/llm", False),
    ],
)
def test_spellings_of_ollama_host(monkeypatch, text, url, local):
    resolve_only(monkeypatch, {})
    monkeypatch.setenv("OLLAMA_HOST", text)
    address = server_address(None)
    assert (address.url, address.local) == (url, local)


def test_the_option_goes_before_the_variable():
    assert server_address("box.example:7").url == "http://box.example:7"


def test_this_machine_by_name_is_local(monkeypatch):
    resolve_only(monkeypatch, {})
    assert server_address(socket.gethostname()).local


def test_credentials_are_kept_apart():
    address = server_address("https://me:p%40ss/w@rd@box.example")
    assert address.credentials == ("me", "p@ss/w@rd")
    assert address.url == "https://box.example:443"
    assert "ss/w" not in repr(address)


@pytest.mark.parametrize("text", ["me:secret@box:99999", "ftp://me:secret@box", "box:port", "a b", "[box]:1", "b/?k=1"])
def test_a_wrong_address_is_refused_without_its_password(text):
    with pytest.raises(UsageError, match=r"ollama\.host is not") as caught:
        server_address(text)
    assert "secret" not in str(caught.value)


@given(st.text("ah1.:/@[]%- é", min_size=1))
def test_any_text_is_an_address_or_a_usage_error(text):
    try:
        assert "@" not in server_address(text).url
    except UsageError as error:
        assert error.remedy
