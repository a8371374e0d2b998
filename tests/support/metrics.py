"""A server's HTTP port."""

import contextlib
import http.client


def http_address(server):
    return server.http_address.replace("0.0.0.0", "127.0.0.1")


def get(server, path):
    with contextlib.closing(http.client.HTTPConnection(http_address(server), timeout=60)) as link:
        link.request("GET", path)
        response = link.getresponse()
        return response.status, response.read().decode()


def scrape(server):
    lines = [
        line.rsplit(" ", 1) for line in get(server, "/metrics")[1].splitlines() if line[0] != "#"
    ]
    return {name.removeprefix("gradwire_"): float(value) for name, value in lines}
