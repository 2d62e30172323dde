"""`python -m accuracy_kit.trainer JOB EVENTS_FD WAITS_FD`, as the launcher starts it."""

import json
import sys

from accuracy_kit.records import gc_pause

with gc_pause.loading():
    from accuracy_kit.launch.reference import Job
    from accuracy_kit.trainer import processes

processes.run(Job.model_validate(json.loads(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]))
