from support.checks import wait_for
from support.control_scripts import members, says, script_job, tell, working


def holder(namespace):
    return namespace.kubectl("get", "lease", "--output=jsonpath={.items[0].spec.holderIdentity}")


def test_a_new_leader_carries_on_and_sees_what_changed_meanwhile(namespace):
    steady, reborn = namespace.apply(script_job("steady"), script_job("reborn"))
    before, old = working(steady, 1), working(reborn, 1)
    leader = holder(namespace)

    namespace.kubectl("delete", "pod", leader, "--wait=false")
    reborn.delete()
    namespace.apply(script_job("reborn"))

    assert members(working(reborn, 1)) != members(old)
    assert holder(namespace) not in ("", leader)
    wait_for(lambda: len(reborn.pods()) == 1, "the old job's pod to go")
    tell(steady, "finish")
    after = steady.wait_for_phase("Succeeded")
    assert (after["run"]["attempt"], members(after)) == (1, members(before))


def test_an_agent_that_hangs_delays_no_other_job(namespace):
    # It takes connections on the agent's port, and never answers.
    deaf = "import socket, time; s = socket.create_server(('', 9480)); time.sleep(999)"
    container = {"name": "worker", "command": ["python", "-c", deaf]}
    workers = {"podTemplate": {"spec": {"containers": [container]}}}
    hanging = namespace.apply(script_job("hanging", "", workers, terminationGracePeriodSeconds=0))
    says(hanging, "Working", "Starting")

    assert namespace.apply(script_job("other", "")).wait_for_phase("Succeeded")["restarts"] == 0
    assert hanging.status()["phase"] == "Running"


def test_a_leader_whose_lease_is_taken_stands_down_without_a_container_restart(namespace):
    leader = holder(namespace)
    lease = namespace.kubectl("get", "lease", "--output=name").strip()
    taken = '{"spec": {"holderIdentity": "a-rival", "leaseDurationSeconds": 3}}'
    namespace.kubectl("patch", lease, "--type=merge", "--patch", taken)
    job = namespace.apply(script_job("meanwhile", ""))

    wait_for(lambda: "Lost the lead" in namespace.kubectl("logs", leader), "it to stand down")
    assert job.wait_for_phase("Succeeded")["run"]["serial"] == 1
    (pod,) = (pod for pod in namespace.operator_pods() if pod["metadata"]["name"] == leader)
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
