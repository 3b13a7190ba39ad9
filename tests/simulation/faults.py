"""What goes wrong, and the run that puts it all together."""

import random
from dataclasses import replace
from functools import partial

from evictd_core.errors import InputError
from evictd_proto.v1 import operator_pb2 as operator
from tests.simulation.scenario import FIRST_SPILLING_SEED, TARGET, TIGHT_SEEDS, draw, with_spilling
from tests.simulation.versions import RELEASED
from tests.simulation.world import KEEPALIVE, Daemon, Team, World

STORM = 20.0
LONGEST_FAULT = 8.0
LONGEST_ABSENCE = 20.0


def simulate(seed, trace=None, faults=None):
    """Raises AssertionError if a promise is broken. Returns a count of what the run went through."""
    rng = random.Random(seed)
    scenario, usual_faults = draw(rng), FAULTS
    if seed in TIGHT_SEEDS:
        scenario.config = replace(scenario.config, tight=True)
    if seed >= FIRST_SPILLING_SEED:
        scenario, usual_faults = with_spilling(scenario, rng), FAULTS + 2 * DISK_FAULTS
    world = World(scenario, rng, trace)
    world.note(world.scenario)
    world.after(rng.choice([0, 0, 0, 7]), lambda: start_daemon(world))
    for numbers in world.scenario.teams:
        world.after(rng.choice([0, 0, 1, 6]), lambda numbers=numbers: start_team(world, numbers))
    for _ in range(rng.randint(2, 10)):
        world.after(rng.uniform(0, STORM), partial(strike, world, rng.choice(faults or usual_faults)))
    world.run(STORM)

    world.delay = 0.01
    override(world, paused=False)
    world.run(max(LONGEST_FAULT + 2, world.faults_end - STORM))
    world.is_calm = True
    world.run(rng.choice([0, 0, 0, 0, 15]))
    world.growing = False
    if RELEASED:
        return world.seen
    for _ in range(70):
        world.run(1)
        if not (unsettled := world.promises.unsettled() or world.disk.unsettled()):
            return world.seen
    raise AssertionError(f"no convergence: {unsettled}")


def strike(world, fault):
    team = world.rng.choice(list(world.teams.values())) if world.teams else None
    if team and world.daemon:
        rank, seconds = world.rng.choice(team.ranks), world.rng.uniform(0, LONGEST_FAULT)
        world.note("FAULT", fault.__name__, "rank", rank.number, f"{seconds:.1f} s")
        world.seen[fault.__name__] += 1
        fault(world, team, rank, seconds)


def start_daemon(world):
    world.daemon = Daemon(world)
    world.tell("daemon_started")


def start_team(world, numbers):
    rows = world.rng.choice([0, 0, 0, 500, 3000])
    specs = world.scenario.tables(numbers[0])
    world.note("start", numbers, "with rows", rows)
    restored = {spec.name: rows for spec in specs if spec.evictable}
    if world.scenario.spills:
        restored |= {spec.name: rows * world.rng.choice([0, 3]) for spec in specs if spec.spill_of}
    world.teams[numbers] = Team(world, numbers, restored)


def override(world, **changes):
    now = {"memory_target": world.overrides.memory_target or None, "paused": world.overrides.paused}
    world.overrides = operator.Overrides(**now | changes)
    if daemon := world.daemon:
        daemon.machine.override(world.overrides)
        daemon.after(0, daemon.pump)


def slow_network(world, team, rank, seconds):
    world.delay = world.rng.choice([0.1, 0.5])
    world.after(seconds, lambda: setattr(world, "delay", 0.01))


def broken_stream(world, team, rank, seconds):
    if rank.link:
        rank.link.sever(daemon_notices=world.rng.choice([None, 30]))


def partition(world, team, rank, seconds):
    world.unreachable_until[rank.number] = world.now + seconds
    if seconds > KEEPALIVE and (link := rank.link):
        world.after(KEEPALIVE, lambda: link.sever(daemon_notices=30))


