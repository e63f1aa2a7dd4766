"""What a rehearsal could not check, so that nobody takes its silence for a pass."""

from collections.abc import Iterator

from launcher.diagnosis.findings.history import Seen
from launcher.model.schema import Program

_STEPS_TO_COMPARE = 17


def gaps(seen: Seen, program: Program) -> Iterator[str]:
    steps = max((each.steps for each in seen.samples.values()), default=0)
    if program.ignore_findings:
        yield f"job.ignore_findings has {', '.join(program.ignore_findings)}"
    if not any(any(seen.windows(rank)) for rank in seen.samples):
        yield "the steps took too little time to judge their speed; give more with --steps"
    if len(seen.hosts) == 1:
        yield "there was one rank, so neither replicas nor data were compared"
    elif 0 < steps < _STEPS_TO_COMPARE:
        yield f"{steps} steps are too few to compare replicas or data"
    elif not any(each.feeding or each.replicas for each in seen.tensors.values()):
        yield (
            "no model under DDP or FSDP was seen, so neither replicas nor data were compared. If "
            "the ranks should train one model, make sure that their gradients are averaged"
        )
