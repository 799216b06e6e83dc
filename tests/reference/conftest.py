"""Settings that must be made before any test imports a peer."""

import os

# A mirror may set a timeout of years to disable it. huggingface_hub 2 overflows on timeouts above 24 days.
SECONDS_PER_DAY = 24 * 60 * 60
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > SECONDS_PER_DAY:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(SECONDS_PER_DAY)