def stalled_trainer(world, team, rank, seconds):
    team.stopped_until = max(team.stopped_until, world.now + seconds)


def stopped_worker(world, team, rank, seconds):
    rank.stopped_until = world.now + seconds
    stalled_trainer(world, team, rank, seconds)


def killed_worker(world, team, rank, seconds, *, goodbye=False):
    numbers = tuple(member.number for member in team.ranks)
    team.alive = False
    del world.teams[numbers]
    for member in team.ranks:
        member.alive = False
        member.host.changes += 1
        if link := member.link:
            if goodbye:
                member.machine.leave()
                if request := member.machine.poll(world.now + 1):
                    link.send(link.up, request)
            world.after(
                0.2 * goodbye, lambda link=link: link.sever(daemon_notices=world.rng.choice([None, 30]))
            )
    world.after(seconds, lambda: start_team(world, numbers))


def leaving_worker(world, team, rank, seconds):
    killed_worker(world, team, rank, seconds, goodbye=True)


def removed_worker(world, team, rank, seconds):
    """An operator removes a dead rank, just before its replacement comes."""
    killed_worker(world, team, rank, LONGEST_FAULT)

    def remove():
        job = world.daemon and world.daemon.machine.job
        worker = job and job.roster.workers.get(rank.number)
        if worker and world.now - worker.heard_at > 5:
            world.daemon.machine.remove_rank(rank.number, world.now)

    world.after(seconds, remove)


def restarted_daemon(world, team, rank, seconds):
    world.daemon.alive, world.daemon = False, None
    for other in world.ranks:
        if other.link:
            other.link.sever()
    world.after(seconds / 2, lambda: start_daemon(world))


def stopped_daemon(world, team, rank, seconds):
    world.daemon.stopped_until = world.now + seconds
    for link in [other.link for other in world.ranks if other.link and seconds > KEEPALIVE]:
        world.after(KEEPALIVE, link.sever)


def burst(world, team, rank, seconds):
    team.burst = world.rng.choice([20, 200])


def shifted_load(world, team, rank, seconds):
    team.rate = world.rng.choice([0, 1, 30, 400])


def new_target(world, team, rank, seconds):
    override(world, memory_target=int(TARGET * world.rng.choice([0.25, 0.5, 0.9, 1.5])))


def pause(world, team, rank, seconds):
    override(world, paused=True)
    world.after(seconds, lambda: override(world, paused=False))


def failing_eviction(world, team, rank, seconds):
    if len(team.ranks) == 1:  # a store that fails on one copy alone breaks promise 7 by itself
        team.failing_until = world.now + seconds


def lasting(world, seconds):
    seconds *= LONGEST_ABSENCE / LONGEST_FAULT
    world.faults_end = max(world.faults_end, world.now + seconds + 2)
    return seconds


def long_evaluation(world, team, rank, seconds):
    stalled_trainer(world, team, rank, lasting(world, seconds))


def long_partition(world, team, rank, seconds):
    partition(world, team, rank, lasting(world, seconds))


def lowered_target_with_a_rank_away(world, team, rank, seconds):
    world.rng.choice([long_evaluation, long_partition])(world, team, rank, LONGEST_FAULT)
    override(world, memory_target=int(TARGET * world.rng.choice([0.25, 0.5])))


def idle_table(world, team, rank, seconds):
    world.idle.add(world.rng.choice(rank.specs).name)


def neighbour(world, team, rank, seconds):
    """It leaves less than `min_free`, by a little or by more than the tables hold."""
    host = rank.host
    short_by = world.rng.choice([0.05, 0.3, 2]) * host.table_bytes
    taken = max(0, int(host.free - 0.05 * host.total + short_by))
    change_neighbour(host, taken)
    world.after(lasting(world, seconds), lambda: change_neighbour(host, -taken))


