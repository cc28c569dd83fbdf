import pytest

import stepwire as sw


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("rdma://localhost", "rdma://HOST:PORT"),
        ("rdma://localhost:70000", "rdma://HOST:PORT"),
        ("rdma://localhost:0", "'rdma://localhost:0'.*server.urls"),
        ("rdma://localhost:7000?gid=1", "it takes device, port, gid_index, ring_bytes"),
        ("rdma://localhost:7000?gid_index=256", "from 0 to 255"),
        ("rdma://localhost:7000?traffic_class=0x68", "from 0 to 255"),
        ("rdma://localhost:7000?service_level=16", "from 0 to 15"),
        ("rdma://localhost:7000?pkey_index=-1", "from 0 to 65535"),
        ("rdma://localhost:7000?port=0", "from 1 to 255"),
        ("rdma://localhost:7000?ring_bytes=16777216", "power of two from 65536 to 8388608"),
    ],
)
def test_a_mistyped_url_says_what_was_expected(url, says):
    with pytest.raises(ValueError, match=says):
        sw.connect(url)
