"""The production state machines of both ends, on a seeded fake clock and network.

After every event it checks the ceiling, that no command is applied twice or trims further than asked, and that copies
agree. An oracle works the rule out a second time, and checks that no row goes needlessly and no table starves. Each run
ends calm, and must converge. `--spill` and `--tight` choose seeds with those settings, and `--trace SEED` prints one
run.
"""
