"""The launcher starts the ranks with `python -m accuracy_kit.reference JOB EVENTS_FD WAITS_FD`."""

import json
import sys

from accuracy_kit.records import gc_pause

with gc_pause.loading():
    from accuracy_kit.launch.reference import Job
    from accuracy_kit.reference import processes

job, events, waits = sys.argv[1:]
processes.run(Job.model_validate(json.loads(job)), int(events), int(waits))
