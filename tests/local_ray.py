"""Keep a Ray that a test starts on this machine."""

import secrets


def variables(home):
    """Even with its statistics off, Ray asks the clouds' metadata services where it is, and reports that they are off.

    A cluster file in `home` prevents the first, and an address that is no URL the second.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray replaces 127.0.0.1 by the address that the world sees
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "GLOO_SOCKET_IFNAME": "lo",
    }
