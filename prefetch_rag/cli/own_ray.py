"""A command uses the Ray cluster that `RAY_ADDRESS` names, or else starts a private one."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Ray reads these when it is imported.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, it keeps Ray's ports on loopback
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}


def is_foreign_cluster() -> bool:
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


@contextmanager
def running_ray() -> Iterator[None]:
    if not is_foreign_cluster():
        os.environ.update(_PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.setdefault("RAY_DATA_DISABLE_PROGRESS_BARS", "1")
    import ray

    # Ray Data sets its own level when it is imported, and writes to standard output.
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as home:
        try:
            if is_foreign_cluster():
                ray.init(logging_level=logging.ERROR, log_to_driver=False)
            else:
                _start(Path(home))
            yield
        finally:
            ray.shutdown()
            logging.disable(logging.NOTSET)


def _start(home: Path) -> None:
    """Start a private Ray that contacts nothing outside this machine.

    Even with its statistics off, Ray asks the clouds' metadata services where it runs, unless a
    file in the home folder tells it. So its daemons get a home of their own, and its workers ours.
    """
    import ray

    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    ours = str(Path.home())
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    try:
        ray.init(
            "local",
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": {"HOME": ours}},
        )
    finally:
        os.environ["HOME"] = ours
