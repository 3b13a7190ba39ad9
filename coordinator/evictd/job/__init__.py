"""The coordinator's state machine. Nothing in this package touches a socket, a thread or a clock.

`machine` decides which job is served, and `job` hands each event to these parts. Each owns its state, and the others
only read it.

    a hello      checks, refusals, streams    the limits on a message, and saying no
                 roster, catalog              who is in the job, and its tables
    a report     shards, hosts, disks         the counts, and what each memory limit and disk has left
                 pace, timing                 how far the nearest trigger is, and so how often workers report
                 statistics, tuner            miss curves and costs, and adaptive shares
    a decision   budget, disk_budget, guards  the targets and the rule in force, and what is held back
                 triggers, pressure, manual   when the rule runs, short hosts, and an operator's eviction
                 commands                     what each shard was asked, and has answered
    a grant      allowances, accounts         what each worker may hold
                 rebalancing, parts           where free room goes, and each shard's part of its share
    a reader     journal, archive, status     what happened, and how things stand
"""
