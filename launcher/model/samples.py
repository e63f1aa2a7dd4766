"""What findings are made from. Times are on the coordinator's monotonic clock."""

from dataclasses import field

from launcher.model.evidence import Location
from launcher.model.light import dataclass


@dataclass(frozen=True)
class Period:
    """Some seconds of a rank's life, after its first step. What it spent is in seconds too."""

    start: float
    end: float
    steps: int
    data: float = 0
    """In a data loader."""
    at_epochs: float = 0
    """The part of that in which the loader was starting a pass over its data."""
    waiting: float = 0
    """For other ranks."""
    collecting: float = 0
    delay: float = 0
    """Ready to run, with no CPU to run on."""
    runnable: float = 0
    """Running or ready to, added up over its threads. It is measured only while there is delay."""
    memory: int = 0
    """At its end, in bytes, without what is backed by files."""
    workers_memory: int = 0
    """The same for the processes that it has started."""


@dataclass(frozen=True)
class Pause:
    """A long collection of garbage."""

    start: float
    end: float


@dataclass(frozen=True)
class Work:
    """One step that was sampled finely."""

    step: int
    seconds: float
    busy: float
    """The seconds in which the rank neither waited for others nor collected garbage."""
    samples: int


@dataclass(frozen=True)
class Workers:
    """A look at one of the processes that load a rank's data."""

    time: float
    busy: float | None = None
    """The share of its time in which it was loading. None if it could not be read."""
    location: Location | None = None


@dataclass(frozen=True)
class Samples:
    """Of one rank. A node sends what is new in the three tuples, and the latest of the rest."""

    rank: int
    periods: tuple[Period, ...] = ()
    pauses: tuple[Pause, ...] = ()
    works: tuple[Work, ...] = ()
    steps: int = 0
    steps_are_calls: bool = False
    """It has shown no sign of a training step, so its collectives are counted instead."""
    data_line: Location | None = None
    """The line of the user's at which most of its time for data goes."""
    worker_count: int = 0
    had_workers_at: float = 0
    workers: Workers | None = None
    is_on_a_device: bool = False
    device_busy: float | None = None
    threads: int = 0
    """How many have lately wanted a CPU."""
    cores: float = 0
    """That the ranks of its node have between them."""
    room: int | None = None
    """The bytes of memory that they can still take."""
    is_alone: bool = False
    """It is known to have joined no group."""


@dataclass(frozen=True)
class Batch:
    """What a model was given for one backward pass."""

    number: int
    inputs: str
    """A digest."""
    loss: float | None = None


@dataclass(frozen=True)
class Feeding:
    members: str
    """The ranks that should each have data of their own."""
    batches: tuple[Batch, ...]
    needs_equal_losses: bool = True
    """Ranks with the same inputs may have other targets, or divide the batch inside the model. So
    they count as fed alike only with the same loss, unless dropout is all that can explain it."""


@dataclass(frozen=True)
class Replica:
    members: str
    """The ranks that should have the same values."""
    moment: tuple[int, ...]
    """Ranks can be compared if this is equal. It starts with the number of the backward pass."""
    sums: dict[str, tuple[float, ...]] = field(default_factory=dict)
    """By the name of each parameter, its sum and its norm."""
    step: int = 0
    is_bypassed: bool = False
    """The wrapper that would average the gradients took no part in this pass."""
    location: Location | None = None
    """Of the backward pass."""


@dataclass(frozen=True)
class Trouble:
    """A pass with a value that is not finite, after one without."""

    step: int
    number: int
    where: str
    """The earliest place that is known: input, loss or gradient."""
    saw_inputs: bool = False
    location: Location | None = None


@dataclass(frozen=True)
class Damage:
    """Weights that are no longer finite."""

    step: int
    was_finite_at: int
    names: tuple[str, ...]
    time: float = 0


@dataclass(frozen=True)
class Tensors:
    """What job.check_training has read in one rank. A node sends what is new."""

    rank: int
    feeding: Feeding | None = None
    replicas: tuple[Replica, ...] = ()
    troubles: tuple[Trouble, ...] = ()
    damage: Damage | None = None
