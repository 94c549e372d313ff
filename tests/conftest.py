import gc
import os
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile

import pytest
import trio
import trustme
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

from support.batches import by_the_batch  # noqa: E402, F401
from support.blocking import forbid_blocking_calls  # noqa: E402
from support.disk import HAS_UNNAMED_FILES, Disk  # noqa: E402
from support.hub import hub  # noqa: E402, F401
from support.platforms import WINE  # noqa: E402
from support.sizes import sizes  # noqa: E402, F401
from support.victims import victims  # noqa: E402, F401
from support.web import get, get_any  # noqa: E402, F401

from cleanstop.testing import FlakyServer  # noqa: E402

pytest_plugins = ["support.matrix"]

# A cloud URL that is used by mistake meets a closed port, and no search for credentials begins.
NO_CLOUD = {
    **dict.fromkeys(
        ["AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "AZURE_STORAGE_SERVICE_ENDPOINT"], "http://127.0.0.1:1"
    ),
    **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_KEY"], "dGVzdA=="),
    "AWS_EC2_METADATA_DISABLED": "true",
    **dict.fromkeys(["GCE_METADATA_HOST", "GCE_METADATA_IP"], "127.0.0.1:1"),
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": "http://127.0.0.1:1",
}

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_configure(config):
    state = tempfile.mkdtemp(prefix="state-")  # for the salt, and the records of files that can hold none
    config.add_cleanup(lambda: shutil.rmtree(state, ignore_errors=True))
    os.environ["XDG_STATE_HOME"] = state
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # a shell's background job; child processes would inherit it
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
        signal.signal(signal.SIGHUP, lambda *_: None)  # as deaf, but a handler is not inherited
    # Hypothesis asks gc who holds its own generator, and gc does not look at what it has frozen.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed an object")
    if WINE:  # its sockets now and then refuse the byte with which Python wakes the loop; the handler still runs
        message = "Exception ignored when trying to send to the signal wakeup fd"
        config.addinivalue_line("filterwarnings", f"ignore:{message}:pytest.PytestUnraisableExceptionWarning")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and isinstance(report.longrepr, tuple):
        _require_testbed(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped:
        _require_testbed(report)
    return report


def _require_testbed(report):
    reason = report.longrepr[2].removeprefix("Skipped: ")
    if reason.startswith("testbed:") and os.environ.get("CLEANSTOP_REQUIRE_TESTBEDS") == "1":
        report.outcome = "failed"
        report.longrepr = f"CLEANSTOP_REQUIRE_TESTBEDS=1 forbids this skip: {reason}"


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, forbid_blocking_calls():
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith(("AWS_", "AZURE_", "GOOGLE_")):
                patch.delenv(name)
        for name, value in NO_CLOUD.items():
            patch.setenv(name, value)
        # Many tests start a Python, which would otherwise compile cleanstop anew.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        netrc = tmp_path_factory.mktemp("netrc") / "empty"
        netrc.touch()
        patch.setenv("NETRC", str(netrc))
        yield
        gc.unfreeze()


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """Sets aside what lives on, such as modules and pytest's reports, so that a collection after each test is quick."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=WINE)
def _no_trio_under_wine(monkeypatch):
    reason = "trio cannot start under Wine, whose sockets lack SIO_BSP_HANDLE_SELECT"
    monkeypatch.setattr(trio, "run", lambda *args, **kwargs: pytest.skip(reason))


@pytest.fixture(autouse=True)
def _blame_leaks_on_this_test():
    yield
    gc.collect()


@pytest.fixture
def disk_faults(monkeypatch):
    """Watches, fails or holds writes, syncs, renames and removals, until the test ends."""
    return Disk(monkeypatch.setattr)


@pytest.fixture(params=["unnamed", "named"])
def naming(request, disk_faults):
    """Both ways to stage a file: with O_TMPFILE, and under a temp name."""
    if request.param == "named":
        disk_faults.without_unnamed_files()
    elif not HAS_UNNAMED_FILES:
        pytest.skip("O_TMPFILE exists only on Linux")
    return request.param


@pytest.fixture
def server():
    with FlakyServer() as server:
        yield server


@pytest.fixture
def tls_server(tmp_path_factory, monkeypatch):
    """A server whose authority is trusted through SSL_CERT_FILE."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    authority.cert_pem.write_to_path(path := tmp_path_factory.mktemp("tls") / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    with FlakyServer(ssl_context=context) as server:
        yield server


@pytest.fixture
def small_disk(tmp_path_factory):
    """`small_disk(size)` mounts a real filesystem of that many bytes, and returns its folder."""
    mounted = []

    def mount(size=8 * 2**20, inodes=None):
        if sys.platform != "linux":
            pytest.skip("tmpfs exists only on Linux")
        folder = tmp_path_factory.mktemp("disk")
        options = f"size={size}" + (f",nr_inodes={inodes}" if inodes else "")
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]
        try:
            subprocess.run(command, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("testbed: cannot mount a tmpfs; run as root, or under `unshare -rm`")
        mounted.append(folder)
        return folder

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(params=["httpx", "fast"])
def engine(request):
    """Each value of `engine=` that HTTP tests run on."""
    return request.param
