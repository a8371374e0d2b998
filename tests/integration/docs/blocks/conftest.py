"""Gives each test its blocks, a folder and a server."""

import os
import sys
from pathlib import Path

import pytest
from integration.docs.manual import find
from support.server import BIN, ROOT


@pytest.fixture
def blocks(request):
    page, phrases = request.param
    return [find(page, words).text for words in phrases]


@pytest.fixture(autouse=True)
def _own_folder_and_server(api, tmp_path, monkeypatch):
    """No example can reach the default port, or write outside its folder."""
    monkeypatch.chdir(tmp_path)
    for name, value in {
        "HOME": tmp_path,
        "PATH": os.pathsep.join(map(str, [BIN, Path(sys.executable).parent, os.environ["PATH"]])),
        "PYTHONPATH": ROOT / "client/python",
        "GRADWIRE_SERVER": api.address,
        "GRADWIRE_LISTEN": "127.0.0.1:0",
        "KUBECONFIG": os.devnull,
        "OMP_NUM_THREADS": 1,
    }.items():
        monkeypatch.setenv(name, str(value))
