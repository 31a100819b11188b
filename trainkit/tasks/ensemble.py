"""Several models that answer as one."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainkit.data.nested import leaves
from trainkit.tasks.outputs import called

if TYPE_CHECKING:
    from trainkit.tasks.task import Task

Finish = Callable[[Tensor, Tensor], Tensor]  # of the mean answers, and one member's output


class Ensemble(nn.Module):
    """Averages its members' answers: their probabilities, or their values in the target's units.

    Each is read by its own task, which has what was fitted on that member's targets. `finish` gives the mean its form.
    """

    def __init__(self, members: Sequence[nn.Module], tasks: Sequence["Task"], finish: Finish) -> None:
        super().__init__()
        self.members, self.tasks, self.finish = nn.ModuleList(members), list(tasks), finish

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        x = keywords or (arguments if len(arguments) > 1 else arguments[0])
        outputs, rows = [called(member, x) for member in self.members], leaves(x)[0].shape[0]
        answers = [task.exact_answer(output, rows) for task, output in zip(self.tasks, outputs)]
        return self.finish(torch.stack(answers).mean(0), outputs[0])

    def only(self, member: int) -> "Ensemble":
        return Ensemble([self.members[member]], [self.tasks[member]], self.finish)