def leak(world, team, rank, seconds):
    """A neighbour that takes whatever is freed."""
    host, until = rank.host, world.now + lasting(world, seconds)
    greed = world.rng.choice([0.05, 0.3])  # the larger reaches the floor of the episode in two cuts

    def grow():
        host.neighbour += max(0, int(host.free - 0.05 * host.total + greed * host.table_bytes))
        if world.now + 1 < until:
            world.after(1, grow)
        else:
            change_neighbour(host, -host.neighbour)

    grow()


def change_neighbour(host, by):
    host.neighbour = max(0, host.neighbour + by)
    host.changes += 1


def slip_at_a_start(world, team, rank, seconds):
    held = sum(other.charged for other in world.ranks)
    world.config = replace(world.config, memory_target=world.rng.choice([4, held // 1000 + 1]))
    restarted_daemon(world, team, rank, seconds / 4)
    world.after(seconds, lambda: reload(world, world.scenario.config))


def slip_at_a_reload(world, team, rank, seconds):
    reload(world, replace(world.config, memory_target=4))
    world.after(seconds, lambda: reload(world, world.scenario.config))


def reload(world, config):
    if daemon := world.daemon:
        try:
            daemon.machine.reconfigure(config)
        except InputError:
            return
        daemon.after(0, daemon.pump)
    world.config = config


def next_job(world, team, rank, seconds):
    """The job is killed, and another calls under a new name."""
    if len(world.teams) == len(world.scenario.teams):
        for old in list(world.teams.values()):
            killed_worker(world, old, old.ranks[0], seconds)
        world.job_name += "'"
        world.faults_end = max(world.faults_end, world.now + seconds + 7)


def three_faults(world, team, rank, seconds):
    """The daemon restarts, a rank is replaced, and no holder of an old allowance can call."""
    restarted_daemon(world, team, rank, 0)
    killed_worker(world, team, rank, 0)
    for other in world.ranks:
        partition(world, other.team, other, LONGEST_FAULT)


def failing_disk(world, team, rank, seconds):
    """Its copies drop the same rows."""
    team.failing_disks[rank] = world.now + seconds


def damaged_records(world, team, rank, seconds):
    """Its copies drop the same rows, but only some steps later."""
    for disk in rank.disks:
        for spec in disk.specs:
            disk.damage(spec.spill_of, min(disk.ids[spec.name], world.rng.randint(1, 5)))
    team.damage_shared_at = world.now + seconds / 4


def new_disk_target(world, team, rank, seconds):
    reload(
        world, replace(world.config, disk_target=world.rng.choice([None, TARGET // 4, TARGET, 5 * TARGET]))
    )


def lowered_disk_target_with_a_rank_away(world, team, rank, seconds):
    world.rng.choice([long_evaluation, long_partition])(world, team, rank, LONGEST_FAULT)
    reload(world, replace(world.config, disk_target=TARGET // 4))


def disk_slip_at_a_start(world, team, rank, seconds):
    world.config = replace(world.config, disk_target=world.rng.choice([4, 2000]))
    restarted_daemon(world, team, rank, seconds / 4)
    world.after(seconds, lambda: reload(world, world.scenario.config))


DISK_FAULTS = [
    failing_disk,
    damaged_records,
    new_disk_target,
    lowered_disk_target_with_a_rank_away,
    disk_slip_at_a_start,
]
FAULTS = [
    *(
        slow_network,
        broken_stream,
        partition,
        long_partition,
        stalled_trainer,
        long_evaluation,
        stopped_worker,
    ),
    *(killed_worker, leaving_worker, removed_worker, next_job),
    *(restarted_daemon, stopped_daemon, three_faults),
    *(burst, shifted_load, idle_table, idle_table, failing_eviction),
    *(new_target, lowered_target_with_a_rank_away, pause, slip_at_a_start, slip_at_a_reload),
    *(neighbour, neighbour, leak),
]
