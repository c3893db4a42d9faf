"""URLs are only parsed here; nothing connects."""

import pytest

from harness.analysis.base.errors import UsageError
from harness.load.address import ServerAddress


@pytest.mark.parametrize(
    ("url", "api", "endpoint"),
    [
        ("localhost:8000", "http://localhost:8000/v1", None),
        (" http://localhost:8000/v1/ ", "http://localhost:8000/v1", None),
        ("https://me:word@localhost/a/v1/chat/completions", "https://localhost/a/v1", "chat"),
        ("http://[::1]:80/v1beta/openai", "http://[::1]:80/v1beta/openai", None),
    ],
)
def test_urls_as_people_write_them(url, api, endpoint):
    assert (ServerAddress.parse(url).api, ServerAddress.parse(url).endpoint) == (api, endpoint)


@pytest.mark.parametrize("url", ["ftp://localhost", "http://", "localhost:port", "http://localhost?key=1"])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(UsageError):
        ServerAddress.parse(url)
