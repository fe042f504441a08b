import os

import pytest
from hypothesis import HealthCheck, settings

# Set before torch loads: its threads would otherwise spin between calls, which starves a busy machine.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

pytest.register_assert_rewrite("exact", "helpers", "samples")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
