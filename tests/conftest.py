import os

from hypothesis import HealthCheck, settings

# A loaded machine must not fail a property, and CI must give the same verdict every time.
settings.register_profile(
    "ibacm",
    deadline=None,
    derandomize="CI" in os.environ,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("ibacm")
