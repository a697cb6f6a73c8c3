"""A TrainJob that runs the user's own script."""

from typing import Annotated, Literal

from pydantic import Field

from stoker_api.base import Immutable, Model, Rule

_Argument = Annotated[str, Field(max_length=65536)]
_STARTS_LAUNCHER = (
    "self.command[0].matches('(^|/)(torchrun|accelerate|deepspeed|mpirun)$')"
    " || self.command.exists(word, word in ['torch.distributed.run', 'torch.distributed.launch'])"
    " || (size(self.command) > 2 && self.command[0].endsWith('sh')"
    " && self.command[2].matches('(^|[^-_.A-Za-z0-9])(torchrun|accelerate launch) '))"
)


class Custom(Model):
    """Your own training script, as written for torchrun."""

    rules = (
        Rule(
            f"self.launch == 'perNode' || !({_STARTS_LAUNCHER})",
            "command starts a launcher, which would run once for each process: set launch to "
            "perNode, or name the script itself",
        ),
    )

    command: Annotated[list[_Argument], Field(min_length=1, max_length=256), Immutable]
    """The program and its arguments. No shell reads them."""
    launch: Annotated[Literal["perProcess", "perNode"], Immutable] = "perProcess"
    """`perProcess` runs the command once for each process, with RANK, WORLD_SIZE and the rest of
    torchrun's variables. `perNode` runs it once in each pod, with the PET_* variables that torchrun
    reads."""
