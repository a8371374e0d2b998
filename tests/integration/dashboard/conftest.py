import pytest
from support.dashboard import Dashboard


@pytest.fixture
def dashboard():
    """Starts a dashboard of these servers, which are stubs or addresses."""
    started = []

    def start_dashboard(*servers, flags=(), **options):
        addresses = ",".join(getattr(server, "address", server) for server in servers)
        started.append(Dashboard(f"--server={addresses}", *flags, **options))
        return started[-1]

    yield start_dashboard
    for each in started:
        each.stop()
