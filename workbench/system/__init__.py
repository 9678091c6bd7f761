"""What any part may need: errors, storage, child processes and the host."""

import os

# Libraries read these as they start, here or in a child process, and then keep no usage statistics.
os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # the one library that would talk in a sweep's own process
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # it shows several, even for a cached model
