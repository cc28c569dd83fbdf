"""The command as a process, and a scraper."""

import http.client
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tests.support.sites import PATIENCE

COMMAND = Path(sys.executable).with_name("stepwire")
WITHOUT_LIBIBVERBS = Path(__file__).parents[2] / "ci/without-libibverbs"
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def run(*arguments, under=(), **options):
    return subprocess.run([*under, COMMAND, *arguments], timeout=PATIENCE, **PIPES | options)


def get(url, path, **headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def scrape(url, **headers):
    """Each sample's value, by its name and then its labels' values."""
    status, text = get(url, "/metrics", **headers)
    assert status == 200
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
