"""`rollouts`, with a prompt's pages read once for all its samples, and by each sample for itself."""

from unittest import mock

from jaxllm.bench import WORKLOADS, run_workloads, summary
from jaxllm.engine.scheduling.plan import Plan


def workloads():
    yield "read once", WORKLOADS["rollouts"]
    with mock.patch.object(Plan, "shares_page", lambda *_: False):
        yield "read by each", WORKLOADS["rollouts"]


if __name__ == "__main__":
    for result in run_workloads(workloads(), {}, {}):
        print(summary(result), flush=True)
