"""How the table benchmarks print a ratio beside its target."""


def heading(title, ours="evictd", theirs="peer"):
    print(f"\n{title:<48}{ours:>10}{theirs:>10}{'':9}{'ratio':>7}  target", flush=True)


def compare(what, ours, theirs, unit, *, at_least=None, at_most=None):
    ratio = ours / theirs
    limits = [f"{sign} {limit}" for sign, limit in ((">=", at_least), ("<=", at_most)) if limit is not None]
    met = (at_least is None or ratio >= at_least) and (at_most is None or ratio <= at_most)
    verdict = f"{', '.join(limits)}: {'met' if met else 'MISSED'}" if limits else "none"
    print(f"{what:<48}{ours:>10.4g}{theirs:>10.4g} {unit:<8}{ratio:>7.2f}  {verdict}", flush=True)
