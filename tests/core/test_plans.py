"""Operations of several calls, stepped by hand."""

import pytest

from resilient_infer import Attempt, Outcome, Policy, Reason
from resilient_infer._core.terms import Ending, Kind
from resilient_infer._triton.core import plans
from resilient_infer._triton.core.terms import ModelState, Operation, TritonSpec, UnknownRegion

from .world import REFUSAL, World

KEY = Operation.LOAD, "m"


def done(address, reply="reply"):
    return Ending(None, reply, address=address)


def failure(address, outcome):
    return Ending(Reason.NO_RETRY_LEFT, f"{address} said no", (Attempt(address, "first", 0.0, outcome),))


def run(plan, answer, endings=None):
    """Returns the result, and the addresses of each batch of requests."""
    batches = []
    try:
        while True:
            legs = plan.send(endings)
            endings = [answer(leg) for leg in legs]
            if addresses := [leg.spec.address or "any" for leg in legs if leg.request == "load"]:
                batches.append(addresses)
    except StopIteration as stop:
        return stop.value, batches


def load(world):
    return plans.plan_for(
        world.triton, TritonSpec(Kind.CONTROL, operation=Operation.LOAD, subject="m"), Policy(), "load", float
    )


def answering(serving="", **outcomes):
    def answer(leg):
        address = leg.spec.address or "a"
        if leg.request is plans.Question.MODEL_READY:
            return done(address, address in serving)
        return failure(address, outcomes[address]) if address in outcomes and leg.request == "load" else done(address)

    return answer


def test_a_load_goes_to_one_then_to_all_that_lack_the_model_and_a_reload_rolls():
    assert run(load(World(5)), answering(serving="de"))[1] == [["any"], ["b", "c"], ["d"], ["e"]]


def test_a_bad_model_stops_at_the_first_replica():
    world = World()
    assert run(load(world), answering(a=Outcome.FAULT))[1] == [["any"]]
    assert not world.triton.entries


def test_a_refused_reload_stops_rolling_and_says_who_has_it():
    (ending,), batches = run(load(World()), answering(serving="bc", b=Outcome.FAULT))
    assert (batches, ending.reason, ending.reply) == ([["any"], ["b"]], Reason.PARTIAL, "b said no")
    assert [(each.replica, each.outcome) for each in ending.attempts] == [("a", Outcome.SUCCESS), ("b", Outcome.FAULT)]


def test_a_load_that_is_cancelled_half_way_is_remembered():
    world = World()
    plan = load(world)
    next(plan)
    plan.send([done("a")])
    assert world.triton.is_ours("m")


def test_a_load_that_keeps_killing_a_replica_is_given_up():
    world = World()
    connection, answer = world.cluster.membership.connection("b"), answering(b=Outcome.LOST)
    assert run(load(world), answer)[0][0].reason is None
    assert [run(plans.restore(world.triton, connection, float), answer)[1] for _ in range(4)] == [
        [["b"]],
        [["b"]],
        [],
        [],
    ]
    assert not world.triton.is_restoring(connection)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_restore_loads_nothing_that_another_has_meanwhile_found_to_be_withdrawn(has_index):
    world = World(2)
    world.triton.add_model("m", "load", may_lack_index=not has_index)
    connections = [world.cluster.membership.connection(address) for address in "ab"]
    assert all(world.triton.claim_model(each, "m", 0.0) for each in connections)
    first, second = (plans.restore(world.triton, each, float) for each in connections)

    def answer(leg):
        index = {"m": ModelState.UNLOADED} if has_index else None
        return done(leg.spec.address, index if leg.request is plans.Question.INDEX else False)

    asked = next(second)
    assert run(first, answer)[1] == [] and not world.triton.is_ours("m")
    # With an index, the second may have been answered before the unload had begun anywhere else.
    stale = [done(leg.spec.address, {} if has_index else None) for leg in asked]
    assert run(second, answer, stale)[1] == []


def test_a_model_that_is_about_to_be_restored_is_waited_for_though_probes_find_it_missing():
    world = World(1)
    run(load(world), answering())
    world["a"].set("missing")
    job = world.start(policy=Policy(idempotent=False))
    world.run(10)
    assert (job.ended, len(job.sent)) == (None, 1)
    world["a"].set("up")
    run(plans.restore(world.triton, world.cluster.membership.connection("a"), lambda: world.now), answering())
    world.run(0.2)
    assert job.reason is None


def sent_to_b(world, operation):
    """The spec of the request that a plan makes of "b"."""
    specs = []

    def answer(leg):
        if leg.request == "load" and leg.spec.address == "b":
            specs.append(leg.spec)
        return answering()(leg)

    if operation == "restore":
        connection = world.cluster.membership.connection("b")
        run(load(world), answering(b=Outcome.NOT_SENT))
        run(plans.restore(world.triton, connection, float), answer)
    else:
        spec = TritonSpec(Kind.CONTROL, operation=operation, subject="m")
        run(plans.plan_for(world.triton, spec, Policy(), "load", float), answer)
    (spec,) = specs
    return spec


@pytest.mark.parametrize("operation", [Operation.LOAD, "restore"])
def test_a_load_under_way_outlasts_a_brief_silence_but_not_a_long_one(operation):
    world = World()
    spec = sent_to_b(world, operation)
    world["b"].set("frozen")
    world.after(4, world["b"].set, "up")
    assert world.call(spec=spec).reason is None

    world["b"].set("frozen")
    job = world.call(spec=spec)
    assert job.reason is Reason.NO_RETRY_LEFT
    assert plans.LOAD_PATIENCE <= job.took < plans.LOAD_PATIENCE + 2


def test_a_replica_that_is_already_silent_holds_up_no_load_and_a_frozen_one_no_setting():
    world = World()
    specs = [sent_to_b(world, Operation.SETTINGS), sent_to_b(world, Operation.LOAD)]
    world["b"].set("frozen")
    jobs = [world.call(spec=spec) for spec in specs]
    assert [job.reason for job in jobs] == [Reason.NO_RETRY_LEFT] * 2
    assert max(job.took for job in jobs) < 2


@pytest.mark.parametrize(
    ("refusal", "reason"),
    [
        (UnknownRegion(Outcome.CALLER_ERROR), Reason.CALLER_ERROR),
        (REFUSAL["missing"], Reason.UNKNOWN_MODEL),
    ],
    ids=["region", "model"],
)
def test_only_a_request_that_was_sent_after_a_restore_shows_that_it_did_not_help(refusal, reason):
    world = World(1)
    connection, state = world.cluster.membership.connection("a"), world.triton
    run(load(world), answering())
    state.add_region(connection, "system/r", "register")

    def start():
        return world.start(spec=TritonSpec(Kind.INFER, "m", uses_shared_memory=True), duration=lambda _: 1)

    def refuse(job):
        world["a"].reply(job.sent[-1], refusal)
        world.run(0.01)

    first, overtaken = start(), start()
    refuse(first)
    assert state.is_restoring(connection)
    run(plans.restore(world.triton, connection, lambda: world.now), answering())
    refuse(overtaken)
    assert not state.is_restoring(connection)
    world.run(3)
    assert (first.reason, overtaken.reason) == (None, None)

    later = start()
    refuse(later)
    world.run(1)
    assert later.reason is reason
